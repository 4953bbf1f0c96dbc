"""Performs a relay's HTTP calls, sync or async, and installs that in a provider's client."""

import asyncio
import sys
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator
from contextlib import aclosing, closing
from itertools import chain
from types import ModuleType
from typing import Any, TypeVar

from atmem_adapters.clients.relay import Request, RequestRelay, Response, should_relay
from atmem_adapters.clients.session import AgentSession, SessionOptions
from atmem_sdk import AsyncTask, Task
from atmem_sdk.runtime.external_calls import AGENT_LOOP
from atmem_sdk.runtime.turn_driver import Wait

C = TypeVar("C")

_CLOUD_CLIENT_NAMES = ("Bedrock", "Vertex", "AWS")


def wrap(
    client: C,
    task: Task[Any] | AsyncTask[Any],
    *,
    budget: int = 1500,
    guard: bool = True,
    extra_output_tokens: int = 1024,
    steps: str | None = None,
    done: str | None = None,
) -> C:
    """Add a task's memory to an OpenAI or Anthropic client, sync or async.

    Args:
        client: The client to copy. It is not modified, and shares its connections with the copy.
        task: The task that the model works on.
        budget: The maximum size of the view, in tokens.
        guard: Whether to reject a stop while the task has blockers.
        extra_output_tokens: Tokens added to a request's output limit for the update. The limit is
            not raised above 4,096.
        steps: A regular expression. A request is a step if its system prompt or first user message
            contains a match. Other requests pass through without the memory.
        done: A regular expression that matches the agent's stop action, in a reply's text or in a
            tool call written as `name(arguments)`.

    Returns:
        A copy of `client` whose requests include the memory.

    Raises:
        TypeError: `client` is not an OpenAI or Anthropic client, or is a Bedrock or Vertex client.
        AtmemError: `budget` is below 200, `extra_output_tokens` is negative, or `steps` or `done`
            is not a regular expression.
    """
    inner, type_name = getattr(client, "_client", None), type(client).__name__
    http, copy_client = _find_http_module(inner), getattr(client, "with_options", None)
    if http is None or copy_client is None:
        raise TypeError(f"client must be an OpenAI or Anthropic client, not {type_name}.")
    if any(name in type_name for name in _CLOUD_CLIENT_NAMES):
        raise TypeError(f"{type_name} signs or reroutes requests, so it cannot be wrapped.")
    options = SessionOptions(
        budget=budget, guard=guard, extra_output_tokens=extra_output_tokens, steps=steps, done=done
    )
    session = AgentSession(task.sync if isinstance(task, AsyncTask) else task, options)
    outer = (http.AsyncClient if isinstance(inner, http.AsyncClient) else http.Client)(
        transport=_RelayTransport(http, session, inner),
        **{name: getattr(inner, name) for name in ("headers", "cookies", "params", "timeout")},
    )
    wrapped: C = copy_client(http_client=outer)
    return wrapped


def _find_http_module(http_client: object) -> ModuleType | None:
    names = {base.__module__.partition(".")[0] for base in type(http_client).__mro__}
    return next((sys.modules[name] for name in ("httpx2", "httpx") if name in names), None)


class _RelayTransport:
    """Sends through the SDK's own HTTP client, so that its proxies, TLS and hooks still apply."""

    def __init__(self, http: ModuleType, session: AgentSession, http_client: Any) -> None:
        self._http, self._session, self._http_client = http, session, http_client

    def handle_request(self, request: Request) -> Response:
        if not should_relay(request.method, request.url.path):
            return self._send_request(request)
        request.read()
        return relay_request(self._http, self._session, request, self._send_request)

    async def handle_async_request(self, request: Request) -> Response:
        if not should_relay(request.method, request.url.path):
            return await self._send_request(request)
        await request.aread()
        return await arelay_request(self._http, self._session, request, self._send_request)

    def _send_request(self, request: Request) -> Any:
        return self._http_client.send(request, stream=True)

    def close(self) -> None:
        self._http_client.close()

    async def aclose(self) -> None:
        await self._http_client.aclose()


def relay_request(
    http: ModuleType, session: AgentSession, request: Request, send: Callable[[Request], Response]
) -> Response:
    """Answer a request that `should_relay` accepts. `send` must return an unread response."""
    relay = RequestRelay(http, session, request)

    def iter_chunks() -> Generator[bytes, None, None]:
        while operation := relay.advance_flow():
            if isinstance(operation, Wait):
                time.sleep(operation.seconds)
                continue
            with closing(send(operation)) as response:
                handle_chunk = relay.create_chunk_handler(response)
                yield from filter(None, map(handle_chunk, response.iter_bytes()))
        if relay.is_streaming:
            yield relay.build_final_chunk()

    chunks = iter_chunks()
    if (first_chunk := next(chunks, None)) is None:
        return send(relay.result) if isinstance(relay.result, http.Request) else relay.result
    response = relay.build_streaming_response(chain([first_chunk], chunks))
    response.stream.close = chunks.close  # An agent that disconnects closes the upstream response.
    return response


async def arelay_request(
    http: ModuleType,
    session: AgentSession,
    request: Request,
    send: Callable[[Request], Awaitable[Response]],
) -> Response:
    """Answer like `relay_request`, with database calls and body parsing on a worker thread."""
    AGENT_LOOP.set(asyncio.get_running_loop())
    relay = RequestRelay(http, session, request)

    async def iter_chunks() -> AsyncGenerator[bytes, None]:
        while operation := await asyncio.to_thread(relay.advance_flow):
            if isinstance(operation, Wait):
                await asyncio.sleep(operation.seconds)
                continue
            async with aclosing(await send(operation)) as response:
                handle_chunk = relay.create_chunk_handler(response)
                async for chunk in response.aiter_bytes():
                    if forwarded := handle_chunk(chunk):
                        yield forwarded
        if relay.is_streaming:
            yield relay.build_final_chunk()

    async def prepend_chunk(first_chunk: bytes) -> AsyncGenerator[bytes, None]:
        yield first_chunk
        async for chunk in chunks:
            yield chunk

    chunks = iter_chunks()
    if (first_chunk := await anext(chunks, None)) is None:
        return await send(relay.result) if isinstance(relay.result, http.Request) else relay.result
    response = relay.build_streaming_response(prepend_chunk(first_chunk))
    response.stream.aclose = chunks.aclose
    return response
