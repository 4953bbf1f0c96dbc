import json

import pytest

from atmem_sdk import Memory


@pytest.fixture
def block():
    """Writes a model's block."""
    return lambda **update: f"<task_memory>{json.dumps(update)}</task_memory>"


@pytest.fixture
def scratch():
    """An empty task, for tests in which the database plays no part."""
    with Memory(":memory:") as memory:
        yield memory.task("scratch")
