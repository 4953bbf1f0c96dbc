"""Tasks, their logs and their snapshots."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "atmem_tasks",
        sa.Column("id", sa.BigInteger().with_variant(sa.Integer, "sqlite"), primary_key=True),
        sa.Column("namespace", sa.Text, nullable=False),
        sa.Column("name", sa.Text, nullable=False),
        sa.Column("created", sa.Double, nullable=False),
        sa.UniqueConstraint("namespace", "name", name="atmem_tasks_name"),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "atmem_log",
        sa.Column("task", sa.BigInteger, primary_key=True),
        sa.Column("version", sa.BigInteger, primary_key=True),
        sa.Column("key", sa.Text),
        sa.Column("entry", sa.LargeBinary, nullable=False),
    )
    keyed = sa.text('"key" IS NOT NULL')
    op.create_index(
        "atmem_log_key",
        "atmem_log",
        ["task", "key"],
        unique=True,
        sqlite_where=keyed,
        postgresql_where=keyed,
    )
    op.create_table(
        "atmem_snapshots",
        sa.Column("task", sa.BigInteger, primary_key=True, autoincrement=False),
        sa.Column("version", sa.BigInteger, nullable=False),
        sa.Column("state", sa.LargeBinary, nullable=False),
    )
