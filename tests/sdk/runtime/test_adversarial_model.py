"""An adversarial model on several workers, which are interleaved and killed at every point.

`ATMEM_TEST_EXAMPLES` sets the number of examples for a longer run.
"""

import os
import threading
import time
import uuid
from collections import Counter
from contextlib import suppress
from types import SimpleNamespace

from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    rule,
    run_state_machine_as_test,
)

from atmem_sdk import (
    AgentHandler,
    Memory,
    PermanentItemError,
    Refused,
    RetryableItemError,
    RetryPolicy,
    State,
)
from atmem_sdk.runtime import item_runner
from atmem_sdk.runtime.leases import LEASES
from atmem_sdk.state import apply_entry
from atmem_sdk.store.database import Database

from .simulation import SimulatedProcess, reach_checkpoint

AMOUNTS = {"1": "12.50", "02": "7", "3": "0.10"}
LEASE_SECONDS = 1_000
ERRORS = {"retryable": RetryableItemError, "permanent": PermanentItemError, "lost": TimeoutError}

IDS = st.sampled_from([*AMOUNTS, "1", "1", "02", "2", "invented"])
WORKERS = st.integers(0, 2)
CHECKPOINT_COUNTS = st.sampled_from([1, 2, 3, 4, 5, 6, 8, 30, 30])
CALLS = st.tuples(
    st.sampled_from([0, 0, 1]),
    IDS,
    st.sampled_from([None] * 5 + ["12.5", "125"]),
    st.sampled_from(["success", "success", "lost reply", "lost reply", "lost", *ERRORS]),
)
MODEL_UPDATES = IDS.flatmap(
    lambda id: st.sampled_from(
        [
            {"finish": [id]},
            {"start": [id]},
            {"skip": [{"id": id, "reason": "not needed"}]},
            {"reopen": [{"id": id, "reason": "not paid"}]},
            {"add": [{"id": id, "values": {"amount": "125"}}]},
            {"amend": [{"id": id, "values": {"amount": "125"}}]},
            {"resolve": [{"id": id, "done": False}]},
            {"approve": [id], "unbind": ["pay"]},
        ]
    )
)


class AdversarialMachine(RuleBasedStateMachine):
    """`effects` is the outside world. It counts the effects by item and step."""

    def __init__(self, memories, clock, coverage):
        super().__init__()
        self.memories, self.clock, self.coverage = memories, clock, coverage
        self.effects, self.approved_ids, self.verdicts, self.processes = Counter(), set(), [], []

    @initialize(
        has_verify=st.booleans(),
        has_steps=st.booleans(),
        requires_approval=st.sampled_from([False, False, False, True]),
        first_outcome=st.sampled_from(["lost", "lost reply"]),
    )
    def create_task(self, has_verify, has_steps, requires_approval, first_outcome):
        self.has_verify, self.requires_approval = has_verify, requires_approval
        self.steps = ("pay", "notify") if has_steps else (None,)
        self.task = self.memories[0].task(uuid.uuid4().hex, retry_policy=RetryPolicy(3, 100))
        self.task.add_many([{"id": k, "amount": v} for k, v in AMOUNTS.items()], id_field="id")
        self.processes = [self.start_process(index) for index in range(3)]
        # A short random run seldom gets an item into doubt by itself.
        self.start_call(0, (0, "3", None, first_outcome), 30)

    def start_process(self, index):
        process = SimulatedProcess(self.memories[index].task(self.task.name))
        process.tools = [self.bind_tool(process.task, step) for step in self.steps]
        return process

    def bind_tool(self, task, step):
        def pay(id, amount):
            outcome = threading.current_thread().outcome
            reach_checkpoint()
            if outcome in ERRORS:
                raise ERRORS[outcome]
            assert amount == AMOUNTS.get(id), "an unlisted item or amount"
            assert id in self.approved_ids or not self.requires_approval, "no approval"
            self.effects[id, step] += 1
            reach_checkpoint()
            if outcome == "lost reply":
                raise TimeoutError

        def verify(item):
            took_effect = self.effects[item.id, step] > 0
            self.coverage[f"verify {took_effect}"] += 1
            reach_checkpoint()
            return took_effect

        pay.__name__ = step or "pay"
        return task.bind_tool(
            pay,
            id_argument="id",
            step=step,
            verify=verify if self.has_verify else None,
            requires_approval=self.requires_approval and step != "notify",
            lease_seconds=LEASE_SECONDS,
        )

    def call_tool(self, process, tool_index, id, amount, outcome):
        threading.current_thread().outcome = outcome
        result = process.tools[tool_index % len(self.steps)](id, amount or AMOUNTS.get(id, "1"))
        self.coverage[getattr(result, "code", "success")] += 1

    @rule(worker=WORKERS, call=CALLS, checkpoint_count=CHECKPOINT_COUNTS)
    def start_call(self, worker, call, checkpoint_count):
        process = self.processes[worker]
        process.start_thread(lambda: self.call_tool(process, *call)).advance(checkpoint_count)

    @rule(workers=st.lists(WORKERS, min_size=2, max_size=3), call=CALLS, count=CHECKPOINT_COUNTS)
    def start_parallel_calls(self, workers, call, count):
        for worker in workers:
            self.start_call(worker, call, count)

    @rule(worker=WORKERS, calls=st.lists(CALLS, max_size=4), checkpoint_count=CHECKPOINT_COUNTS)
    def start_conversation(self, worker, calls, checkpoint_count):
        process, stop_event = self.processes[worker], threading.Event()

        def run_agent(conversation):
            stop_event.set()
            for call in calls:
                self.call_tool(process, *call)

        def run_batch():
            handler = AgentHandler(run_agent, batch_size=2)
            report = process.task.run_items(
                handler, stop_event=stop_event, lease_seconds=LEASE_SECONDS
            )
            assert not (report.last_error or "").startswith("AssertionError"), report.last_error

        process.start_thread(run_batch).advance(checkpoint_count)

    @rule(index=st.integers(0, 9), checkpoint_count=CHECKPOINT_COUNTS)
    def resume_thread(self, index, checkpoint_count):
        if threads := [t for process in self.processes for t in process.threads if not t.is_done]:
            threads[index % len(threads)].advance(checkpoint_count)

    @rule(worker=WORKERS)
    def kill_process(self, worker):
        self.processes[worker].kill()
        self.processes[worker] = self.start_process(worker)

    @rule()
    def advance_clock(self):
        """The leases of killed processes end, and the others are renewed."""
        for _ in range(2):
            self.clock.offset += 0.6 * LEASE_SECONDS
            for attempt in list(LEASES._attempts.values()):
                attempt.renew()

    @rule(worker=WORKERS, update=MODEL_UPDATES)
    def write_model_update(self, worker, update):
        outcome = self.processes[worker].task.observe(update)
        assert outcome.refusal or "skip" in update

    @rule(worker=WORKERS, is_overtaken=st.booleans())
    def inspect_items_in_doubt(self, worker, is_overtaken):
        """An operator's verdict is true when it is formed, and may be stale when it is written."""
        version = self.task.state.version
        for item in self.task.in_doubt():
            step = self.steps[len(item.step_results)]
            self.verdicts.append((item.id, self.effects[item.id, step] > 0, version))
            if is_overtaken:  # The verdict is written twice, around another call.
                self.write_verdict(*self.verdicts[-1])
                self.start_call(worker, (len(item.step_results), item.id, None, "lost reply"), 30)
                self.write_verdict(*self.verdicts[-1])

    def write_verdict(self, id, took_effect, version):
        with suppress(Refused):
            self.task.resolve(id, done=took_effect, expected_version=version)

    @rule(index=st.integers(0, 9))
    def write_operator_actions(self, index):
        self.task.retry_failed()
        for item in self.task.list_awaiting_approval()[:1]:
            self.approved_ids.add(item.id)
            self.task.approve_item(item.id)
        if self.verdicts:
            self.write_verdict(*self.verdicts[index % len(self.verdicts)])

    @invariant()
    def check_effects(self):
        items = self.task.state.items
        assert {id: item.values["amount"] for id, item in items.items()} == AMOUNTS
        assert max(self.effects.values(), default=0) <= 1, "two effects"
        for id, item in items.items():
            effect_steps = [step for step in self.steps if self.effects[id, step]]
            recorded_steps = [*(self.steps if item.status == "finished" else item.step_results)]
            assert effect_steps[: len(recorded_steps)] == recorded_steps, "finished with no effect"
            assert item.attempt_token or effect_steps == recorded_steps, "an effect was forgotten"
            assert not item.late

    def teardown(self):
        for process in self.processes:
            process.kill()
        if self.processes:
            self.check_recovery()
            replayed = State()
            for entry in self.task.history():
                replayed = apply_entry(replayed, entry)
            assert replayed == self.task.state == self.memories[1].task(self.task.name).state

    def check_recovery(self):
        """A correct agent then handles every item that is not skipped, or in doubt for a person."""
        process, stop_event = self.start_process(0), threading.Event()

        def run_agent(conversation):
            for index in range(len(self.steps)):
                self.call_tool(process, index, conversation.items[0].id, None, "success")
            if conversation.list_open_ids():  # The run would wait for a backoff of real minutes.
                stop_event.set()

        for _ in range(3):
            self.clock.offset += 10 * LEASE_SECONDS
            self.task.retry_failed()
            for item in self.task.list_awaiting_approval():
                self.approved_ids.add(item.id)
                self.task.approve_item(item.id)
            report = process.task.run_items(AgentHandler(run_agent), stop_event=stop_event)
            if not (report.failed_count or report.awaiting_approval_count):
                break
        self.check_effects()
        in_doubt_count = 0 if self.has_verify else report.in_doubt_count
        assert report.finished_count + report.skipped_count + in_doubt_count == len(AMOUNTS)


def test_no_item_has_two_effects_or_is_finished_without_its_effect(database_url, monkeypatch):
    clock, coverage = SimpleNamespace(offset=0.0), Counter()
    monkeypatch.setattr(Database, "now", lambda _: time.time() + clock.offset)
    monkeypatch.setattr(item_runner, "_POLL_SECONDS", 0)
    example_count = int(os.environ.get("ATMEM_TEST_EXAMPLES", "50"))
    memories = [Memory(database_url, sync=False) for _ in range(3)]
    with memories[0], memories[1], memories[2]:
        run_state_machine_as_test(
            lambda: AdversarialMachine(memories, clock, coverage),
            settings=settings(
                max_examples=example_count, stateful_step_count=50, phases=[Phase.generate]
            ),
        )
    print(dict(coverage))
    assert coverage.keys() >= {"verify True", "verify False", "item_held", "argument_mismatch"}
