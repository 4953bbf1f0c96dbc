"""Tool-call records: at-most-once attempts, and their transfer with a task."""

import json
import zlib
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

from atmem_sdk import Memory, Refused, TaskNotFound


@pytest.fixture
def target():
    with Memory(":memory:") as memory:
        yield memory


def test_a_call_runs_again_only_after_a_pause(memory):
    task, sequences = memory.task("t"), [0]
    for attempt in range(3):
        record = task.record_tool_call("call")
        assert record.attempt == attempt
        if attempt < 2:
            task.pause_tool_call(record)
        sequences.append(task.get_tool_call_sequence())
    assert task.record_tool_call("call") is None
    task.pause_tool_call(record)  # The refused repeat has told its model to check the result.
    assert task.record_tool_call("call") is None
    assert (sequences, task.get_tool_call_sequence()) == ([0, 2, 4, 5], 6)
    assert task.state.version == 0
    assert memory.task("other").record_tool_call("call")


def test_concurrent_attempts_have_one_winner(memory):
    task = memory.task("t")
    call_keys = [str(index // 8) for index in range(80)]
    with ThreadPoolExecutor(8) as pool:
        records = list(filter(None, pool.map(task.record_tool_call, call_keys)))
    assert [record.call_key for record in records] == list("0123456789")


@pytest.mark.parametrize("call_key", ["", "a\0b", "x" * 513, None])
def test_an_invalid_call_key_is_refused(target, call_key):
    with pytest.raises(Refused, match="call_key must be 1 to 512 printable"):
        target.task("t").record_tool_call(call_key)


@pytest.mark.parametrize("operation", ["delete", "prune"])
def test_records_are_deleted_with_their_task_and_are_not_forked(memory, execute_sql, operation):
    task = memory.task("t")
    task.record_tool_call("call")
    fork = task.fork("fork")
    assert fork.record_tool_call("call")
    task.complete()
    memory.delete("t") if operation == "delete" else memory.prune(timedelta(days=-1))
    with pytest.raises(TaskNotFound):
        task.record_tool_call("call")
    assert execute_sql("SELECT task FROM atmem_tool_calls") == [(fork.uid,)]


def test_an_export_has_the_records_and_an_older_one_does_not_revert_them(memory, target):
    task = target.task("t")
    task.record_tool_call("started")
    task.pause_tool_call(task.record_tool_call("paused"))
    task.pause_tool_call(task.record_tool_call("resumed"))
    older_export = list(task.export())
    task.record_tool_call("resumed")
    for lines in older_export, task.export(), older_export:
        restored = memory.restore(lines)
    assert list(restored.export()) == list(task.export())
    may_run = [bool(restored.record_tool_call(key)) for key in ("started", "paused", "resumed")]
    assert may_run == [False, True, False]


def test_a_call_that_ran_in_both_databases_is_blocked(memory, target):
    source = target.task("t")
    restored = memory.restore(source.export())
    restored.pause_tool_call(restored.record_tool_call("call"))
    source.record_tool_call("call")
    assert memory.restore(source.export()).record_tool_call("call") is None


def test_a_copy_transfers_records_of_a_task_whose_log_is_unchanged(memory, target):
    def copy_tasks():
        return [result.is_changed for result in target.copy_tasks(memory)]

    task = target.task("t")
    record = task.record_tool_call("paused")
    assert (copy_tasks(), copy_tasks()) == ([True], [False])
    task.pause_tool_call(record)
    assert (copy_tasks(), copy_tasks()) == ([True], [False])
    task.record_tool_call("started")
    assert (copy_tasks(), copy_tasks()) == ([True], [False])
    may_run = [bool(memory.task("t").record_tool_call(key)) for key in ("started", "paused")]
    assert may_run == [False, True]


def replace_record(line, **changes):
    record = json.dumps(json.loads(line)["record"] | changes)
    return f'{{"crc":{zlib.crc32(record.encode())},"record":{record}}}'.encode()


@pytest.mark.parametrize(
    ("corrupt_line", "expected_error"),
    [
        (lambda line: b"", "should have 1 records and has 0"),
        (lambda line: line.replace(b"started", b"paused"), "Line 2.*changed after the export"),
        (lambda line: replace_record(line, status="done"), "Line 2.*status"),
        (lambda line: replace_record(line, attempt=2**63), "Line 2.*attempt"),
        (lambda line: replace_record(line, call_key="\0"), "Line 2.*call_key"),
    ],
)
def test_an_export_with_a_corrupt_record_is_refused(target, corrupt_line, expected_error):
    target.task("t").record_tool_call("call")
    header, record_line = target.task("t").export()
    with pytest.raises(Refused, match=expected_error):
        target.restore([header, corrupt_line(record_line)], name="copy")
    assert len(target.tasks()) == 1
