"""A policy that calls a model at an OpenAI-compatible chat completions endpoint."""

import base64
from collections.abc import Mapping
from typing import Any, Self

from atmem_sdk.agent.policy import Reply
from atmem_sdk.agent.prompt import Prompt
from atmem_sdk.agent.settings import TEXT_ONLY, ObservationConfig
from atmem_sdk.chat_client import OPENAI_BASE_URL, ChatClient


class ModelPolicy:
    """A policy backed by a chat completions endpoint. It is thread-safe.

    Args:
        model: The model's name at the endpoint.
        base_url: The URL that precedes `/chat/completions`.
        api_key: The key to send as a bearer token.
        sight: The model's observation format and coordinate system.
        timeout: The timeout of one request, in seconds.
        retries: The maximum number of retries after a connection error, a timeout, a reply that
            the endpoint aborted, or a status of 408, 409, 429 or 5xx. A `Retry-After` of up to ten
            minutes is honored, and a longer one is an error.
        options: Additional request fields, such as `temperature` or `max_tokens`.

    Raises:
        EndpointError: `base_url` or `api_key` is malformed.
    """

    def __init__(
        self,
        model: str,
        *,
        base_url: str = OPENAI_BASE_URL,
        api_key: str | None = None,
        sight: ObservationConfig = TEXT_ONLY,
        timeout: float = 120,
        retries: int = 4,
        options: Mapping[str, Any] | None = None,
    ) -> None:
        self.sight = sight
        self._client = ChatClient(
            model,
            base_url=base_url,
            api_key=api_key,
            timeout=timeout,
            retries=retries,
            options=options,
        )

    def reply(self, prompt: Prompt) -> Reply:
        """Return the model's reply to `prompt`.

        Raises:
            PromptTooLong: The prompt exceeds the model's context window.
            EndpointError: The request failed, after any retries.
        """
        return self.chat(prompt.messages())

    def chat(self, messages: list[dict[str, Any]]) -> Reply:
        """Return the model's reply to `messages`, which have the format of `Prompt.messages`.

        Raises:
            PromptTooLong: The messages exceed the model's context window.
            EndpointError: The request failed, after any retries.
        """
        reply = self._client.create_completion(list(map(_to_openai_message, messages)))
        text = reply.message.get("content") or ""
        return Reply(text, reply.input_tokens, reply.output_tokens, reply.cached_tokens)

    def close(self) -> None:
        """Close the HTTP connections."""
        self._client.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()


def _to_openai_message(message: dict[str, Any]) -> dict[str, Any]:
    if isinstance(content := message["content"], str):
        return message
    return message | {"content": list(map(_to_openai_part, content))}


def _to_openai_part(part: dict[str, Any]) -> dict[str, Any]:
    if part["type"] != "image":
        return part
    url = f"data:image/png;base64,{base64.b64encode(part['image']).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}
