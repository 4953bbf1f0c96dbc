"""The SQL statements on tool-call records and on the request-to-task table."""

from collections.abc import Callable
from functools import cache

import sqlalchemy as sa

from atmem_sdk.store.database import Backend
from atmem_sdk.store.tables import requests, tasks, tool_calls


def _compile_statement(backend: Backend, statement: sa.ClauseElement) -> str:
    return str(statement.compile(dialect=backend.DIALECT))


def _bind_columns(table: sa.Table) -> dict[str, sa.BindParameter[object]]:
    return {column.name: sa.bindparam(column.name, type_=column.type) for column in table.c}


class ToolCallStatements:
    """SQL text whose parameters are named like the columns of `atmem_tool_calls`."""

    def __init__(self, backend: Backend) -> None:
        columns, bound = tool_calls.c, _bind_columns(tool_calls)
        is_in_task = columns.task == bound["task"]
        is_attempt = sa.and_(*(column == bound[column.name] for column in tool_calls.primary_key))
        sequence = sa.select(sa.func.coalesce(sa.func.max(columns.sequence), sa.text("0")))
        sequence = sequence.where(is_in_task).correlate(None)
        next_sequence = sequence.scalar_subquery() + sa.literal_column("1")
        records = sa.select(*(column for column in columns if column.name != "task"))
        checksum = sa.select(sa.func.count(), sa.func.sum(columns.sequence))

        self.select_sequence = _compile_statement(backend, sequence)
        self.select_checksum = _compile_statement(backend, checksum.where(is_in_task))
        self.select_all = _compile_statement(backend, records.where(is_in_task))
        self.select_attempt = _compile_statement(backend, records.where(is_attempt))

        # Selecting from the task's row keeps a concurrent deletion from leaving an orphan record.
        new_row = sa.select(*(bound | {"sequence": next_sequence}).values())
        new_row = new_row.where(tasks.c.id == bound["task"])
        new_row = new_row.with_for_update(read=True, key_share=True, of=tasks)
        insert = backend.insert(tool_calls)
        self.insert_next = _compile_statement(
            backend, insert.from_select(list(columns), new_row).on_conflict_do_nothing()
        )
        self.end_attempt = _compile_statement(
            backend,
            sa.update(tool_calls)
            .where(is_attempt, columns.status == sa.literal_column("'started'"))
            .values(status=bound["status"], sequence=next_sequence),
        )
        self.upsert = _compile_statement(
            backend,
            insert.on_conflict_do_update(
                index_elements=list(tool_calls.primary_key),
                set_={"status": insert.excluded.status, "sequence": insert.excluded.sequence},
            ),
        )


class RequestStatements:
    """SQL text whose parameters are named like the columns of `atmem_requests`."""

    def __init__(self, backend: Backend) -> None:
        columns, bound = requests.c, _bind_columns(requests)
        is_in_namespace = columns.namespace == bound["namespace"]
        is_in_thread = is_in_namespace & (columns.thread == bound["thread"])
        records = sa.select(
            columns.sequence, columns.request_key, columns.task_number, columns.created
        ).where(is_in_thread)
        latest = records.order_by(columns.sequence.desc()).suffix_with(sa.text("LIMIT :limit"))
        by_key = records.where(columns.request_key == bound["request_key"])
        by_task = records.where(columns.task_number == bound["task_number"])
        threads = sa.select(columns.thread).where(is_in_namespace).group_by(columns.thread)
        idle_threads = threads.having(sa.func.max(columns.created) < bound["created"])

        self.select_latest = _compile_statement(backend, latest)
        self.select_by_key = _compile_statement(backend, by_key)
        self.select_by_task = _compile_statement(backend, by_task.order_by(columns.sequence))
        self.select_threads = _compile_statement(backend, threads)
        self.insert = _compile_statement(backend, backend.insert(requests).on_conflict_do_nothing())
        self.delete_thread = _compile_statement(backend, sa.delete(requests).where(is_in_thread))
        self.delete_idle_threads = _compile_statement(
            backend,
            sa.delete(requests).where(
                is_in_namespace, columns.thread.in_(idle_threads.correlate(None))
            ),
        )


get_tool_call_statements: Callable[..., ToolCallStatements] = cache(ToolCallStatements)
get_request_statements: Callable[..., RequestStatements] = cache(RequestStatements)
