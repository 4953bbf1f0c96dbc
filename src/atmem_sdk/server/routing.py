"""Route registration. A route function's annotations define its query, body and response."""

import hashlib
from collections.abc import Callable
from typing import Any, TypeVar, get_type_hints

from msgspec import Struct

from atmem_sdk.memory import Memory, Token
from atmem_sdk.server.errors import HttpError
from atmem_sdk.server.queries import TaskQuery
from atmem_sdk.state import Values
from atmem_sdk.task import Task
from atmem_sdk.worker import create_run_id

F = TypeVar("F", bound=Callable[..., Any])


class RequestContext(Struct, frozen=True):
    """The authorization and idempotency key of one request.

    Attributes:
        memory: The database, restricted to the token's namespace.
        token: The token that authorized the request.
        key: The value of the Idempotency-Key header.
    """

    memory: Memory
    token: Token
    key: str | None

    def open_task(self, query: TaskQuery) -> Task[Values]:
        """Open the task in `query`. A request without `run` gets a new run ID."""
        run = query.run or create_run_id()
        task = self.memory.task(query.task, run=run, actor=self.token.name, create=False)
        if query.uid not in (None, task.uid):
            message = f"The task with `uid` {query.uid} was deleted. Another task has its name."
            raise HttpError("not_found", message)
        return task

    def get_run_scoped_key(self, run: str | None) -> str | None:
        """Return the idempotency key qualified by `run`, for a request that starts an attempt.

        Two workers that chose the same key would otherwise both be told that they hold the item.
        """
        return self.key and f"{self.key} {hashlib.sha256(str(run).encode()).hexdigest()[:16]}"


class Route(Struct, frozen=True, kw_only=True):
    """One operation of the API.

    Attributes:
        function: Called with a `RequestContext`, the query, and the body if there is one.
        operation_id: The published OpenAPI ID.
        response_type: None if the response has no body.
        accepts_key: Whether the operation takes an idempotency key.
        media_type: The type of a streamed response, or None for JSON.
    """

    method: str
    path: str
    function: Callable[..., Any]
    operation_id: str
    query_type: type
    body_type: type | None
    response_type: Any
    status_code: int
    accepts_key: bool
    media_type: str | None


class RouteTable(list[Route]):
    """The routes of one module."""

    def add_route(
        self,
        method: str,
        path: str,
        *,
        operation_id: str | None = None,
        status_code: int = 200,
        accepts_key: bool = False,
        media_type: str | None = None,
    ) -> Callable[[F], F]:
        """Return a decorator that registers a function at `/v1/{path}`.

        The parameters are those of `Route`. `operation_id` defaults to the function's name, and a
        function that returns None responds with status 204.
        """

        def register_function(function: F) -> F:
            types = get_type_hints(function)
            response_type = None if types["return"] is type(None) else types["return"]
            route = Route(
                method=method,
                path=f"/v1/{path}",
                function=function,
                operation_id=operation_id or function.__name__,
                query_type=types["query"],
                body_type=types.get("body"),
                response_type=response_type,
                status_code=status_code if response_type else 204,
                accepts_key=accepts_key,
                media_type=media_type,
            )
            self.append(route)
            return function

        return register_function
