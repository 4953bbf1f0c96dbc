"""Operations on a whole database, across its namespaces."""

from collections.abc import Iterator
from contextlib import suppress

from msgspec import Struct

from atmem_sdk.errors import DamagedLog, Refused, StoreError, TaskNotFound
from atmem_sdk.store import archive
from atmem_sdk.store.cache import ReplicaCache
from atmem_sdk.store.catalog import TaskCatalog, TaskInfo
from atmem_sdk.store.check import IntegrityViolation, check_log
from atmem_sdk.store.database import Database
from atmem_sdk.store.log import TaskLog
from atmem_sdk.store.requests import list_thread_ids
from atmem_sdk.store.statements import SELECT_TABLE_SCHEMA, build_grants, get_statements
from atmem_sdk.store.tokens import TokenStore
from atmem_sdk.store.tool_calls import ToolCallStore


class CopyResult(Struct, frozen=True):
    """The result of copying one task or token.

    Attributes:
        is_changed: Whether anything was written to the target.
        error: Why it was not copied, if it was not.
    """

    namespace: str
    name: str
    is_changed: bool = False
    error: str | None = None


class CheckResult(Struct, frozen=True):
    """The number of tasks that were checked, and the violations that were found."""

    task_count: int
    violations: list[IntegrityViolation]


def list_namespaces(database: Database) -> list[str]:
    """Return the sorted names of the namespaces that contain a task or a request."""
    rows = database.execute(get_statements(database.backend).list_namespaces, {}).rows
    return sorted(namespace for (namespace,) in rows)


def _open_catalogs(database: Database, namespace: str | None) -> list[TaskCatalog]:
    cache = ReplicaCache(database)
    return [
        TaskCatalog(cache, name)
        for name in ([namespace] if namespace else list_namespaces(database))
    ]


def check_tasks(database: Database, namespace: str | None, *, repair: bool) -> CheckResult:
    """Check the log and snapshot of each task. Concurrent writes are allowed."""
    results = []
    for catalog in _open_catalogs(database, namespace):
        for info in catalog:
            with suppress(TaskNotFound):
                results.append(
                    check_log(TaskLog(database, catalog.find_task(info.name)[0]), repair=repair)
                )
    return CheckResult(len(results), [violation for violation in results if violation])


def copy_tasks(source: Database, target: Database, namespace: str | None) -> Iterator[CopyResult]:
    """Copy the log entries, tool-call records and requests that `target` lacks."""
    target_cache = ReplicaCache(target)
    for source_catalog in _open_catalogs(source, namespace):
        target_catalog = TaskCatalog(target_cache, source_catalog.namespace)
        for thread_id in list_thread_ids(source, source_catalog.namespace):
            try:
                _copy_requests(source_catalog, target_catalog, thread_id)
            except Refused as error:
                yield CopyResult(source_catalog.namespace, thread_id, error=str(error))
        existing = {info.name: info for info in target_catalog}
        for info in source_catalog:
            with suppress(TaskNotFound):
                yield _copy_task(source_catalog, target_catalog, info, existing.get(info.name))


def _copy_requests(source: TaskCatalog, target: TaskCatalog, thread_id: str) -> None:
    records = source.open_requests(thread_id).list_records()
    if records != (target_store := target.open_requests(thread_id)).list_records():
        target_store.run_atomically(lambda store: store.merge_records(records))


def _compute_tool_call_checksum(catalog: TaskCatalog, name: str) -> object:
    log = TaskLog(catalog.cache.database, catalog.find_task(name)[0])
    return ToolCallStore(log).compute_checksum()


def _copy_task(
    source: TaskCatalog, target: TaskCatalog, info: TaskInfo, existing: TaskInfo | None
) -> CopyResult:
    key = source.namespace, info.name
    # Equal infos mean the same version, written in the same microsecond.
    if existing == info and (
        _compute_tool_call_checksum(source, info.name)
        == _compute_tool_call_checksum(target, info.name)
    ):
        return CopyResult(*key)
    try:
        address, created = source.find_task(info.name)
        lines = archive.write_archive(
            TaskLog(source.cache.database, address), created, info.version
        )
        is_changed = target.restore_task(archive.read_archive(lines), info.name)
    except (DamagedLog, Refused) as error:
        return CopyResult(*key, error=str(error))
    return CopyResult(*key, is_changed=is_changed)


def copy_tokens(source: Database, target: Database, namespace: str | None) -> Iterator[CopyResult]:
    """Copy the tokens that `target` lacks, including any that were revoked there."""
    target_store = TokenStore(target)
    existing = target_store.read_tokens(namespace)
    for digest, token in TokenStore(source).read_tokens(namespace).items():
        if target_store.insert_token(digest, token):
            yield CopyResult(token.namespace, token.name, is_changed=digest not in existing)
        else:
            error = "The target has another token of this name. Revoke it there."
            yield CopyResult(token.namespace, token.name, error=error)


def grant_access(database: Database, role: str) -> None:
    """Let a Postgres role read and write the tables, but not alter them."""
    with database.transaction(is_write=True) as connection:
        if connection.dialect.name != "postgresql":
            raise StoreError("Only Postgres has roles. Leave out --grant.")
        schema = connection.exec_driver_sql(SELECT_TABLE_SCHEMA).scalar_one()
        for statement in build_grants(connection.dialect, schema, role):
            connection.exec_driver_sql(statement)
