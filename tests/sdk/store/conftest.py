import pytest
import sqlalchemy as sa


@pytest.fixture
def engine(db):
    engine = sa.create_engine(db.replace("postgresql:", "postgresql+psycopg:"))
    yield engine
    engine.dispose()


@pytest.fixture
def execute_sql(engine):
    def execute(text, **parameters):
        with engine.begin() as connection:
            result = connection.execute(sa.text(text), parameters)
            return result.all() if result.returns_rows else None

    return execute


@pytest.fixture
def snapshotted_task(memory):
    """A task with enough history for a snapshot."""
    task = memory.task("busy")
    for n in range(250):
        task.add({"secret": n}, id=str(n))
    return task
