"""The contract of `Memory` and `Task`, on both databases."""

import datetime
import math
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from atmem_sdk import Memory, Refused, TaskNotFound, Update
from atmem_sdk.state import Add, limits


@pytest.fixture
def task(memory):
    task = memory.task("march", goal="Reimburse March")
    task.add_many(
        [{"number": n, "amount": f"{i}.50"} for i, n in enumerate("abc")], id_field="number"
    )
    return task


@pytest.fixture
def other_task(db, task):
    """The same task, opened through another `Memory`."""
    with Memory(db) as memory:
        yield memory.task("march")


def get_statuses(task):
    return {id: item.status for id, item in task.state.items.items()}


def create_expired_claim(task):
    item = task.claim(lease=0.001)
    time.sleep(0.02)
    return item


def test_claiming_drains_a_task_in_order(task):
    handled = []
    while item := task.claim():
        handled.append(item.values["amount"])
        task.finish(item.id)
    assert handled == ["0.50", "1.50", "2.50"]
    assert not task.state.complete
    task.complete()
    assert task.state.complete


def test_another_goal_is_refused(memory, task):
    with pytest.raises(Refused, match="another goal.*Reimburse March"):
        memory.task("march", goal="Reimburse April")
    assert memory.task("march").state.goal == "Reimburse March"


class TestAtomicity:
    def test_a_refused_update_changes_nothing(self, task, other_task):
        before = task.state
        with pytest.raises(Refused, match='"nope".*no item has that ID.*add this one first'):
            task.update(
                {"sources": ["s"], "add": [{"id": "d", "values": {}}], "finish": ["a", "nope"]}
            )
        assert task.state == other_task.state == before

    def test_one_invalid_row_refuses_all_rows(self, task):
        with pytest.raises(Refused, match="Row 2 has no value in the field 'number'"):
            task.add_many([{"number": "x"}, {"amount": 1}], id_field="number")
        assert len(task.state.items) == 3

    @pytest.mark.parametrize(
        "call",
        [
            lambda task: task.finish(7),
            lambda task: task.skip("a", reason=None),
            lambda task: task.skip("a", reason=" "),
            lambda task: task.claim(lease=0),
            lambda task: task.claim(lease=math.nan),
            lambda task: task.add({}, id=""),
            lambda task: task.add(["a"], id="z"),
            lambda task: task.update(Update(phase="rest")),
            lambda task: task.update(Update(finish="a")),
            lambda task: task.finish("a", key="nul\0"),
        ],
    )
    def test_a_malformed_call_never_reaches_the_log(self, task, call):
        before = task.history()
        with pytest.raises(Refused):
            call(task)
        assert task.history() == before

    def test_a_state_that_was_read_never_changes(self, task):
        before = task.state
        before.items["a"].values["amount"] = "changed"
        task.finish("a")
        assert before.items["a"].status == "remaining"
        assert task.state.items["a"].values["amount"] == "0.50"


class TestCompletion:
    def test_a_settled_item_changes_only_through_reopen(self, task):
        task.finish("a")
        task.skip("b", reason="paid already")
        for call in (
            lambda: task.skip("a", "no"),
            lambda: task.finish("b"),
            lambda: task.start("a"),
        ):
            with pytest.raises(Refused, match="reopen it with a reason"):
                call()
        task.reopen("a", reason="bounced")
        assert get_statuses(task) == {"a": "remaining", "b": "skipped", "c": "remaining"}
        assert task.claim().id == "a"

    def test_completion_names_its_blockers(self, task):
        task.update({"sources": ["inbox", "scan.pdf"], "finish": ["a", "b"], "read": ["inbox"]})
        assert list(map(str, task.blockers())) == ['source "scan.pdf"', 'item "c"']
        with pytest.raises(Refused, match='source "scan.pdf", item "c"'):
            task.complete()
        task.update({"finish": ["c"], "skip_sources": [{"id": "scan.pdf", "reason": "locked"}]})
        task.complete()
        assert task.state.sources["scan.pdf"].reason == "locked"

    def test_new_work_undoes_completion(self, memory):
        task = memory.task("empty")
        assert not task.state.complete
        task.complete()
        task.add({}, id="late")
        assert not task.state.complete


class TestIdentity:
    def test_adding_values_that_an_item_has_had_is_harmless(self, task):
        task.finish("a")
        task.amend("a", {"amount": "9.00"})
        version = task.state.version
        task.add({"amount": "0.50", "number": "a"}, id="a")
        task.add({"number": "a", "amount": "9.00"}, id="a")
        task.finish("a")
        assert task.state.version == version
        assert task.state.items["a"].values["amount"] == "9.00"

    def test_other_values_are_refused(self, task):
        with pytest.raises(Refused, match='"a" already exists with other values'):
            task.add({"number": "a", "amount": "0.5"}, id="a")

    def test_a_model_cannot_give_an_old_row_a_new_id(self, task, other_task, block):
        task.finish("a")
        repeated = {"id": "a2", "values": {"amount": "0.50", "number": "a"}}
        assert 'item "a", which is finished' in other_task.observe(block(add=[repeated])).refusal
        assert other_task.observe(block(add=[repeated | {"distinct": True}])).refusal is None

    def test_equal_rows_are_accepted_within_one_update_and_from_the_caller(self, task, block):
        equal_rows = [{"id": id, "values": {"amount": "3"}} for id in ("c1", "c2")]
        assert task.observe(block(add=equal_rows)).refusal is None
        task.add({"amount": "3"}, id="c3")
        assert len(task.state.items) == 6


class TestSchema:
    def test_a_locked_schema_holds_until_it_is_widened(self, memory, block):
        task = memory.task("t")

        def add(id, **values):
            return task.observe(block(add=[{"id": id, "values": values}])).refusal

        task.observe(block(fields=["who", "sum"], lock=True))
        assert 'lacks ["sum"]' in add("a", who="x")
        assert 'unknown fields ["day"]' in add("a", who="x", sum="1", day="2")
        assert "unknown fields" in task.observe(block(fields=["day"])).refusal
        assert add("a", who="x", sum=None) is None
        assert task.observe(block(widen={"fields": ["day"], "reason": "due dates"})).refusal is None
        assert add("b", who="y", sum="1", day="2") is None
        assert add("a", who="x", sum=None, day=None) is None

    def test_a_model_cannot_widen_what_the_caller_locked(self, task, block):
        task.update({"lock": True})
        assert "user fixed" in task.observe(block(widen={"fields": ["x"], "reason": "r"})).refusal


JSON = st.recursive(
    st.none()
    | st.booleans()
    | st.integers(-(10**40), 10**40)
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.decimals(allow_nan=False, allow_infinity=False)
    | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=8,
)


class TestValues:
    def test_values_round_trip(self, task, other_task):
        @settings(max_examples=60)
        @given(st.dictionaries(st.sampled_from(["a", "\0", "名"]), JSON))
        def check(values):
            id = f"item\0{task.state.version}"
            task.add(values, id=id)
            assert repr(other_task.state.items[id].values) == repr(values)

        check()

    def test_str_and_float_subclasses_are_stored_as_plain_values(self, task):
        text, number = type("Text", (str,), {}), type("Number", (float,), {})
        task.add({"v": number(1.5)}, id=text("x"), key="k")
        assert task.state.items["x"].values == {"v": 1.5}
        with pytest.raises(Refused, match="used for another update"):
            task.add({"v": number(1.5)}, id=text("y"), key="k")

    def test_a_model_s_numbers_keep_their_spelling(self, task, other_task):
        values = '{"a":12.50,"b":12.5,"c":"007","d":123456789012345678901234567890,"e":"\\u0000"}'
        task.observe(f'<task_memory>{{"add":[{{"id":"n","values":{values}}}]}}</task_memory>')
        assert repr(other_task.state.items["n"].values) == repr(
            {
                "a": Decimal("12.50"),
                "b": 12.5,
                "c": "007",
                "d": 123456789012345678901234567890,
                "e": "\0",
            }
        )
        assert values in other_task.view()

    @pytest.mark.parametrize(
        ("value", "cause"),
        [
            (math.nan, "is nan"),
            (Decimal("Infinity"), "is Infinity"),
            ((1, 2), "tuple"),
            ({1: "a"}, "key that is not text"),
            (b"x", "bytes"),
            (datetime.date(2026, 3, 1), "date"),
            (object(), "object"),
            ("\ud83d", "surrogates"),
        ],
        ids=lambda _: "",
    )
    def test_values_that_would_not_round_trip_are_refused(self, task, value, cause):
        with pytest.raises(Refused, match=cause):
            task.add({"v": [value]}, id="bad")

    @pytest.mark.parametrize("depth", [limits.MAX_DEPTH, 100_000])
    def test_deep_nesting_is_refused(self, task, depth):
        value = []
        for _ in range(depth):
            value = [value]
        with pytest.raises(Refused, match="nest more than 64"):
            task.add({"v": value}, id="deep")

    def test_large_items_fit_up_to_the_limit(self, task, other_task):
        task.add({"text": "é" * 2**20}, id="big")
        assert other_task.state.items["big"].values == {"text": "é" * 2**20}
        with pytest.raises(Refused, match="limit is 4,194,304"):
            task.add({"text": "x" * limits.MAX_ITEM_BYTES}, id="too big")


class TestInDoubt:
    def test_an_expired_claim_is_never_reissued_automatically(self, task, other_task):
        create_expired_claim(task)
        assert [item.id for item in other_task.in_doubt()] == ["a"]
        assert [other_task.claim().id, other_task.claim().id, other_task.claim()] == [
            "b",
            "c",
            None,
        ]
        assert "check before repeating" in other_task.view()

    @pytest.mark.parametrize(("done", "next_id"), [(True, "b"), (False, "a")])
    def test_resolve_settles_an_item_in_doubt(self, task, other_task, done, next_id):
        create_expired_claim(task)
        other_task.resolve("a", done=done)
        assert (other_task.in_doubt(), other_task.claim().id) == ([], next_id)

    def test_only_the_holder_can_change_a_live_claim(self, task, other_task):
        task.claim()
        assert other_task.in_doubt() == []
        for call in (
            other_task.start,
            other_task.renew,
            lambda id: other_task.resolve(id, done=False),
        ):
            with pytest.raises(Refused, match="another worker has claimed it"):
                call("a")

    def test_renewing_extends_a_lease_until_the_item_is_reissued(self, task, other_task):
        create_expired_claim(task)
        with pytest.raises(Refused, match="does not hold its claim"):
            other_task.renew("a")
        task.renew("a")
        assert other_task.in_doubt() == []

    def test_a_start_lasts_for_its_run(self, task, other_task, block):
        task.start("a")
        assert task.in_doubt() == []
        assert (
            [i.id for i in other_task.in_doubt()]
            == [i.id for i in task.new_run().in_doubt()]
            == ["a"]
        )
        assert "Look at the result first" in other_task.observe(block(start=["a"])).refusal
        repeated = block(reopen=[{"id": "a", "reason": "not there"}], start=["a"])
        assert other_task.observe(repeated).refusal is None
        assert other_task.in_doubt() == []

    def test_a_run_can_span_processes(self, db, memory, task):
        memory.task("march", run="r1").start("a")
        with Memory(db) as other_memory:
            assert other_memory.task("march", run="r1").in_doubt() == []

    def test_a_late_finish_is_recorded(self, task):
        create_expired_claim(task)
        task.finish("a")
        assert (task.state.items["a"].status, task.state.items["a"].late) == ("finished", False)

    @pytest.mark.parametrize("second_first", [True, False])
    def test_a_late_finish_of_a_reissued_item_is_flagged(self, task, other_task, second_first):
        create_expired_claim(task)
        other_task.resolve("a", done=False)
        assert other_task.claim().id == "a"
        if second_first:
            other_task.finish("a")
            assert not other_task.state.items["a"].late
        task.finish("a")
        assert (other_task.state.items["a"].status, other_task.state.items["a"].late) == (
            "finished",
            True,
        )

    def test_threads_of_one_handle_are_separate_workers(self, task):
        with ThreadPoolExecutor(1) as slow_worker:
            slow_worker.submit(create_expired_claim, task).result()
            task.resolve("a", done=False)
            task.claim()
            with pytest.raises(Refused, match="does not hold its claim"):
                slow_worker.submit(task.renew, "a").result()
            slow_worker.submit(task.finish, "a").result()
        assert task.state.items["a"].late

    def test_a_late_finish_of_a_skipped_item_is_flagged(self, task, other_task):
        create_expired_claim(task)
        other_task.skip("a", reason="gave up on it")
        task.finish("a")
        assert (other_task.state.items["a"].status, other_task.state.items["a"].late) == (
            "skipped",
            True,
        )


class TestDurability:
    def test_a_stale_handle_catches_up_before_it_refuses(self, task, other_task):
        task.add({}, id="d")
        other_task.finish("d")
        assert get_statuses(task)["d"] == "finished"

    def test_a_stale_handle_catches_up_before_it_does_nothing(self, task, other_task):
        other_task.finish("a")
        task.reopen("a", reason="bounced")
        other_task.finish("a")
        assert get_statuses(task)["a"] == "finished"

    def test_a_writer_reapplies_its_update_after_a_version_conflict(self, task, other_task):
        task.finish("a")
        other_task.finish("b")
        with pytest.raises(Refused, match="already finished"):
            task.skip("b", reason="stale")
        assert get_statuses(task) == {"a": "finished", "b": "finished", "c": "remaining"}

    def test_a_handle_on_a_deleted_task_cannot_access_a_recreated_task(
        self, memory, task, other_task
    ):
        memory.delete("march")
        recreated_task = memory.task("march")
        for call in (
            lambda: other_task.finish("a"),
            lambda: other_task.state,
            lambda: task.add({}, id="z"),
        ):
            with pytest.raises(TaskNotFound, match="has been deleted"):
                call()
        assert recreated_task.history() == []
        assert recreated_task.uid != task.uid == other_task.uid

    def test_a_key_makes_a_retry_harmless(self, task, other_task):
        task.finish("a", key="k")
        task.reopen("a", reason="bounced")
        task.finish("a", key="k")
        other_task.finish("a", key="k")
        assert get_statuses(task)["a"] == "remaining"
        with pytest.raises(Refused, match="'k' was used for another update"):
            other_task.finish("b", key="k")

    def test_a_key_holds_even_if_its_first_call_changed_nothing(self, task):
        task.finish("a")
        task.finish("a", key="k")
        task.reopen("a", reason="bounced")
        task.finish("a", key="k")
        assert get_statuses(task)["a"] == "remaining"

    def test_a_retry_is_not_refused_for_what_happened_since(self, task, block):
        task.observe(block(start=["a"]), key="k")
        task.finish("a")
        assert task.observe(block(start=["a"]), key="k").refusal is None

    def test_a_retried_claim_gets_the_same_item(self, task):
        assert [task.claim(key="k").id, task.claim(key="k").id, task.claim().id] == ["a", "a", "b"]

    def test_threads_share_a_handle(self, task):
        task.add_many([{"number": n} for n in range(200)], id_field="number")

        def drain_task(_):
            return [(item.id, task.finish(item.id))[0] for item in iter(task.claim, None)]

        with ThreadPoolExecutor(8) as pool:
            handled = [id for ids in pool.map(drain_task, range(8)) for id in ids]
        assert sorted(handled) == sorted(task.state.items)

    def test_a_large_update_is_not_starved_by_small_ones(self, task, other_task):
        stop, written = threading.Event(), []

        def write_small_updates():
            while not stop.is_set() and len(written) < 100_000:
                other_task.amend("a", {"amount": len(written) % 2})
                written.append(1)

        with ThreadPoolExecutor(1) as pool:
            small_writer = pool.submit(write_small_updates)
            task.add_many([{"number": n} for n in range(5_000)], id_field="number")
            assert not small_writer.done()
            stop.set()
            small_writer.result()
        assert other_task.state == task.state
        assert len(task.history()) == len(written) + 3


class TestHistory:
    def test_every_version_can_be_read(self, task, block):
        task.finish("a")
        task.observe(block(finish=["b"]))
        assert [(e.version, e.by) for e in task.history(after=2)] == [(3, "caller"), (4, "model")]
        assert [task.at(v).counts.finished for v in range(5)] == [0, 0, 0, 1, 2]
        assert task.state.counts.finished == 2
        with pytest.raises(Refused, match="versions 0 to 4, not 5"):
            task.at(5)

    def test_iter_history_pages_in_both_directions(self, task):
        for index in range(50):
            task.amend("a", {"amount": index})
        entries = task.history()
        assert list(task.iter_history()) == list(task.iter_history(-5, before=999)) == entries
        assert list(task.iter_history(3, before=45, newest_first=True)) == entries[43:2:-1]
        assert list(task.iter_history(52)) == []

    def test_a_fork_is_independent_of_its_source(self, memory, task):
        task.finish("a", key="k")
        task.finish("b")
        fork = task.fork("retry", version=3)
        fork.finish("c", key="k")
        assert get_statuses(task)["c"] == "remaining"
        memory.delete("march")
        assert get_statuses(fork) == {"a": "finished", "b": "remaining", "c": "finished"}
        assert fork.at(2).counts.remaining == 3

    def test_a_fork_never_overwrites(self, memory, task):
        memory.task("taken")
        with pytest.raises(Refused, match="exists already"):
            task.fork("taken")
        assert [(info.name, info.version) for info in memory.tasks()] == [
            ("march", 2),
            ("taken", 0),
        ]

    def test_a_long_log_reads_the_same_through_its_snapshot(self, db, task):
        task.update(Update(add=[Add(str(n), {"n": n}) for n in range(700)], sources=["s"]))
        for item in iter(task.claim, None):
            task.finish(item.id)
        with Memory(db) as other_memory:
            reopened = other_memory.task("march")
            assert reopened.state == task.state
            assert len(reopened.history()) == 1409
            assert [reopened.at(v).counts.finished for v in (5, 1407)] == [1, 702]


class TestTrust:
    def test_a_model_cannot_undo_the_caller(self, task, block):
        task.finish("a")
        assert (
            "user supplied"
            in task.observe(block(amend=[{"id": "b", "values": {"amount": "999"}}])).refusal
        )
        assert (
            "user marked it finished"
            in task.observe(block(reopen=[{"id": "a", "reason": "r"}])).refusal
        )
        assert "Only the user" in task.observe(block(resolve=[{"id": "b", "done": True}])).refusal

    def test_a_trusted_model_can_undo_the_caller(self, db, task, block):
        task.finish("a")
        undo = block(
            amend=[{"id": "a", "values": {"amount": "1"}}], reopen=[{"id": "a", "reason": "r"}]
        )
        with Memory(db, trust_model=True) as trusting_memory:
            assert trusting_memory.task("march").observe(undo).refusal is None
        assert get_statuses(task)["a"] == "remaining"


def test_state_queries_select_and_count_by_stage_and_text(task, other_task):
    def select_ids(*arguments, **options):
        records = state.select_records(*arguments, run=other_task.run, now=task.now(), **options)
        return [record.id for record in records]

    task.update({"sources": ["inbox", "b.txt"], "read": ["inbox"], "start": ["a"], "finish": ["c"]})
    state = task.state
    assert (select_ids(), select_ids(stage="in_doubt")) == (["a", "b", "c"], ["a"])
    assert select_ids(containing="b") == ["a", "b", "c"]  # Each has the field "number".
    assert select_ids(containing="B", stage="finished") == ["c"]
    assert select_ids("source", stage="remaining") == ["b.txt"]
    assert (state.get_index("c"), state.get_index("b.txt", "source")) == (2, 1)
    assert state.count_sources() == {"unread": 1, "read": 1, "skipped": 0}
    assert (state.count_attempts(), state.count_blockers()) == (1, 3)
    assert state.count_stages(task.run, task.now())["started"] == 1


def test_namespaces_never_see_each_other(db, task):
    with Memory(db, namespace="tenant") as tenant:
        assert tenant.tasks() == []
        with pytest.raises(TaskNotFound, match="no task 'march' in the namespace 'tenant'"):
            tenant.delete("march")
        assert not tenant.task("march").state.items
    assert len(task.state.items) == 3


def test_a_task_holds_100_000_items(db, memory):
    task = memory.task("large")
    task.add_many(({"n": n} for n in range(100_000)), id_field="n")
    task.finish("99999")
    with Memory(db) as other_memory:
        state = other_memory.task("large").state
    assert (state.counts.remaining, state.items["99999"].status) == (99_999, "finished")
