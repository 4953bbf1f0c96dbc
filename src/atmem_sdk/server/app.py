"""The service: every request passes the guard, and then runs one route on a thread."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from importlib.resources import files
from itertools import chain
from pathlib import PurePath
from typing import Any, TypeAlias

from fastapi import FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse
from starlette.requests import ClientDisconnect

from atmem_sdk.errors import AtmemError
from atmem_sdk.memory import Memory
from atmem_sdk.server import attempts, history, openapi, reads, writes
from atmem_sdk.server.bodies import Bodies, decode_body, decode_query, require_key
from atmem_sdk.server.guard import Guard
from atmem_sdk.server.problems import STATUS, Problem, explain
from atmem_sdk.server.routes import Call, Route
from atmem_sdk.server.shapes import Health
from atmem_sdk.state import values
from atmem_sdk.worker import WORKER

Headers: TypeAlias = dict[str, str]
Answer: TypeAlias = Callable[[Request, Headers], Awaitable[Response]]

ROUTES = [*writes.routes, *attempts.routes, *reads.routes, *history.routes]
THREADS = 16

_CHUNK_BYTES = 64 * 2**10
_MEDIA_TYPES = {
    ".html": "text/html",
    ".js": "text/javascript",
    ".css": "text/css",
    ".svg": "image/svg+xml",
}
_ALWAYS = [
    (
        b"content-security-policy",
        b"default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        b"connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        b"require-trusted-types-for 'script'",
    ),
    (b"cross-origin-opener-policy", b"same-origin"),
    (b"cross-origin-resource-policy", b"same-origin"),
    (b"x-content-type-options", b"nosniff"),
    (b"cache-control", b"no-store"),
]


def create_app(memory: Memory, *, hosts: Collection[str] = ()) -> FastAPI:
    """The API and the inspector, over every namespace of the memory's database.

    Args:
        hosts: Names by which the service may be called, besides `localhost` and addresses.
    """
    service = _Service(memory, hosts)
    app = FastAPI(
        openapi_url=None,
        redirect_slashes=False,
        lifespan=service.lifespan,
        exception_handlers={404: _no_route, 405: _no_route},
        telemetry={"tracing": False, "logs": False},  # A span would hold the text of a search.
    )
    for route in ROUTES:
        app.add_route(route.path, service.guarded(service.answering(route)), [route.method])
    live, ready = openapi.HEALTH
    public = {
        live: _constant(values.encode(Health()), "application/json"),
        ready: service.ready,
        "/openapi.json": _constant(values.encode(openapi.document(ROUTES)), "application/json"),
        **dict(_inspector()),
    }
    for path, answer in public.items():
        app.add_route(path, service.guarded(answer))
    return app


class _Service:
    def __init__(self, memory: Memory, hosts: Collection[str]) -> None:
        self._memory, self._guard, self._bodies = memory, Guard(memory, hosts), Bodies()
        # One run is one worker here, whichever thread happens to serve its request.
        self._threads = ThreadPoolExecutor(THREADS, "atmem", WORKER.set, (1,))

    @asynccontextmanager
    async def lifespan(self, _: FastAPI) -> AsyncIterator[None]:
        with self._threads:
            yield

    def guarded(self, answer: Answer) -> Callable[[Request], Awaitable[Response]]:
        async def endpoint(request: Request) -> Response:
            headers = dict(request.headers.items())
            try:
                self._guard.check_host(headers)
                response = await answer(request, headers)
            except AtmemError as error:
                response = _failure(explain(error))
            except ClientDisconnect:
                response = _failure(Problem("bad_request", "The body was cut short."))
            response.raw_headers += _ALWAYS
            return response

        return endpoint

    def answering(self, route: Route) -> Answer:
        async def answer(request: Request, headers: Headers) -> Response:
            call = await self._admit(route, headers)
            query = decode_query(request.scope["query_string"], route.query)
            async with self._bodies.read(request, headers.get("content-length")) as body:
                loop = asyncio.get_running_loop()
                return await loop.run_in_executor(self._threads, _run, route, call, query, body)

        return answer

    async def _admit(self, route: Route, headers: Headers) -> Call:
        self._guard.check_site(headers, own_pages=True)
        scheme, _, secret = headers.get("authorization", "").partition(" ")
        secret = secret.strip() if scheme.lower() == "bearer" else ""
        token = await self._guard.identify(secret, writing=route.method != "GET")
        memory = self._memory.in_namespace(token.namespace)
        return Call(memory, token, require_key(headers.get("idempotency-key")))

    async def ready(self, request: Request, headers: Headers) -> Response:
        await run_in_threadpool(self._memory.check_connection)  # Not behind requests that wait.
        return _json(Health(), 200)


def _run(route: Route, call: Call, query: Any, body: bytearray) -> Response:
    try:
        return _respond(route, call, query, body)
    except AtmemError as error:  # In a future it would form a cycle that holds the decoded body.
        return _failure(explain(error))


def _respond(route: Route, call: Call, query: Any, body: bytearray) -> Response:
    given = [decode_body(body, route.body)] if route.body else []
    answer = route.function(call, query, *given)
    if route.media_type:
        chunks = _in_chunks(answer)  # The first is made here, while an error can still be told.
        return StreamingResponse(chain([next(chunks)], chunks), media_type=route.media_type)
    return _json(answer, route.status) if route.answer else Response(status_code=route.status)


def _in_chunks(pieces: Iterator[bytes]) -> Iterator[bytes]:
    """Each chunk costs a trip to a thread."""
    chunk = bytearray()
    for piece in pieces:
        chunk += piece
        if len(chunk) >= _CHUNK_BYTES:
            yield bytes(chunk)
            chunk.clear()
    yield bytes(chunk)


def _json(answer: object, status: int, headers: Headers | None = None) -> Response:
    return Response(values.encode(answer), status, headers, "application/json")


def _failure(problem: Problem) -> Response:
    status = STATUS[problem.error]
    return _json(problem, status, {"www-authenticate": "Bearer"} if status == 401 else None)


async def _no_route(request: Request, error: Any) -> Response:
    message = f"There is no route {request.method} {request.scope['path']:.100}. See /openapi.json."
    response = _failure(
        Problem("not_found" if error.status_code == 404 else "wrong_method", message)
    )
    if error.status_code == 405:
        methods = [route.method for route in ROUTES if route.path == request.scope["path"]]
        response.headers["allow"] = ", ".join(methods) or "GET"
    response.raw_headers += _ALWAYS
    return response


def _constant(content: bytes, media_type: str) -> Answer:
    async def answer(request: Request, headers: Headers) -> Response:
        return Response(content, media_type=media_type)

    return answer


def _inspector() -> Iterator[tuple[str, Answer]]:
    for file in (files(__package__) / "inspector").iterdir():
        if media_type := _MEDIA_TYPES.get(PurePath(file.name).suffix):
            path = "/" if file.name == "index.html" else f"/{file.name}"
            yield path, _constant(file.read_bytes(), media_type)
