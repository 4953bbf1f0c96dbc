"""Runs the migrations on the connection, and within the lock, that `migrate_database` holds."""

from alembic import context

from atmem_sdk.store.tables import VERSION_TABLE

context.configure(
    connection=context.config.attributes["connection"],
    version_table=VERSION_TABLE,
    transactional_ddl=True,
)
context.run_migrations()
