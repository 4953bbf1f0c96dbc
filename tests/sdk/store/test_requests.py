"""The request-to-task table: assignment, pruning, copying and exporting."""

import random
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

from atmem_sdk import Memory, Refused


@pytest.fixture
def source():
    """Return a memory whose thread "t" has three requests. Its third task has been deleted."""
    with Memory(":memory:") as memory:
        memory.task("t"), memory.task("t#2")
        for task_number in 1, 2, 3:
            memory.assign_request("t", [f"r{task_number}"], task_number)
        yield memory


def list_assignments(memory, thread_id="t"):
    return [(record.request_key, record.task_number) for record in memory.list_requests(thread_id)]


def test_a_request_keeps_its_first_assignment(memory):
    assert memory.assign_request("t", ["message", "step"], 1) == 1
    assert memory.assign_request("t", ["other message", "step"], 2) == 1
    assert memory.assign_request("t", ["next"], 2) == 2
    assert memory.assign_request("u", ["message"], 3) == 3
    assert list_assignments(memory) == [("next", 2), ("step", 1), ("message", 1)]
    assert memory.find_request("t", "other message") is None
    assert memory.in_namespace("other").find_request("t", "message") is None


def test_concurrent_requests_with_a_shared_id_get_one_task(memory):
    def assign_request(index):
        return memory.assign_request("t", [f"message {index}", f"step {index // 8}"], index + 1)

    with ThreadPoolExecutor(8) as pool:
        task_numbers = list(pool.map(assign_request, range(80)))
    assert [len(set(task_numbers[start : start + 8])) for start in range(0, 80, 8)] == [1] * 10
    assert [record.sequence for record in memory.list_requests("t")] == list(range(20, 0, -1))


def test_any_request_id_is_stored_with_the_longest_names(memory):
    def generate_text(length):
        return "".join(map(chr, random.Random(length).choices(range(0x20000, 0x2A000), k=length)))

    memory, thread_id = memory.in_namespace(generate_text(128)), generate_text(512)
    request_ids = ["", "a\0b", "\ud800", "x" * 64, generate_text(5000)]
    for task_number, request_id in enumerate(request_ids, 1):
        memory.assign_request(thread_id, [request_id], task_number)
    assert [memory.find_request(thread_id, id).task_number for id in request_ids] == [1, 2, 3, 4, 5]


@pytest.mark.parametrize(
    ("arguments", "expected_error"),
    [
        (("a\nb", ["r"], 1), "thread_id must be"),
        (("t", [], 1), "request_ids must be"),
        (("t", "r", 1), "request_ids must be"),
        (("t", ["r"], 0), "task_number must be"),
    ],
)
def test_an_invalid_assignment_is_refused(source, arguments, expected_error):
    with pytest.raises(Refused, match=expected_error):
        source.assign_request(*arguments)


def test_pruning_deletes_only_threads_with_no_recent_request(memory, execute_sql):
    other = memory.in_namespace("other")
    for each, thread_id in (memory, "idle"), (memory, "active"), (other, "idle"):
        each.assign_request(thread_id, ["old"], 1)
    execute_sql("UPDATE atmem_requests SET created = 0")
    memory.assign_request("active", ["new"], 2)
    memory.prune(timedelta(days=1), dry_run=True)
    assert list_assignments(memory, "idle") == [("old", 1)]
    memory.prune(timedelta(days=1))
    assert list_assignments(memory, "idle") == []
    assert list_assignments(memory, "active") == [("new", 2), ("old", 1)]
    assert list_assignments(other, "idle") == [("old", 1)]
    assert memory.list_namespaces() == ["default", "other"]


def test_requests_outlive_their_task_until_they_are_deleted(memory):
    memory.task("t")
    memory.assign_request("t", ["r"], 1), memory.assign_request("u", ["r"], 1)
    memory.delete("t")
    assert list_assignments(memory) == [("r", 1)]
    memory.delete_requests("t")
    assert (list_assignments(memory), list_assignments(memory, "u")) == ([], [("r", 1)])


def test_a_copy_transfers_every_request_unless_the_thread_has_diverged(memory, source):
    for request_id in "r4", "r5":
        source.assign_request("t", [request_id], 2)
        assert not any(result.error for result in source.copy_tasks(memory))
        assert memory.list_requests("t") == source.list_requests("t")
    source.assign_request("t", ["here", "step"], 2), memory.assign_request("t", ["there"], 2)
    [error] = [result.error for result in source.copy_tasks(memory) if result.error]
    assert "The thread 't' has other requests" in error
    assert len(memory.list_requests("t")) == 6


def test_an_export_has_the_requests_of_its_task(memory, source):
    for name in "t#2", "t", "t":
        memory.restore(source.task(name).export())
    assert memory.list_requests("t") == source.list_requests("t")[1:]
    memory.restore(source.task("t#2").export(), name="u#2")
    assert list_assignments(memory, "u") == [("r2", 2)]


def test_a_restored_task_leaves_the_requests_of_a_diverged_thread_unchanged(memory, source):
    memory.assign_request("t", ["other"], 2)
    memory.restore(source.task("t").export())
    assert list_assignments(memory) == [("other", 2)]
