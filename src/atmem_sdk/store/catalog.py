"""The tasks of one namespace: finding, creating, listing, copying and deleting them."""

import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime

from msgspec import Struct
from msgspec.structs import replace

from atmem_sdk.errors import DamagedLog, Refused, TaskNotFound
from atmem_sdk.logger import logger
from atmem_sdk.state import limits
from atmem_sdk.state.limits import MAX_VERSION
from atmem_sdk.store import legacy_markers
from atmem_sdk.store.archive import Archive
from atmem_sdk.store.cache import ReplicaCache
from atmem_sdk.store.database import Execute
from atmem_sdk.store.log import MAX_BATCH_SIZE, TaskAddress, TaskLog
from atmem_sdk.store.replica import TaskReplica
from atmem_sdk.store.requests import RequestStore, prune_requests
from atmem_sdk.store.statements import get_statements
from atmem_sdk.store.tool_calls import ToolCallStore
from atmem_sdk.thread_names import parse_task_name


class TaskInfo(Struct, frozen=True):
    """The metadata of a task, which is read without loading the task.

    Attributes:
        updated: The time of its last write, or else of its creation.
    """

    name: str
    version: int
    created: datetime
    updated: datetime


def require_name(kind: str, name: str) -> str:
    """Return `name`, or raise `Refused` unless it is printable and within its length limit.

    Such a name means the same in both databases and in a terminal.
    """
    max_length = limits.MAX_NAMESPACE_CHARS if kind == "namespace" else limits.MAX_NAME_CHARS
    if not (isinstance(name, str) and 0 < len(name) <= max_length and name.isprintable()):
        raise Refused(
            f"The {kind} must be 1 to {max_length} printable characters, not {name!r:.80}."
        )
    return name


class TaskCatalog:
    """The tasks of one namespace. It is stateless, so one can be created for each request."""

    def __init__(self, cache: ReplicaCache, namespace: str) -> None:
        self.cache, self.namespace = cache, require_name("namespace", namespace)
        self._database = cache.database
        self._sql = get_statements(cache.database.backend)

    def open_task(self, name: str, *, create: bool) -> TaskReplica:
        while True:
            try:
                return self.cache.get_replica(self.find_task(name)[0])
            except TaskNotFound:
                if not create:
                    raise
            self._insert_task(self._database.execute, name, self._database.now())

    def find_task(self, name: str) -> tuple[TaskAddress, float]:
        """Return a task's address and creation time. Raises `TaskNotFound` if it is missing."""
        if found := self._select_task(self._database.execute, name):
            return found
        raise TaskNotFound(
            f"There is no task {name!r} in the namespace {self.namespace!r} of {self._database}."
        )

    def list_tasks(
        self, after: str | None, limit: int | None, containing: str | None
    ) -> list[TaskInfo]:
        substring = require_name("search", containing) if containing else ""
        substring = substring.encode().lower().decode()  # ASCII only, like SQL's lower().
        parameters = {
            "namespace": self.namespace,
            "after": require_name("task's name", after) if after else "",
            "pattern": "%" + re.sub("[/%_]", r"/\g<0>", substring) + "%",
            "limit": MAX_VERSION if limit is None else min(max(limit, 0), MAX_VERSION),
        }
        rows = self._database.execute(self._sql.list_tasks, parameters).rows
        return [_build_task_info(*row) for row in rows]

    def __iter__(self) -> Iterator[TaskInfo]:
        after = None
        while page := self.list_tasks(after, MAX_BATCH_SIZE, None):
            yield from page
            after = page[-1].name

    def fork_task(self, source: TaskReplica, name: str, version: int) -> TaskReplica:
        """Copy the log of `source` up to `version`, so that the fork is independent of it."""
        head, now = source.get_head_at(version), self._database.now()

        def copy_rows(execute: Execute) -> None:
            is_new, log, created = self._get_or_create(execute, name, now)
            if created != now:  # If equal, this call created it and lost the commit's response.
                raise Refused(
                    f"A task named {name!r} exists already. Fork to another name.", "conflict"
                )
            parameters = {"task": source.log.id, "copy": log.id, "version": 0, "to": version}
            if is_new and execute(self._sql.copy_entries, parameters).row_count != version:
                raise TaskNotFound(f"The task {source.log.name!r} has been deleted.")
            log.save_snapshot(head)

        self._database.run_in_transaction(copy_rows)
        return self.open_task(name, create=False)

    def restore_task(self, archive: Archive, name: str) -> bool:
        """Create a task from `archive`, or add what it lacks. Returns whether the task changed."""

        def restore_rows(execute: Execute) -> bool:
            is_new, log, _ = self._get_or_create(execute, name, archive.created)
            existing_count = 0
            for existing_count, row in enumerate(log.lock().read_rows(0, len(archive.rows)), 1):
                if row.json != archive.rows[existing_count - 1].json:
                    raise Refused(
                        f"A task named {name!r} exists already, and differs from this log at "
                        f"version {existing_count}. Import it under another name.",
                        "conflict",
                    )
            if missing := archive.rows[existing_count:]:
                log.insert_rows(missing)
                log.save_snapshot(archive.head)
            self._restore_requests(execute, archive, name)
            has_new_calls = ToolCallStore(log, execute).merge_records(archive.tool_calls)
            return is_new or bool(missing) or has_new_calls

        return self._database.run_in_transaction(restore_rows)

    def open_requests(self, thread_id: str, execute: Execute | None = None) -> RequestStore:
        """Return the store of a thread's requests. This does no I/O."""
        require_name("thread_id", thread_id)
        return RequestStore(self._database, self.namespace, thread_id, execute)

    def _restore_requests(self, execute: Execute, archive: Archive, name: str) -> None:
        if thread_id := legacy_markers.parse_request_task_name(name):
            records, _ = legacy_markers.extract_requests(row.json for row in archive.rows)
            self.open_requests(thread_id, execute).merge_records(records)
        elif archive.requests and (parsed_name := parse_task_name(name)):
            thread_id, task_number = parsed_name
            records = [replace(record, task_number=task_number) for record in archive.requests]
            with suppress(Refused):  # The task is still usable in a thread with other requests.
                self.open_requests(thread_id, execute).merge_records(records)

    def delete_task(self, name: str) -> None:
        address, _ = self.find_task(name)
        self._delete_rows(address)
        self._database.erase_deleted_rows()

    def prune_tasks(self, age_seconds: float, *, dry_run: bool) -> list[TaskInfo]:
        """Delete the complete tasks and the threads' requests that are idle for `age_seconds`."""
        cutoff, pruned = self._database.now() - age_seconds, []
        for info in self:
            with suppress(TaskNotFound):
                if info.updated.timestamp() < cutoff and self._prune_if_complete(info, dry_run):
                    pruned.append(info)
        if not dry_run and (prune_requests(self._database, self.namespace, cutoff) or pruned):
            self._database.erase_deleted_rows()
        return pruned

    def _prune_if_complete(self, info: TaskInfo, dry_run: bool) -> bool:
        address, created = self.find_task(info.name)
        try:
            state = self.cache.load_replica(address).head.state
        except DamagedLog as error:
            logger.warning("%s It is kept, since it may not be complete.", error)
            return False
        is_unchanged = (state.version, _to_datetime(created)) == (info.version, info.created)
        if state.outcome in ("incomplete", "some_failed") or not is_unchanged:
            return False
        return dry_run or self._delete_rows(address, max_version=info.version)

    def _delete_rows(self, address: TaskAddress, max_version: int = MAX_VERSION) -> bool:
        def delete_if_unchanged(log: TaskLog) -> bool:
            with suppress(TaskNotFound):
                if any(log.read_rows(max_version)):
                    return False
            log.delete_task()
            return True

        if is_deleted := TaskLog(self._database, address).run_locked(delete_if_unchanged):
            self.cache.evict(address)
            logger.info("Deleted the task %r of the namespace %r.", address.name, self.namespace)
        return is_deleted

    def _get_or_create(
        self, execute: Execute, name: str, now: float
    ) -> tuple[bool, TaskLog, float]:
        """Create a task unless it exists. Returns whether it is new, its log and creation time."""
        while True:
            is_new = self._insert_task(execute, name, now)
            if found := self._select_task(execute, name):
                address, created = found
                return is_new, TaskLog(self._database, address, execute), now if is_new else created

    def _select_task(self, execute: Execute, name: str) -> tuple[TaskAddress, float] | None:
        for id, created in execute(self._sql.find_task, self._build_name_parameters(name)).rows:
            return TaskAddress(id, self.namespace, name), created
        return None

    def _insert_task(self, execute: Execute, name: str, now: float) -> bool:
        parameters = self._build_name_parameters(name) | {"now": now}
        return execute(self._sql.insert_task, parameters).row_count == 1

    def _build_name_parameters(self, name: str) -> dict[str, object]:
        return {"namespace": self.namespace, "name": require_name("task's name", name)}


def _build_task_info(name: str, version: int | None, created: float, updated_us: int) -> TaskInfo:
    updated = max(created, updated_us / 1e6)
    return TaskInfo(name, version or 0, _to_datetime(created), _to_datetime(updated))


def _to_datetime(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)
