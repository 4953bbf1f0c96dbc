import pytest

from atmem_sdk import Memory


@pytest.fixture
def memory():
    with Memory(":memory:") as in_memory_database:
        yield in_memory_database


@pytest.fixture
def task(memory):
    return memory.task("bills")
