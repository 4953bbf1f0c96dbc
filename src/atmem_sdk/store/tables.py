"""The tables as the newest migration leaves them. Their prefix lets them share a database."""

import sqlalchemy as sa

REVISION = "0003"
VERSION_TABLE = "atmem_alembic_version"

metadata = sa.MetaData()
_CODE_POINT_ORDERED_TEXT = sa.Text().with_variant(sa.Text(collation="C"), "postgresql")

tasks = sa.Table(
    "atmem_tasks",
    metadata,
    # Never reused, so a handle on a deleted task cannot reach a new task of the same name.
    sa.Column("id", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
    sa.Column("namespace", sa.Text, nullable=False),
    sa.Column("name", _CODE_POINT_ORDERED_TEXT, nullable=False),
    sa.Column("created", sa.Double, nullable=False),
    sa.UniqueConstraint("namespace", "name", name="atmem_tasks_name"),
    sqlite_autoincrement=True,
)

# Not WITHOUT ROWID: SQLite would then read a large entry whole each time it compared its key.
log = sa.Table(
    "atmem_log",
    metadata,
    # The primary key rejects a stale writer, so a write needs only one INSERT.
    sa.Column("task", sa.BigInteger, primary_key=True),
    sa.Column("version", sa.BigInteger, primary_key=True),
    sa.Column("key", sa.Text),
    # The entry's time in microseconds. It distinguishes an entry written after a restore.
    sa.Column("stamp", sa.BigInteger, nullable=False),
    sa.Column("entry", sa.LargeBinary, nullable=False),
)
HAS_KEY = sa.text('"key" IS NOT NULL')
log_keys = sa.Index("atmem_log_key", log.c.task, log.c.key, unique=True, sqlite_where=HAS_KEY)

snapshots = sa.Table(
    "atmem_snapshots",
    metadata,
    sa.Column("task", sa.BigInteger, primary_key=True, autoincrement=False),
    sa.Column("version", sa.BigInteger, nullable=False),
    sa.Column("state", sa.LargeBinary, nullable=False),
)

tokens = sa.Table(
    "atmem_tokens",
    metadata,
    sa.Column("digest", sa.Text, primary_key=True),
    sa.Column("namespace", sa.Text, nullable=False),
    sa.Column("name", sa.Text, nullable=False),
    sa.Column("read_only", sa.Boolean, nullable=False),
    sa.Column("created", sa.Double, nullable=False),
    sa.UniqueConstraint("namespace", "name", name="atmem_tokens_name"),
)

tool_calls = sa.Table(
    "atmem_tool_calls",
    metadata,
    # The key admits one writer for each attempt at a call.
    sa.Column("task", sa.BigInteger, primary_key=True),
    sa.Column("call_key", sa.Text, primary_key=True),
    sa.Column("attempt", sa.BigInteger, primary_key=True),
    sa.Column("token", sa.Text, nullable=False),
    sa.Column("status", sa.Text, nullable=False),
    sa.Column("sequence", sa.BigInteger, nullable=False),
    sa.Index("atmem_tool_calls_sequence", "task", "sequence"),
)

requests = sa.Table(
    "atmem_requests",
    metadata,
    sa.Column("namespace", sa.Text, primary_key=True),
    sa.Column("thread", sa.Text, primary_key=True),
    sa.Column("sequence", sa.BigInteger, primary_key=True),
    sa.Column("request_key", sa.Text, nullable=False),
    sa.Column("task_number", sa.BigInteger, nullable=False),
    sa.Column("created", sa.Double, nullable=False),
    sa.UniqueConstraint("namespace", "thread", "request_key", name="atmem_requests_key"),
)
