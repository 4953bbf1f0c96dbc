"""Relays one HTTP request of an agent to the model, for both the wrapper and the proxy.

The flow is a generator that yields upstream requests and receives their complete responses.
`http` is the module, `httpx` or `httpx2`, from which the agent's request came.
"""

from collections.abc import Callable, Generator, Mapping
from contextlib import suppress
from types import ModuleType
from typing import Any, TypeAlias
from urllib.parse import quote

from atmem_adapters.clients.anthropic_messages.provider import MessagesProvider
from atmem_adapters.clients.content import Json
from atmem_adapters.clients.forwarder import StreamForwarder
from atmem_adapters.clients.openai_chat import ChatProvider
from atmem_adapters.clients.openai_responses.provider import ResponsesProvider
from atmem_adapters.clients.provider import Provider, UnsupportedRequestError
from atmem_adapters.clients.session import AgentSession
from atmem_adapters.clients.sse import SseParser, encode_events, parse_events
from atmem_adapters.clients.step import AgentStep, describe_ending
from atmem_sdk import StoreError, TaskNotFound
from atmem_sdk.errors import NoUsableReply
from atmem_sdk.runtime.turn_driver import TurnResult, Wait, advance_turn
from atmem_sdk.server.errors import translate_error
from atmem_sdk.state import values

Request: TypeAlias = Any
Response: TypeAlias = Any
RelayFlow: TypeAlias = Generator[Request | Wait, Response, Request | Response]

STEP_HEADER = "atmem-step"
_BODY_HEADERS = ("content-length", "content-encoding", "transfer-encoding")
_PARSE_ERRORS = (ValueError, LookupError, TypeError, AttributeError, RecursionError)
_PASSTHROUGH_PROVIDERS: dict[str, type[Provider]] = {
    "/responses/compact": ResponsesProvider,
    "/responses/input_tokens": ResponsesProvider,
    "/messages/count_tokens": MessagesProvider,
}
"""Paths that are never steps, but whose histories may contain payloads from earlier steps."""
_PROVIDERS: dict[str, type[Provider]] = _PASSTHROUGH_PROVIDERS | {
    "/chat/completions": ChatProvider,
    "/responses": ResponsesProvider,
    "/messages": MessagesProvider,
}


class _EarlyResponse(Exception):
    """Ends the flow with the response that is its argument."""


def should_relay(method: str, path: str) -> bool:
    return method == "POST" and path.endswith(tuple(_PROVIDERS)) and "/threads/" not in path


def build_error_response(http: ModuleType, status: int, code: str, message: str) -> Response:
    """Return an error that both providers' SDKs can parse, and retry only for a 5xx `status`."""
    body = {"type": "error", "error": {"type": code, "code": code, "message": message}}
    should_retry = "true" if status >= 500 else "false"
    return http.Response(status, json=body, headers={"x-should-retry": should_retry})


class RequestRelay:
    """The sans-I/O state of one relayed request. `transport` performs its HTTP calls.

    Attributes:
        result: After the flow ends, the agent's response, or a request to pass through.
    """

    def __init__(self, http: ModuleType, session: AgentSession, request: Request) -> None:
        self._http, self._session, self._request = http, session, request
        self._flow, self._chunks = self._run_flow(), list[bytes]()
        self._upstream_response: Response = None
        self._forwarder: StreamForwarder | None = None

    def advance_flow(self) -> Request | Wait | None:
        """Send the flow the last response. Return its next request or wait, or None at its end."""
        upstream, content = self._upstream_response, b"".join(self._chunks)
        try:
            return self._flow.send(upstream and self._copy_response(upstream, content))
        except StopIteration as stop:
            self.result = stop.value
            return None

    def create_chunk_handler(self, response: Response) -> Callable[[bytes], bytes]:
        """Return a function that buffers a chunk of `response` and returns the bytes to forward."""
        self._upstream_response, self._chunks, parser = response, [], SseParser()
        forwarder = self._forwarder if response.is_success and _is_stream(response) else None

        def handle_chunk(chunk: bytes) -> bytes:
            nonlocal forwarder
            self._chunks.append(chunk)
            events: list[Json] = []
            if forwarder:
                try:
                    for event in parser.parse_chunk(chunk):
                        events += forwarder.handle_event(event)
                except _PARSE_ERRORS:
                    forwarder = None  # The flow reports the error once the response is complete.
            return encode_events(events)

        return handle_chunk

    @property
    def is_streaming(self) -> bool:
        """Whether part of the reply, and with it the status and headers, has been forwarded."""
        return bool(self._forwarder and self._forwarder.forwarded)

    def build_streaming_response(self, chunks: object) -> Response:
        return self._copy_response(self._upstream_response, chunks, {STEP_HEADER: "yes"})

    def build_final_chunk(self) -> bytes:
        """Return the end of a started stream: the rest of the reply, or an error event."""
        result = self.result
        return result.content if STEP_HEADER in result.headers else _encode_error_event(result)

    def _run_flow(self) -> RelayFlow:
        try:
            return (yield from self._route_request())
        except _EarlyResponse as early:
            return early.args[0]
        except UnsupportedRequestError as error:
            details = 400, "task_memory_unsupported", str(error)
        except NoUsableReply as error:
            details = 422, "task_memory_refused", str(error)
        except TaskNotFound as error:
            details = 404, "task_not_found", translate_error(error).message
        except StoreError as error:
            details = 503, "task_memory_unavailable", translate_error(error).message
        return build_error_response(self._http, *details)

    def _route_request(self) -> RelayFlow:
        request, path = self._request, self._request.url.path
        provider_type = next(each for suffix, each in _PROVIDERS.items() if path.endswith(suffix))
        is_passthrough = path.endswith(tuple(_PASSTHROUGH_PROVIDERS))
        step_header = "no" if is_passthrough else request.headers.get(STEP_HEADER)
        try:
            provider = provider_type(values.decode(request.content), self._session.caches)
            if isinstance(provider, ResponsesProvider):
                yield from self._fetch_previous_response(provider)
            if (step := self._session.start_step(provider, step_header)) is None:
                body = provider.build_passthrough_body()
                return self._copy_request(request.content if body is None else values.encode(body))
        except _PARSE_ERRORS as error:
            raise _build_parse_error(error) from None
        return (yield from self._run_step(step))

    def _fetch_previous_response(
        self, provider: ResponsesProvider
    ) -> Generator[Request, Response, None]:
        """Fetch a previous response that is not cached, to find its calls that lack an output."""
        if not (response_id := provider.get_uncached_response_id()):
            return
        url = self._request.url
        base_path = url.raw_path.partition(b"?")[0].decode().rpartition("/responses")[0]
        path = f"{base_path}/responses/{quote(response_id, safe='')}"
        response = yield self._copy_request(None, "GET", url.copy_with(path=path))
        if response.is_success:
            provider.cache_previous_response(values.decode(response.content))
        elif response.status_code == 429 or response.status_code >= 500:
            raise _EarlyResponse(self._copy_response(response, response.content))

    def _run_step(self, step: AgentStep) -> RelayFlow:
        session, driver, provider = self._session, self._session.driver, step.provider
        is_retry, key = session.identify_request(self._request.content, self._request.headers)
        version = driver.task.state.version if is_retry else None
        turn, reply = driver.start_turn(step.parse_reply, key=key), None
        self._forwarder = provider.forwarder if provider.body.get("stream") else None
        while not isinstance(result := advance_turn(turn, reply), TurnResult):
            if isinstance(result, Wait):
                yield result
                reply = None
                continue
            try:
                body = values.encode(provider.build_request(result))
            except _PARSE_ERRORS as error:
                raise _build_parse_error(error) from None
            if self._forwarder:
                forward_text = step.can_forward_text and not driver.would_reject_stop()
                self._forwarder.start_round(forward_text=forward_text)
            response = yield self._copy_request(body, omit=("idempotency-key", "accept-encoding"))
            reply = self._decode_reply(response, provider)
        if is_retry and driver.task.state.version != version:
            session.reset_retry_detection()  # It wrote a new update, so it may have been no retry.
        return self._build_response(step, result, response)

    def _build_response(
        self, step: AgentStep, result: TurnResult[Json], last: Response
    ) -> Response:
        """Return the agent's response, which keeps the bytes of `last` if nothing was edited."""
        if (reply := step.build_agent_reply(result)) is None:
            code = f"task_{result.ending}"
            return build_error_response(self._http, 422, code, describe_ending(result))
        ending = {"ending": result.ending, "outcome": result.outcome} if result.ending else {}
        provider, content, is_edited = step.provider, last.content, reply != result.reply
        if self.is_streaming or (_is_stream(last) and (result.ending or is_edited)):
            build_remaining = provider.forwarder.build_remaining_events
            events = build_remaining(reply) if self.is_streaming else provider.build_events(reply)
            events[-1] |= {f"atmem_{name}": value for name, value in ending.items()}
            content = encode_events(events) + provider.STREAM_TERMINATOR
        elif is_edited:
            content = values.encode(reply)
        headers = {f"atmem-{name}": str(value) for name, value in ending.items()}
        return self._copy_response(last, content, {STEP_HEADER: "yes"} | headers)

    def _decode_reply(self, response: Response, provider: Provider) -> Json:
        """Return the complete reply. If it failed, end the flow with the error and no output."""
        content, is_stream = response.content, _is_stream(response)
        if not response.is_success:
            raise _EarlyResponse(self._copy_response(response, content))
        try:
            events = parse_events(content) if is_stream else [values.decode(content)]
            if errors := list(filter(_is_error_event, events)):
                content = _strip_output(errors[0], provider, is_stream)
                raise _EarlyResponse(self._copy_response(response, content))
            reply = provider.assemble_reply(events) if is_stream else events[0]
            provider.read_reply(reply)
        except (EOFError, *_PARSE_ERRORS) as error:
            cause = "ended early" if isinstance(error, EOFError) else f"is malformed: {error!r}"
            message = f"The model's reply {cause:.200}. Nothing in it was applied."
            failure = build_error_response(self._http, 502, "bad_upstream_reply", message)
            raise _EarlyResponse(failure) from None
        return reply

    def _copy_request(
        self, body: object, method: str = "POST", url: object = None, omit: tuple[str, ...] = ()
    ) -> Request:
        request = self._request
        headers = _omit_headers(request.headers, STEP_HEADER, *_BODY_HEADERS, *omit)
        return self._http.Request(
            method, url or request.url, headers=headers, content=body, extensions=request.extensions
        )

    def _copy_response(
        self, response: Response, content: object, extra_headers: Mapping[str, str] = {}
    ) -> Response:
        headers = _omit_headers(response.headers, *_BODY_HEADERS) + list(extra_headers.items())
        return self._http.Response(response.status_code, headers=headers, content=content)


def _omit_headers(headers: Any, *names: str) -> list[tuple[Any, Any]]:
    return [(name, value) for name, value in headers.raw if name.decode().lower() not in names]


def _is_stream(response: Response) -> bool:
    return "text/event-stream" in response.headers.get("content-type", "")


def _is_error_event(event: Json) -> bool:
    return bool(event.get("error")) or event.get("type") in ("error", "response.failed")


def _strip_output(error_event: Json, provider: Provider, is_stream: bool) -> bytes:
    """Return a response body that has the error, and none of the model's partial output."""
    if "response" in error_event:
        return encode_events(provider.build_events(error_event["response"] | {"output": []}))
    event: Json = error_event | {key: [] for key in ("output", "choices") if key in error_event}
    return encode_events([event]) if is_stream else values.encode(event)


def _encode_error_event(response: Response) -> bytes:
    """Convert an error response to the stream event that both providers' SDKs raise."""
    error, content = {"type": "upstream_error", "message": response.text[:1000]}, response.content
    with suppress(*_PARSE_ERRORS):
        body = parse_events(content)[-1] if _is_stream(response) else values.decode(content)
        error |= body.get("response", body)["error"]
    return encode_events([{"type": "error", "error": error}])


def _build_parse_error(error: Exception) -> UnsupportedRequestError:
    return UnsupportedRequestError(f"The request body is not valid for this API: {error!r:.200}.")
