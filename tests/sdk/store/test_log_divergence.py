"""Open handles after a restore from backup, or a failover to a lagging standby."""

import pytest
import sqlalchemy as sa

from atmem_sdk import Memory, Refused, TaskNotFound
from atmem_sdk.memory import CheckResult
from atmem_sdk.store import tables


@pytest.fixture
def create_backup(engine):
    """A function that takes a backup, and returns the function that restores it."""

    def create():
        with engine.connect() as connection:
            saved = {
                table: [dict(row) for row in connection.execute(table.select()).mappings()]
                for table in tables.metadata.sorted_tables
            }

        def restore():
            last_task_id = len(saved[tables.tasks])
            reset = {
                "sqlite": f"UPDATE sqlite_sequence SET seq = {last_task_id}",
                "postgresql": f"ALTER SEQUENCE atmem_tasks_id_seq RESTART {last_task_id + 1}",
            }
            with engine.begin() as connection:
                connection.execute(sa.text(reset[engine.name]))
                for table, rows in saved.items():
                    connection.execute(table.delete())
                    for row in rows:
                        connection.execute(table.insert(), row)

        return restore

    return create


@pytest.mark.parametrize("write_count", [0, 1, 2, 3], ids="{} other writes".format)
@pytest.mark.parametrize("reads_first", [False, True])
def test_a_handle_continues_from_the_restored_state(
    db, memory, create_backup, caplog, write_count, reads_first
):
    task = memory.task("t")
    task.add({}, id="kept")
    restore = create_backup()
    task.add({}, id="lost")
    task.finish("kept")
    restore()
    with Memory(db) as other:
        for n in range(write_count):
            other.task("t").add({}, id=str(n))
        if reads_first:
            assert task.state == other.task("t").state
        with pytest.raises(Refused, match="no item has that ID"):
            task.finish("lost")
        task.finish("kept")
        assert task.state == other.task("t").state
    assert list(task.state.items) == ["kept", *map(str, range(write_count))]
    assert memory.check_tasks() == CheckResult(1, [])
    assert "no longer holds version 3 of the task 't'" in caplog.text


@pytest.mark.parametrize("version", [0, 1])
def test_a_handle_cannot_access_a_task_that_reuses_its_id(db, memory, create_backup, version):
    restore = create_backup()
    stale_task = memory.task("t", goal="Ours" if version else None)
    restore()
    new_task = memory.in_namespace("theirs").task("t", goal="Theirs" if version else None)
    assert new_task.uid == stale_task.uid
    for call in (lambda: stale_task.add({}, id="a"), stale_task.view, stale_task.history):
        with pytest.raises(TaskNotFound):
            call()
    assert new_task.state.version == version
