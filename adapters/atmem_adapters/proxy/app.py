"""The proxy's ASGI app, which authenticates a request and passes it to the relay."""

import asyncio
import re
import threading
from collections.abc import AsyncIterator, Collection, Coroutine
from contextlib import asynccontextmanager
from typing import Any
from urllib.parse import unquote

import httpx
from cachetools import LRUCache
from fastapi import FastAPI, Request, Response
from fastapi.responses import StreamingResponse
from starlette.background import BackgroundTask
from starlette.requests import ClientDisconnect

from atmem_adapters.clients.relay import build_error_response, should_relay
from atmem_adapters.clients.session import AgentSession, SessionOptions
from atmem_adapters.clients.transport import arelay_request
from atmem_sdk import AtmemError, Memory, Refused, StoreError
from atmem_sdk.memory import Token
from atmem_sdk.server.guard import Guard, split_token
from atmem_sdk.server.problems import STATUS, Rejected, explain

MAX_BODY_BYTES = 64 * 2**20
MAX_SESSIONS = 1024

_METHODS = ["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"]
_PATH_PATTERN = re.compile(rb"/t/([^/]+)/v1(/.*)")
_HOP_BY_HOP_HEADERS = re.compile(
    rb"(?i)host|connection|keep-alive|proxy-.*|te|trailer|transfer-encoding|upgrade|expect"
)
_CLIENT_CLOSED_REQUEST = 499


class _RequestError(Exception):
    """Raised with an HTTP status, an error code and a message."""


def create_app(
    memory: Memory,
    upstream: str,
    options: SessionOptions,
    *,
    allowed_hosts: Collection[str] = (),
    require_token: bool = False,
    timeout_seconds: float = 600,
) -> FastAPI:
    """Create an app that serves `/t/{task}/v1/...` from `upstream/...`.

    A request's Host must be `localhost`, an IP address or one of `allowed_hosts`. With
    `require_token`, a request also needs an access token, which selects the namespace.
    """
    guard = Guard(memory, allowed_hosts)
    proxy = _ProxyHandler(
        memory, _parse_upstream_url(upstream), options, guard, require_token, timeout_seconds
    )
    app = FastAPI(openapi_url=None, lifespan=proxy.lifespan)
    app.add_route("/{path:path}", proxy.handle_request, _METHODS)
    return app


class _ProxyHandler:
    def __init__(
        self,
        memory: Memory,
        upstream_url: httpx.URL,
        options: SessionOptions,
        guard: Guard,
        require_token: bool,
        timeout_seconds: float,
    ) -> None:
        self._memory, self._upstream_url, self._options = memory, upstream_url, options
        self._guard, self._require_token = guard, require_token
        self._timeout = httpx.Timeout(timeout_seconds, connect=min(timeout_seconds, 10)).as_dict()
        # Unlike a client, a transport keeps no cookies, follows no redirects and logs no URLs.
        self._transport = httpx.AsyncHTTPTransport(limits=httpx.Limits(max_connections=None))
        self._sessions: LRUCache[tuple[str, str | None, str], AgentSession] = LRUCache(MAX_SESSIONS)
        self._sessions_lock = threading.Lock()

    @asynccontextmanager
    async def lifespan(self, _: FastAPI) -> AsyncIterator[None]:
        async with self._transport:
            yield

    async def handle_request(self, request: Request) -> Response:
        try:
            secret, headers = split_token(request.headers.raw)
            token = await self._authenticate_request(request, secret)
            task_name, upstream_request = await self._build_upstream_request(request, headers)
            forwarding = self._forward_request(token, task_name, upstream_request)
            response = await _cancel_on_disconnect(request, forwarding)
        except ClientDisconnect:
            return Response(status_code=_CLIENT_CLOSED_REQUEST)
        except _RequestError as error:
            response = build_error_response(httpx, *error.args)
        except Rejected as error:
            code = error.problem.error
            response = build_error_response(httpx, STATUS[code], code, str(error))
        except Refused as error:
            response = build_error_response(httpx, 400, "bad_task_name", str(error))
        except StoreError as error:
            response = build_error_response(
                httpx, 503, "task_memory_unavailable", explain(error).message
            )
        except httpx.RequestError as error:
            status = 504 if isinstance(error, httpx.TimeoutException) else 502
            message = f"The upstream did not respond: {type(error).__name__}."
            response = build_error_response(httpx, status, "upstream_unreachable", message)
        return _convert_response(response)

    async def _authenticate_request(self, request: Request, secret: str) -> Token | None:
        self._guard.check_site(request.headers, own_pages=False)
        self._guard.check_host(request.headers)
        needs_token = self._require_token or secret
        return await self._guard.identify(secret, writing=True) if needs_token else None

    async def _build_upstream_request(
        self, request: Request, headers: list[tuple[bytes, bytes]]
    ) -> tuple[str, httpx.Request]:
        path = _PATH_PATTERN.fullmatch(request.scope["raw_path"])
        if not path or ".." in re.split(r"[/\\;]", unquote(path[2])):
            raise _RequestError(
                404, "not_found", "Set the agent's base URL to /t/TASK/v1 on this proxy."
            )
        base_path, _, base_query = self._upstream_url.raw_path.partition(b"?")
        query = b"&".join(filter(None, [base_query, request.scope["query_string"]]))
        try:
            task_name = unquote(path[1], errors="strict")
            target = base_path.rstrip(b"/") + path[2] + (b"?" + query if query else b"")
            url = self._upstream_url.copy_with(raw_path=target)
        except (UnicodeError, httpx.InvalidURL):
            raise _RequestError(400, "bad_url", "The URL is not percent-encoded UTF-8.") from None
        body = bytearray()
        async for chunk in request.stream():
            body += chunk
            if len(body) > MAX_BODY_BYTES:
                raise _RequestError(413, "too_large", f"The body exceeds {MAX_BODY_BYTES:,} bytes.")
        headers = [pair for pair in headers if not _HOP_BY_HOP_HEADERS.fullmatch(pair[0])]
        extensions = {"timeout": self._timeout}
        return task_name, httpx.Request(
            request.method, url, headers=headers, content=bytes(body), extensions=extensions
        )

    async def _forward_request(
        self, token: Token | None, task_name: str, request: httpx.Request
    ) -> httpx.Response:
        send = self._transport.handle_async_request
        if not should_relay(request.method, request.url.path):
            return await send(request)
        session = await asyncio.to_thread(self._get_session, token, task_name)
        response: httpx.Response = await arelay_request(httpx, session, request, send)
        return response

    def _get_session(self, token: Token | None, task_name: str) -> AgentSession:
        """Return the task's session. A task that was deleted and recreated gets a new one."""
        memory = self._memory.in_namespace(token.namespace) if token else self._memory
        task = memory.task(task_name, actor=token.name if token else None)
        key = task.namespace, task.actor, task_name
        with self._sessions_lock:
            session = self._sessions.get(key)
            if session is None or session.driver.task.uid != task.uid:
                session = self._sessions[key] = AgentSession(task.new_run(), self._options)
            return session


async def _cancel_on_disconnect(
    request: Request, forwarding: Coroutine[Any, Any, httpx.Response]
) -> httpx.Response:
    """Await `forwarding`. An undelivered reply must not start an item that is never attempted."""
    result, disconnect = asyncio.create_task(forwarding), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([result, disconnect], return_when=asyncio.FIRST_COMPLETED)
        if not result.done():
            raise ClientDisconnect
        return result.result()
    finally:
        result.cancel()
        disconnect.cancel()


def _convert_response(source: httpx.Response) -> Response:
    response: Response
    if source.is_closed:
        response = Response(source.content, source.status_code)
    else:
        close = BackgroundTask(source.aclose)
        response = StreamingResponse(source.aiter_raw(), source.status_code, background=close)
    response.raw_headers = [
        (name.lower(), value)
        for name, value in source.headers.raw
        if not _HOP_BY_HOP_HEADERS.fullmatch(name)
    ]
    return response


def _parse_upstream_url(upstream: str) -> httpx.URL:
    try:
        url = httpx.URL(upstream)
    except httpx.InvalidURL:
        url = httpx.URL()
    if url.scheme not in ("http", "https") or not url.host or url.userinfo:
        raise AtmemError(
            "The upstream must be an http or https URL with no password in it, such as "
            "https://api.openai.com/v1. Keys come from the agent, with each request."
        )
    return url
