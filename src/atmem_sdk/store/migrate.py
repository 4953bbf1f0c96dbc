"""Creates or upgrades a database's tables. Many processes may do so concurrently."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import sqlalchemy as sa

from atmem_sdk.errors import StoreError
from atmem_sdk.store.database import Database
from atmem_sdk.store.tables import REVISION, VERSION_TABLE, metadata

_ALEMBIC_LOCK = threading.Lock()  # Alembic keeps its context in module globals.
_NO_PRIVILEGE, _NO_SCHEMA = "42501", "3F000"
_VERSIONS = sa.Table(
    VERSION_TABLE, sa.MetaData(), sa.Column("version_num", sa.String(32), primary_key=True)
)


def migrate_database(database: Database, *, create: bool) -> None:
    """Upgrade the tables, or create them if `create` is true."""
    with database.transaction() as connection, _translate_privilege_errors(database):
        revision = _read_revision(database, connection)
    if revision is None and not create:
        raise StoreError(f"{database} is not an atmem-sdk database: it holds no task memory.")
    if revision == REVISION:
        return
    with _ALEMBIC_LOCK, database.transaction(is_write=True) as connection:
        database.backend.lock_schema(connection)
        with _translate_privilege_errors(database):
            if (revision := _read_revision(database, connection)) is None:
                _create_tables(connection)
            elif revision != REVISION:
                _upgrade_tables(connection)


@contextmanager
def _translate_privilege_errors(database: Database) -> Iterator[None]:
    try:
        yield
    except sa.exc.ProgrammingError as error:
        if getattr(error.orig, "sqlstate", None) not in (_NO_PRIVILEGE, _NO_SCHEMA):
            raise
        raise StoreError(
            f"{database} has no current tables that this role may use, and it may not make them. "
            "Run `atmem-sdk db upgrade --grant THIS_ROLE` as their owner, whose search_path must "
            "begin with a schema that is in this role's."
        ) from None


def _create_tables(connection: sa.Connection) -> None:
    """Create the latest tables without Alembic, which is slower to import than the SDK."""
    metadata.create_all(connection, checkfirst=False)
    _VERSIONS.create(connection, checkfirst=True)
    connection.execute(_VERSIONS.insert().values(version_num=REVISION))


def _upgrade_tables(connection: sa.Connection) -> None:
    from alembic import command, config

    alembic_config = config.Config(attributes={"connection": connection})
    script_directory = str(Path(__file__).with_name("migrations"))
    alembic_config.set_main_option("script_location", script_directory.replace("%", "%%"))
    command.upgrade(alembic_config, "head")


def _read_revision(database: Database, connection: sa.Connection) -> str | None:
    if not sa.inspect(connection).has_table(VERSION_TABLE):
        return None
    revision: str | None = connection.scalar(sa.select(_VERSIONS))
    if revision is not None and revision > REVISION:
        raise StoreError(
            f"{database} was written by a newer release of atmem-sdk (format {revision}; this "
            f"release reads up to {REVISION}). Upgrade atmem-sdk."
        )
    return revision
