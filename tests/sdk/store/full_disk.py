"""Fills a small file system with a task, then frees space. test_processes.py runs it."""

import sys
from pathlib import Path

import pytest

from atmem_sdk import Memory, StoreError
from atmem_sdk.memory import CheckResult

filler_path, path = Path(sys.argv[1], "filler"), Path(sys.argv[1], "tasks.db")
filler_path.write_bytes(bytes(6 * 2**20))
acknowledged = []
with Memory(path) as memory:
    task = memory.task("t")
    with pytest.raises(StoreError, match="disk is full"):
        for number in range(100_000):
            task.add({"text": "x" * 500}, id=str(number))
            acknowledged.append(str(number))
    with pytest.raises(StoreError, match="disk is full"):
        task.fork("copy")
    assert list(task.state.items) == acknowledged != []
    filler_path.unlink()
    task.add({}, id="later")
with Memory(path) as memory:
    assert list(memory.task("t").state.items) == [*acknowledged, "later"]
    assert memory.check_tasks() == CheckResult(1, [])
