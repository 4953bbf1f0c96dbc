import io
import itertools

import openpyxl
import pytest

from atmem_sdk import Memory, Refused
from atmem_sdk.files import import_file


class ImportHarness:
    """Writes test content to files, and imports them into the task "t" of one database."""

    def __init__(self, directory, memory):
        self.directory, self.memory, self._numbers = directory, memory, itertools.count()

    def write_file(self, content, suffix=".csv"):
        if isinstance(content, openpyxl.Workbook):
            content.save(buffer := io.BytesIO())
            content, suffix = buffer.getvalue(), ".xlsx"
        path = self.directory / f"{next(self._numbers)}{suffix}"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    def import_content(self, content, suffix=".csv", **options):
        return import_file(self.memory, self.write_file(content, suffix), **{"task": "t"} | options)

    def import_rows(self, content, suffix=".csv", **options):
        """Import `content` into a new task, and return the values of its items."""
        task = self.import_content(
            content, suffix, task=f"new {next(self._numbers)}", **options
        ).task
        return [item.values for item in task.state.items.values()]

    def import_expecting_refusal(self, content, suffix=".csv", **options):
        """Assert that the import is refused and changes no task. Return the error message."""
        tasks_before = self.memory.tasks()
        with pytest.raises(Refused) as error_info:
            self.import_content(content, suffix, **options)
        assert self.memory.tasks() == tasks_before
        return str(error_info.value)


@pytest.fixture
def importer(tmp_path):
    with Memory(":memory:") as memory:
        yield ImportHarness(tmp_path, memory)
