"""Every SQL statement on tasks and tokens, written once and compiled for each database."""

from collections.abc import Callable
from functools import cache
from typing import Any

import sqlalchemy as sa

from atmem_sdk.store.database import Backend
from atmem_sdk.store.tables import (
    VERSION_TABLE,
    log,
    metadata,
    requests,
    snapshots,
    tasks,
    tokens,
    tool_calls,
)

_task, _copy, _version, _to, _timestamp_us, _previous_timestamp_us = (
    sa.bindparam(name, type_=sa.BigInteger)
    for name in ("task", "copy", "version", "to", "stamp", "previous")
)
_namespace, _name, _key, _after, _pattern = (
    sa.bindparam(name, type_=sa.Text) for name in ("namespace", "name", "key", "after", "pattern")
)
_data = sa.bindparam("data", type_=sa.LargeBinary)
_LIMIT = sa.text("LIMIT :limit")

_has_task_id = tasks.c.id == _task
_has_task_name = (tasks.c.namespace == _namespace) & (tasks.c.name == _name)
_in_version_range = (log.c.task == _task) & (log.c.version > _version) & (log.c.version <= _to)
_created_us = sa.cast(tasks.c.created * sa.literal_column("1e6"), sa.BigInteger)
_entry_columns = (log.c.version, log.c.key, log.c.stamp, log.c.entry)


def _select_timestamp(version: Any, task: Any = _task) -> Any:
    """Select the timestamp of a task's entry. For version 0, it is the task's creation time."""
    entry = log.alias("entry")
    timestamp = sa.select(entry.c.stamp).where(entry.c.task == task, entry.c.version == version)
    return sa.func.coalesce(timestamp.correlate_except(entry).scalar_subquery(), _created_us)


def _build_task_list_query() -> Any:
    max_version = sa.select(sa.func.max(log.c.version)).where(log.c.task == tasks.c.id)
    version = max_version.correlate(tasks).scalar_subquery()
    return (
        sa.select(tasks.c.name, version, tasks.c.created, _select_timestamp(version, tasks.c.id))
        .where(tasks.c.namespace == _namespace, tasks.c.name > _after)
        .where(sa.func.lower(tasks.c.name).like(_pattern, escape="/"))
        .order_by(tasks.c.name)
        .suffix_with(_LIMIT)
    )


def _build_new_entries_query() -> Any:
    """Select a range of entries. The outer join tells an empty range from a deleted task."""
    new_entries = (
        sa.select(*_entry_columns)
        .where(_in_version_range)
        .order_by(log.c.version)
        .suffix_with(_LIMIT)
        .subquery()
    )
    joined = tasks.outerjoin(new_entries, sa.true())
    rows = sa.select(_select_timestamp(_version), new_entries).select_from(joined)
    return rows.where(_has_task_id).order_by(new_entries.c.version)


def _build_snapshot_query() -> Any:
    """Select the task's creation time, and its snapshot's timestamp and bytes."""
    is_usable = (snapshots.c.task == tasks.c.id) & (snapshots.c.version <= _version)
    row = sa.select(_created_us, _select_timestamp(snapshots.c.version), snapshots.c.state)
    joined = tasks.outerjoin(snapshots, is_usable)
    return row.select_from(joined).where(_has_task_id, _has_task_name)


class Statements:
    """SQL text with named parameters."""

    def __init__(self, backend: Backend) -> None:
        def compile_sql(statement: Any) -> str:
            return str(statement.compile(dialect=backend.DIALECT))

        def insert_if_current(table: sa.Table, *columns: Any) -> Any:
            """Build an INSERT that waits for the task's lock, and requires the expected head."""
            is_current = _select_timestamp(_version) == _previous_timestamp_us
            row = sa.select(tasks.c.id, *columns).where(_has_task_id, is_current)
            row = row.with_for_update(read=True, key_share=True, of=tasks)
            return backend.insert(table).from_select(list(table.c), row)

        self.list_namespaces = compile_sql(
            sa.union(sa.select(tasks.c.namespace), sa.select(requests.c.namespace))
        )
        self.list_tasks = compile_sql(_build_task_list_query())
        self.find_task = compile_sql(sa.select(tasks.c.id, tasks.c.created).where(_has_task_name))
        task_insert = backend.insert(tasks).inline().on_conflict_do_nothing()
        self.insert_task = compile_sql(
            task_insert.values(namespace=_namespace, name=_name, created=sa.bindparam("now"))
        )
        self.lock_task = compile_sql(sa.select(tasks.c.id).where(_has_task_id).with_for_update())
        self.delete_task = [
            compile_sql(sa.delete(tasks).where(_has_task_id)),
            compile_sql(sa.delete(log).where(log.c.task == _task)),
            compile_sql(sa.delete(tool_calls).where(tool_calls.c.task == _task)),
            compile_sql(sa.delete(snapshots).where(snapshots.c.task == _task)),
        ]

        next_version = _version + sa.literal_column("1")
        entry_insert = insert_if_current(log, next_version, _key, _timestamp_us, _data)
        self.append_entry = compile_sql(entry_insert.on_conflict_do_nothing())
        entry_values = {
            "task": _task,
            "version": _version,
            "key": _key,
            "stamp": _timestamp_us,
            "entry": _data,
        }
        self.insert_entry = compile_sql(sa.insert(log).values(entry_values))
        self.select_entries = compile_sql(_build_new_entries_query())
        self.find_entry_by_key = compile_sql(
            sa.select(*_entry_columns).where(log.c.task == _task, log.c.key == _key)
        )
        copied = sa.select(_copy, log.c.version, log.c.stamp, log.c.entry).where(_in_version_range)
        self.copy_entries = compile_sql(
            sa.insert(log).from_select(["task", "version", "stamp", "entry"], copied)
        )

        self.select_snapshot = compile_sql(_build_snapshot_query())
        snapshot_insert = insert_if_current(snapshots, _version, _data)
        self.save_snapshot = compile_sql(
            snapshot_insert.on_conflict_do_update(
                index_elements=["task"],
                set_={
                    "version": snapshot_insert.excluded.version,
                    "state": snapshot_insert.excluded.state,
                },
                where=snapshots.c.version <= snapshot_insert.excluded.version,
            )
        )
        self.drop_snapshot = self.delete_task[-1]

        token_rows = sa.select(
            tokens.c.digest, tokens.c.namespace, tokens.c.name, tokens.c.read_only, tokens.c.created
        )
        is_named_token = (tokens.c.namespace == _namespace) & (tokens.c.name == _name)
        self.list_tokens = compile_sql(token_rows)
        self.find_token_by_digest = compile_sql(
            token_rows.where(tokens.c.digest == sa.bindparam("digest"))
        )
        self.find_token_by_name = compile_sql(token_rows.where(is_named_token))
        self.insert_token = compile_sql(backend.insert(tokens).on_conflict_do_nothing())
        self.delete_token = compile_sql(sa.delete(tokens).where(is_named_token))


SELECT_TABLE_SCHEMA = (
    "SELECT nspname FROM pg_class JOIN pg_namespace n ON n.oid = relnamespace "
    f"WHERE pg_class.oid = '{VERSION_TABLE}'::regclass"
)
"""Selects the name of the Postgres schema that contains the SDK's tables."""


def build_grants(dialect: sa.Dialect, schema: str, role: str) -> list[str]:
    """Return the Postgres statements that let `role` read and write the tables in `schema`."""
    quote = dialect.identifier_preparer.quote_identifier
    privileges = (
        f"USAGE ON SCHEMA {quote(schema)}",
        f"SELECT, INSERT, UPDATE, DELETE ON {', '.join(metadata.tables)}",
        f"USAGE ON SEQUENCE {tasks.name}_id_seq",
        f"SELECT ON {VERSION_TABLE}",
    )
    return [f"GRANT {privilege} TO {quote(role)}" for privilege in privileges]


get_statements: Callable[..., Statements] = cache(Statements)
