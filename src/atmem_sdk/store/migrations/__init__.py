"""Alembic's script directory. `atmem_sdk.store.migrate` runs it."""
