"""The entry point: a database of tasks."""

import copy
from collections.abc import Iterable, Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Self, TypeVar, overload

from atmem_sdk.errors import Refused
from atmem_sdk.state import RetryPolicy, Update, Values
from atmem_sdk.state.update import Author
from atmem_sdk.store import admin, archive
from atmem_sdk.store.admin import CheckResult, CopyResult
from atmem_sdk.store.cache import ReplicaCache
from atmem_sdk.store.catalog import TaskCatalog, TaskInfo, require_name
from atmem_sdk.store.database import Database
from atmem_sdk.store.location import Location
from atmem_sdk.store.migrate import migrate_database
from atmem_sdk.store.requests import RequestRecord
from atmem_sdk.store.tables import REVISION
from atmem_sdk.store.tokens import TOKEN_CACHE_SECONDS, TOKEN_PATTERN, Token, TokenStore
from atmem_sdk.task import Task
from atmem_sdk.worker import create_run_id

if TYPE_CHECKING:
    from pydantic import BaseModel

    from atmem_sdk.item_type import ItemType

__all__ = [
    "TOKEN_CACHE_SECONDS",
    "TOKEN_PATTERN",
    "CheckResult",
    "CopyResult",
    "Location",
    "Memory",
    "RequestRecord",
    "TaskInfo",
    "Token",
]
"""The store is private, so other modules import the types in `Memory`'s signatures from here."""

M = TypeVar("M", bound="BaseModel")


class Memory:
    """The tasks of one namespace in one database. It is safe to share between threads.

    Args:
        database: The path of a SQLite file, `":memory:"`, a SQLAlchemy URL, or your own engine.
        namespace: The tenant. Each namespace has its own tasks and tokens.
        create: Create the file and the tables if they are missing.
        sync: Flush each write to disk. Without this a power failure can lose the last writes,
            though a killed process cannot. Your own engine keeps its own settings.
        timeout: Seconds that a call waits for a locked SQLite file, or for Postgres to restart.
        trust_model: Let a model amend values that you supplied and reopen items that you settled.

    Raises:
        StoreError: The database is unreachable or from a newer release, or it has no tables and
            `create` is false.
    """

    def __init__(
        self,
        database: Location,
        *,
        namespace: str = "default",
        create: bool = True,
        sync: bool = True,
        timeout: float = 30,
        trust_model: bool = False,
    ) -> None:
        require_name("namespace", namespace)
        self._database = Database(database, sync=sync, create=create, timeout=timeout)
        try:
            migrate_database(self._database, create=create)
            self._database.configure_database()
        except BaseException:
            self._database.close()
            raise
        self._catalog = TaskCatalog(ReplicaCache(self._database), namespace)
        self._tokens = TokenStore(self._database)
        self._model_author: Author = "trusted_model" if trust_model else "model"
        self._run_id = create_run_id()

    @property
    def namespace(self) -> str:
        return self._catalog.namespace

    def in_namespace(self, namespace: str) -> "Memory":
        """Return a `Memory` for `namespace` on the same connections. Closing either closes both."""
        other = copy.copy(self)
        other._catalog = TaskCatalog(self._catalog.cache, namespace)
        return other

    @overload
    def task(
        self,
        name: str,
        *,
        goal: str | None = None,
        retry_policy: RetryPolicy | None = None,
        run: str | None = None,
        actor: str | None = None,
        create: bool = True,
    ) -> Task[Values]: ...

    @overload
    def task(
        self,
        name: str,
        *,
        item_type: type[M],
        goal: str | None = None,
        retry_policy: RetryPolicy | None = None,
        run: str | None = None,
        actor: str | None = None,
        create: bool = True,
    ) -> Task[M]: ...

    def task(
        self,
        name: str,
        *,
        item_type: "type[BaseModel] | None" = None,
        goal: str | None = None,
        retry_policy: RetryPolicy | None = None,
        run: str | None = None,
        actor: str | None = None,
        create: bool = True,
    ) -> Task[Any]:
        """Open a task, or create it.

        Args:
            name: Unique within the namespace.
            item_type: A pydantic model for the items' values, which are dicts without one.
            goal: Refused if the task already has another.
            retry_policy: Stored with the task, for every worker. It replaces an earlier one.
            run: Names the run, where one spans several processes. By default each `Memory` is one.
            actor: The person or service that the log records for this handle's writes.
            create: If false, a missing task raises `TaskNotFound`.

        Returns:
            A handle on the task.

        Raises:
            Refused: `goal` or `item_type` conflicts with the stored task.
        """
        task_item_type = _create_item_type(item_type) if item_type else None
        actor = actor and require_name("actor", actor)
        replica = self._catalog.open_task(name, create=create)
        if (
            task_item_type
            and (state := replica.read_state()).schema.json_schema != task_item_type.json_schema
        ):
            task_item_type.require_readable(state)
        task: Task[Any] = Task(
            self._catalog, replica, task_item_type, run or self._run_id, self._model_author, actor
        )
        if task_item_type or retry_policy or goal is not None:
            item_schema = task_item_type.json_schema if task_item_type else None
            task.update(Update(goal=goal, item_schema=item_schema, retry_policy=retry_policy))
        return task

    def tasks(
        self, *, after: str | None = None, limit: int | None = None, containing: str | None = None
    ) -> list[TaskInfo]:
        """List the namespace's tasks, sorted by name.

        Args:
            after: Include only the names that follow this one.
            limit: The maximum number of tasks. The default is all of them.
            containing: Include only the names that contain this text, ignoring ASCII case.
        """
        return self._catalog.list_tasks(after, limit, containing)

    def restore(self, lines: Iterable[bytes], *, name: str | None = None) -> Task[Values]:
        """Import a log from `Task.export` atomically. An existing task gets the entries it lacks.

        Args:
            lines: The exported JSON Lines.
            name: The task's name. The default is the name in the export.

        Returns:
            A handle on the task.

        Raises:
            Refused: The export is invalid, or the existing task has another history.
        """
        parsed = archive.read_archive(lines)
        name = parsed.name if name is None else name
        self._catalog.restore_task(parsed, name)
        return self.task(name, create=False)

    def delete(self, name: str) -> None:
        """Delete the task `name` and its history. Its forks are kept.

        Raises:
            TaskNotFound: There is no such task.
        """
        self._catalog.delete_task(name)

    def prune(self, older_than: timedelta, *, dry_run: bool = False) -> list[TaskInfo]:
        """Delete the complete tasks that have no failed item and no recent write.

        This also deletes the request records of each thread that has had no recent request.

        Args:
            older_than: The minimum time since a task's last write.
            dry_run: Only list the tasks.

        Returns:
            The tasks that were deleted, or that would be.
        """
        return self._catalog.prune_tasks(older_than.total_seconds(), dry_run=dry_run)

    # Requests. An adapter records which of a conversation thread's tasks each request works on.

    def assign_request(self, thread_id: str, request_ids: Sequence[str], task_number: int) -> int:
        """Assign a request to a task atomically, unless it is assigned already.

        Args:
            thread_id: The ID of the conversation thread.
            request_ids: The IDs under which the request is known. One match identifies it.
            task_number: 1 for the task that is named like the thread, 2 for `thread#2`, and so on.

        Returns:
            The number of the request's task, which is not `task_number` if it had another.

        Raises:
            Refused: An argument is invalid.
        """
        return self._catalog.open_requests(thread_id).assign_task(request_ids, task_number)

    def find_request(self, thread_id: str, request_id: str) -> RequestRecord | None:
        """Return the record of `request_id` in the thread `thread_id`, or None if it has none."""
        return self._catalog.open_requests(thread_id).find_record(request_id)

    def list_requests(self, thread_id: str, *, limit: int | None = None) -> list[RequestRecord]:
        """Return up to `limit` request records of the thread `thread_id`, latest first."""
        return self._catalog.open_requests(thread_id).list_records(limit)

    def delete_requests(self, thread_id: str) -> None:
        """Delete the request records of the thread `thread_id`. Its tasks are kept."""
        self._catalog.open_requests(thread_id).delete_records()

    # Tokens

    def create_token(self, name: str, *, read_only: bool = False) -> str:
        """Create a bearer token for this namespace, for the HTTP service and the proxy.

        Args:
            name: Unique within the namespace. It is the `actor` of the token's writes.
            read_only: Deny writes.

        Returns:
            The token's secret. Only its digest is stored, so it cannot be read again.

        Raises:
            Refused: The name is invalid or in use.
        """
        if secret := self._tokens.create_token(self.namespace, name, read_only=read_only):
            return secret
        raise Refused(
            f"The namespace {self.namespace!r} has a token named {name!r} already. Revoke that "
            "one, or choose another name.",
            "conflict",
        )

    def create_initial_token(self) -> str | None:
        """Create the token "admin" and return its secret, unless the database has any token."""
        if self.list_tokens():
            return None
        return self._tokens.create_token(self.namespace, "admin", read_only=False)

    def revoke_token(self, name: str) -> None:
        """Delete this namespace's token `name`. When this returns, no server accepts it.

        Raises:
            Refused: There is no such token.
        """
        self._tokens.revoke_token(self.namespace, name)

    def find_token(self, secret: str) -> Token | None:
        """Return the token of any namespace that has this `secret`, or None if there is none."""
        return self._tokens.find_token(secret)

    # Administration. These methods cover the whole database, unless they are given a namespace.

    def list_tokens(self, *, namespace: str | None = None) -> list[Token]:
        """Return the tokens of `namespace`, or of all namespaces, sorted by namespace and name."""
        tokens = self._tokens.read_tokens(namespace).values()
        return sorted(tokens, key=lambda token: (token.namespace, token.name))

    def list_namespaces(self) -> list[str]:
        """Return the sorted names of the database's namespaces that contain a task or a request."""
        return admin.list_namespaces(self._database)

    def check_tasks(self, *, namespace: str | None = None, repair: bool = False) -> CheckResult:
        """Replay each task's log and compare the result with its snapshot.

        Args:
            namespace: Check only this namespace. The default is all namespaces.
            repair: Rebuild each snapshot that is damaged or differs from its log.

        Returns:
            The `task_count` and the `violations` that were found.
        """
        return admin.check_tasks(self._database, namespace, repair=repair)

    def copy_tasks(self, target: "Memory", *, namespace: str | None = None) -> list[CopyResult]:
        """Copy each task's log, or the entries that are missing there, to another database.

        Args:
            target: Any `Memory` on the other database. Tasks keep their namespaces.
            namespace: Copy only this namespace. The default is all namespaces.

        Returns:
            One result for each task. Its `error` is set if the task is damaged, or has another
            history in `target`. A thread that has other requests in `target` also gets a result
            with an `error`.
        """
        return list(admin.copy_tasks(self._database, target._database, namespace))

    def copy_tokens(self, target: "Memory", *, namespace: str | None = None) -> list[CopyResult]:
        """Copy tokens as `copy_tasks` copies tasks. This restores tokens revoked in `target`."""
        return list(admin.copy_tokens(self._database, target._database, namespace))

    def grant_access(self, role: str) -> None:
        """Let the Postgres `role` read and write the SDK's tables, but not alter them.

        Raises:
            StoreError: The database is not Postgres, or the role does not exist.
        """
        admin.grant_access(self._database, role)

    def check_connection(self) -> None:
        """Raise `StoreError` unless the database responds now. This does not wait for a restart."""
        self._database.check_connection()

    def get_database_name(self) -> str:
        """Return the database's path, or its URL without the password."""
        return str(self._database)

    def get_schema_revision(self) -> str:
        """Return the revision of the tables. Opening a `Memory` upgrades them to the latest."""
        return REVISION

    def close(self) -> None:
        """Close the connections. An engine that you passed stays open."""
        self._database.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Memory {self._database}>"


def _create_item_type(model: type[M]) -> "ItemType[M]":
    from atmem_sdk.item_type import ItemType  # An untyped task never imports pydantic.

    return ItemType(model)
