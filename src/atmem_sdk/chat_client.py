"""A client for any OpenAI-compatible chat completions endpoint, with retries."""

import re
import time
from collections.abc import Mapping
from datetime import UTC
from email.utils import parsedate_to_datetime
from typing import Any

import httpx
import msgspec
import tenacity
from msgspec import Struct

from atmem_sdk.errors import EndpointError, PromptTooLong

OPENAI_BASE_URL = "https://api.openai.com/v1"
_OPENAI_HOSTS = ("api.openai.com", ".openai.azure.com")
_MAX_RESPONSE_BYTES = 64 * 2**20
_MAX_RETRY_AFTER_SECONDS = 600
# There is no standard error code for context overflow, so match each server's message.
_CONTEXT_OVERFLOW_PATTERN = re.compile(
    r"context[ _](?:length|size|window|limit)|maximum (?:model|prompt) length"
    r"|(?:prompt|input) is too long|number of tokens allowed|reduce the length of the messages"
    r"|`inputs` tokens \+",
    re.IGNORECASE,
)
_compute_backoff = tenacity.wait_random_exponential(multiplier=0.5, min=0.25, max=30)


class _CompletionChoice(Struct):
    message: dict[str, Any] | None = None
    finish_reason: str | None = None


class _PromptTokenDetails(Struct):
    cached_tokens: int | None = None


class _TokenUsage(Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _PromptTokenDetails | None = None


class _ChatCompletion(Struct):
    choices: list[_CompletionChoice] | None = None
    usage: _TokenUsage | None = None
    error: Any = None


class ChatReply(Struct, frozen=True):
    """The first choice of a completion, and its token counts.

    Attributes:
        message: The assistant message as the endpoint returned it, including any signed fields.
    """

    message: dict[str, Any]
    finish_reason: str | None
    input_tokens: int
    output_tokens: int
    cached_tokens: int


class _RequestError(Exception):
    def __init__(
        self, cause: str, *, is_retryable: bool = False, retry_after_seconds: float | None = None
    ) -> None:
        super().__init__(cause)
        self.is_retryable = is_retryable
        self.retry_after_seconds = retry_after_seconds


class _ContextOverflowError(_RequestError):
    pass


class ChatClient:
    """A thread-safe chat completions client. `ModelPolicy` documents the parameters."""

    def __init__(
        self,
        model: str,
        *,
        base_url: str = OPENAI_BASE_URL,
        api_key: str | None = None,
        timeout: float = 120,
        retries: int = 4,
        options: Mapping[str, Any] | None = None,
    ) -> None:
        url, key = _build_completions_url(base_url), (api_key or "").strip()
        if not (key.isascii() and key.isprintable()):
            raise EndpointError("The API key must contain only printable ASCII characters.")
        self._url, self._timeout = url, timeout
        self._secrets = [s for s in (key, url.password, *url.params.values()) if len(s) > 3]
        self._base_request = {"model": model, **(options or {})}
        if url.host.endswith(_OPENAI_HOSTS) and "max_tokens" in self._base_request:
            # OpenAI's reasoning models reject `max_tokens`, but many other servers read only that.
            self._base_request["max_completion_tokens"] = self._base_request.pop("max_tokens")
        self._client = httpx.Client(
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=httpx.Timeout(timeout, connect=min(timeout, 10)),
            limits=httpx.Limits(max_connections=None),
        )
        self._retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(
                lambda e: isinstance(e, _RequestError) and e.is_retryable
            ),
            wait=_get_retry_delay,
            stop=tenacity.stop_after_attempt(retries + 1),
            reraise=True,
        )

    def create_completion(self, messages: list[dict[str, Any]], **parameters: Any) -> ChatReply:
        """Request a completion of `messages`, with `parameters` as additional request fields.

        Raises:
            PromptTooLong: The messages exceed the model's context window.
            EndpointError: The request failed, after any retries.
        """
        request = self._base_request | {"messages": messages} | parameters
        try:
            return self._retrying.copy()(self._send_request, msgspec.json.encode(request))
        except _RequestError as error:
            redacted_url = self._url.copy_with(userinfo=b"", query=None)
            cause = str(error)
            for secret in self._secrets:
                cause = cause.replace(secret, "***")
            error_type = (
                PromptTooLong if isinstance(error, _ContextOverflowError) else EndpointError
            )
            raise error_type(f"The model's endpoint {redacted_url} {cause[:500]}") from None

    def _send_request(self, request: bytes) -> ChatReply:
        headers, body = {"Content-Type": "application/json"}, bytearray()
        deadline = time.monotonic() + self._timeout
        try:
            with self._client.stream(
                "POST", self._url, content=request, headers=headers
            ) as response:
                for chunk in response.iter_bytes():
                    body += chunk
                    if chunk.isspace() and time.monotonic() > deadline:
                        # Some gateways send keep-alive spaces, which reset the read timeout.
                        raise httpx.ReadTimeout("timed out")
                    if len(body) > _MAX_RESPONSE_BYTES:
                        raise _RequestError(
                            f"answered with more than {_MAX_RESPONSE_BYTES:,} bytes."
                        )
        except httpx.RequestError as error:
            raise _RequestError(
                f"did not answer: {type(error).__name__}: {error}", is_retryable=True
            ) from None
        if not response.is_success:
            raise _build_status_error(response, _format_body(body))
        return _parse_completion(body)

    def close(self) -> None:
        """Close the HTTP connections."""
        self._client.close()


def _build_completions_url(base_url: str) -> httpx.URL:
    try:
        url = httpx.URL(base_url)
        if url.scheme in ("http", "https") and url.host:
            return url.copy_with(path=f"{url.path.rstrip('/')}/chat/completions")
    except httpx.InvalidURL:
        pass
    raise EndpointError("The base URL must have the form http(s)://host:port/v1.")


def _parse_completion(body: bytearray) -> ChatReply:
    """Parse a response body, which a gateway may use to report an error after status 200."""
    try:
        completion = msgspec.json.decode(body, type=_ChatCompletion)
    except (ValueError, RecursionError) as error:
        raise _RequestError(f"did not answer with a chat completion: {error}.") from None
    choice = completion.choices[0] if completion.choices else _CompletionChoice()
    if completion.error or choice.finish_reason in ("error", "abort"):
        raise _RequestError(f"failed during generation: {_format_body(body)}", is_retryable=True)
    if choice.message is None:
        raise _RequestError(f"did not answer with a chat completion: {_format_body(body)}")
    if not isinstance(choice.message.get("content"), str | None):
        raise _RequestError("did not answer with a chat completion: its content is not text.")
    usage = completion.usage or _TokenUsage()
    cached_tokens = (usage.prompt_tokens_details or _PromptTokenDetails()).cached_tokens
    token_counts = (
        count or 0 for count in (usage.prompt_tokens, usage.completion_tokens, cached_tokens)
    )
    return ChatReply(choice.message, choice.finish_reason, *token_counts)


def _format_body(body: bytearray) -> str:
    return " ".join(body.decode(errors="replace").split())


def _build_status_error(response: httpx.Response, body: str) -> _RequestError:
    cause = f"answered {response.status_code}: {body}"
    if response.status_code in (400, 413, 422) and _CONTEXT_OVERFLOW_PATTERN.search(body):
        return _ContextOverflowError(cause)
    retry_after_seconds = _parse_retry_after(response.headers.get("Retry-After", ""))
    if retry_after_seconds and retry_after_seconds > _MAX_RETRY_AFTER_SECONDS:
        return _RequestError(f"set Retry-After to {retry_after_seconds:.0f} seconds, and {cause}")
    is_retryable = response.status_code in (408, 409, 429) or response.is_server_error
    return _RequestError(cause, is_retryable=is_retryable, retry_after_seconds=retry_after_seconds)


def _parse_retry_after(header: str) -> float | None:
    """Return the delay in seconds from a `Retry-After` header: a number or an HTTP date."""
    try:
        if header.replace(".", "", 1).isdecimal():
            return float(header)
        retry_time = parsedate_to_datetime(header)
        return max(
            0.0, retry_time.replace(tzinfo=retry_time.tzinfo or UTC).timestamp() - time.time()
        )
    except ValueError:
        return None


def _get_retry_delay(retry_state: tenacity.RetryCallState) -> float:
    error = retry_state.outcome and retry_state.outcome.exception()
    retry_after_seconds = error.retry_after_seconds if isinstance(error, _RequestError) else None
    return _compute_backoff(retry_state) if retry_after_seconds is None else retry_after_seconds
