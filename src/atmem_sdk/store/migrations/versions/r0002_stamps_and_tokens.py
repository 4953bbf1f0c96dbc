"""Stamps on entries, paged snapshots, names in one order on both databases, and tokens."""

from contextlib import suppress

import msgspec
import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


class _Timed(msgspec.Struct):
    at: float = 0.0


def upgrade() -> None:
    sqlite = op.get_bind().dialect.name == "sqlite"
    # SQLite reaches a column by reading through those before it, so the table is made anew there.
    with op.batch_alter_table("atmem_log", recreate="always" if sqlite else "never") as log:
        stamp = sa.Column("stamp", sa.BigInteger, nullable=False, server_default="0")
        log.add_column(stamp, insert_before="entry" if sqlite else None)
    _stamp_entries()
    op.execute("DELETE FROM atmem_snapshots")  # They are made anew from the logs, in pages.
    if not sqlite:
        op.execute("ALTER TABLE atmem_log ALTER entry SET STORAGE EXTERNAL")
        op.execute("ALTER TABLE atmem_snapshots ALTER state SET STORAGE EXTERNAL")
        op.alter_column("atmem_tasks", "name", type_=sa.Text(collation="C"))
    op.create_table(
        "atmem_tokens",
        sa.Column("digest", sa.Text, primary_key=True),
        sa.Column("namespace", sa.Text, nullable=False),
        sa.Column("name", sa.Text, nullable=False),
        sa.Column("read_only", sa.Boolean, nullable=False),
        sa.Column("created", sa.Double, nullable=False),
        sa.UniqueConstraint("namespace", "name", name="atmem_tokens_name"),
    )


def _stamp_entries() -> None:
    following = sa.text(
        "SELECT task, version, entry FROM atmem_log WHERE (task, version) > (:task, :version) "
        "ORDER BY task, version LIMIT 1000"
    )
    stamp = sa.text("UPDATE atmem_log SET stamp = :stamp WHERE task = :task AND version = :version")
    connection, last = op.get_bind(), {"task": 0, "version": 0}
    while rows := connection.execute(following, last).all():
        stamped = [{"task": t, "version": v, "stamp": _stamp(entry)} for t, v, entry in rows]
        connection.execute(stamp, stamped)
        last = stamped[-1]


def _stamp(stored: bytes) -> int:
    with suppress(ValueError):  # A damaged entry must not keep the other tasks from opening.
        return round(msgspec.json.decode(stored[5:], type=_Timed).at * 1e6)
    return 0
