import random

from atmem_sdk import RetryPolicy, State, Update
from atmem_sdk.state import Add, AttemptStart, Entry, Failure, apply_entry
from atmem_sdk.state.collection import PAGE_SIZE, RecordPage


def apply_update(state, now=0.0, **parts):
    return apply_entry(state, Entry(state.version + 1, Update(**parts), now))


def create_state(item_count):
    return apply_update(State(), add=[Add(str(index), {}) for index in range(item_count)])


def test_the_backoff_doubles_up_to_its_maximum():
    policy = RetryPolicy(backoff_seconds=2, max_backoff_seconds=10)
    assert [policy.get_delay_seconds(count) for count in (1, 2, 3, 4, 5000)] == [2, 4, 8, 10, 10]


def test_retried_items_become_available_in_the_order_in_which_their_backoff_ends():
    state, rng = create_state(3 * PAGE_SIZE), random.Random(0)
    delays = dict(zip(state.items, rng.sample(range(1, 1000), 3 * PAGE_SIZE), strict=True))
    state = apply_update(state, fail=[Failure(id, "", "retryable", delays[id]) for id in delays])
    while expected_ids := sorted((id for id in delays if delays[id] <= 500), key=delays.get):
        assert [record.id for record in state.iter_available(500)] == expected_ids
        state = apply_update(state, finish=expected_ids[:7])
        delays = {id: delay for id, delay in delays.items() if id not in expected_ids[:7]}
    assert state.item_records.find_next_requeued().id == min(delays, key=delays.get)


def test_finding_available_items_reads_no_page_of_a_backlog_twice(monkeypatch):
    state, read_pages, read_records = create_state(40 * PAGE_SIZE), [], RecordPage.get_records
    *ids, reserved_id, retried_id = state.items
    state = apply_update(
        state,
        fail=[Failure(id, "", "retryable", 600) for id in ids[::2]],
        begin=[
            *(AttemptStart(id, 1) for id in ids[1::2]),
            AttemptStart(reserved_id, 1, "reservation"),
        ],
    )
    assert len(list(state.iter_available(2))) == 2
    state = apply_update(state, fail=[Failure(retried_id, "", "retryable", 1)])
    monkeypatch.setattr(
        RecordPage, "get_records", lambda page: read_pages.append(page) or read_records(page)
    )
    assert [record.id for record in state.iter_available(2)] == [retried_id, reserved_id]
    assert len(set(read_pages)) <= 2


def test_an_item_with_no_backoff_is_available_to_a_clock_that_is_behind(memory):
    task = memory.task("skew", retry_policy=RetryPolicy(backoff_seconds=0))
    task.add({}, id="a")
    task.fail(task.claim().id, "busy", retryable=True)
    earlier_time = task.history()[-1].at - 0.1
    assert [record.id for record in task.state.iter_available(earlier_time)] == ["a"]
