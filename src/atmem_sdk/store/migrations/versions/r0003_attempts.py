"""Fenced attempts, results, tool bindings, tool-call records and the request-to-task table.

The first three are new keys of log entries, which older releases cannot read.
"""

from typing import Any

import sqlalchemy as sa
from alembic import op
from msgspec.structs import asdict

from atmem_sdk.store import legacy_markers
from atmem_sdk.store.formats import decode_frame

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    op.execute("DELETE FROM atmem_snapshots")  # They are rebuilt from the logs, with the tokens.
    tool_calls = op.create_table(
        "atmem_tool_calls",
        sa.Column("task", sa.BigInteger, primary_key=True),
        sa.Column("call_key", sa.Text, primary_key=True),
        sa.Column("attempt", sa.BigInteger, primary_key=True),
        sa.Column("token", sa.Text, nullable=False),
        sa.Column("status", sa.Text, nullable=False),
        sa.Column("sequence", sa.BigInteger, nullable=False),
    )
    op.create_index("atmem_tool_calls_sequence", "atmem_tool_calls", ["task", "sequence"])
    requests = op.create_table(
        "atmem_requests",
        sa.Column("namespace", sa.Text, primary_key=True),
        sa.Column("thread", sa.Text, primary_key=True),
        sa.Column("sequence", sa.BigInteger, primary_key=True),
        sa.Column("request_key", sa.Text, nullable=False),
        sa.Column("task_number", sa.BigInteger, nullable=False),
        sa.Column("created", sa.Double, nullable=False),
        sa.UniqueConstraint("namespace", "thread", "request_key", name="atmem_requests_key"),
    )
    _copy_tool_call_markers(tool_calls)
    _move_request_tasks(requests)
    if op.get_bind().dialect.name == "postgresql":
        _copy_privileges()


def _copy_privileges() -> None:
    """Give each role the same privileges on the new tables as it has on the log."""
    connection = op.get_bind()
    for privilege, role in _select(
        "SELECT privilege_type, rolname FROM pg_class, aclexplode(relacl) "
        "LEFT JOIN pg_roles ON pg_roles.oid = grantee WHERE pg_class.oid = 'atmem_log'::regclass"
    ):
        grantee = (
            connection.dialect.identifier_preparer.quote_identifier(role) if role else "PUBLIC"
        )
        connection.exec_driver_sql(
            f"GRANT {privilege} ON atmem_tool_calls, atmem_requests TO {grantee}"
        )


def _copy_tool_call_markers(table: sa.Table) -> None:
    """Leave the markers in the logs, since checkpoints and exports refer to version numbers."""
    is_marker = """("key" LIKE '% begin' OR "key" LIKE '% end')"""
    for (task_id,) in _select(f"SELECT DISTINCT task FROM atmem_log WHERE {is_marker}"):
        records = legacy_markers.extract_tool_calls(_read_entries(task_id, is_marker))
        op.bulk_insert(table, [asdict(record) | {"task": task_id} for record in records])


def _move_request_tasks(table: sa.Table) -> None:
    """Delete a `thread#requests` task only if the new records replace every one of its entries."""
    candidates = _select("SELECT id, namespace, name FROM atmem_tasks WHERE name LIKE '%#requests'")
    for task_id, namespace, name in candidates:
        if (thread_id := legacy_markers.parse_request_task_name(name)) is None:
            continue
        entry_jsons = (entry_json for _, entry_json in _read_entries(task_id))
        records, has_only_requests = legacy_markers.extract_requests(entry_jsons)
        thread_key = {"namespace": namespace, "thread": thread_id}
        op.bulk_insert(table, [asdict(record) | thread_key for record in records])
        if records and has_only_requests:
            op.execute(f"DELETE FROM atmem_log WHERE task = {task_id:d}")
            op.execute(f"DELETE FROM atmem_tasks WHERE id = {task_id:d}")


def _read_entries(task_id: int, condition: str = "TRUE") -> list[tuple[str | None, bytes]]:
    """Return the key and the JSON of each entry. The JSON of a damaged entry is empty."""
    entries = []
    for key, stored in _select(
        f'SELECT "key", entry FROM atmem_log WHERE task = {task_id:d} AND {condition} '
        "ORDER BY version"
    ):
        try:
            entries.append((key, decode_frame(stored)))
        except (ValueError, TypeError):  # One damaged entry must not keep other tasks from opening.
            entries.append((key, b""))
    return entries


def _select(sql: str) -> list[Any]:
    return list(op.get_bind().execute(sa.text(sql)))
