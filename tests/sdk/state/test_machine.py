"""Random updates against a reference model of the rules, in both dialects, and replayed."""

import copy
import json

from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

from atmem_sdk import Memory, Refused, State
from atmem_sdk.protocol import as_snapshot, read_view
from atmem_sdk.state import apply_entry

IDS = st.sampled_from("abc")
SOURCES = st.sampled_from(["s", "t"])
VALUES = st.fixed_dictionaries({"x": st.sampled_from("12")}, optional={"y": st.just("1")})
IDS_WITH_REASON = st.fixed_dictionaries({"id": IDS, "reason": st.just("why")})
PARTS = {
    "constraints": st.just(["only March"]),
    "sources": st.lists(SOURCES, min_size=1, max_size=2),
    "add": st.lists(
        st.fixed_dictionaries({"id": IDS, "values": VALUES, "distinct": st.booleans()}),
        min_size=1,
        max_size=2,
    ),
    "amend": st.tuples(st.fixed_dictionaries({"id": IDS, "values": VALUES})).map(list),
    "lock": st.just(True),
    "reopen": st.tuples(IDS_WITH_REASON).map(list),
    "finish": st.tuples(IDS).map(list),
    "skip": st.tuples(IDS_WITH_REASON).map(list),
    "read": st.tuples(SOURCES).map(list),
    "phase": st.sampled_from(["harvest", "execute"]),
    "start": st.tuples(IDS).map(list),
}
KEYS = st.sampled_from([*PARTS, "add", "add", "finish", "start", "reopen"])
SINGLE_KEY_UPDATES = KEYS.flatmap(lambda key: st.fixed_dictionaries({key: PARTS[key]}))
UPDATES = st.lists(SINGLE_KEY_UPDATES, min_size=1, max_size=2).map(
    lambda parts: parts[0] | parts[-1]
)


class RuleViolation(Exception):
    pass


def require(condition):
    if not condition:
        raise RuleViolation


class ReferenceModel:
    """An independent implementation of the rules, on dicts."""

    def __init__(self):
        self.items, self.sources, self.constraints, self.fields = {}, {}, set(), set()
        self.locked, self.phase = False, "harvest"

    def apply_update(self, update, is_caller):
        earlier_values = [
            values for item in self.items.values() for values in item["value_history"]
        ]
        self.constraints.update(update.get("constraints", ()))
        for source in update.get("sources", ()):
            self.sources.setdefault(source, "unread")
        for add in update.get("add", ()):
            self.add_item(add, is_caller, earlier_values)
        for amend in update.get("amend", ()):
            self.amend(self.get_item(amend["id"]), amend["values"], is_caller)
        if update.get("lock"):
            require(self.fields)
            self.locked = True
        for change in update.get("reopen", ()):
            item = self.get_item(change["id"])
            require(is_caller or not item["sealed"])
            item.update(stage="remaining", sealed=False)
        for id in update.get("finish", ()):
            self.settle_item(self.get_item(id), "finished", is_caller)
        for change in update.get("skip", ()):
            self.settle_item(self.get_item(change["id"]), "skipped", is_caller)
        for source in update.get("read", ()):
            require(source in self.sources)
            self.sources[source] = "read"
        self.phase = update.get("phase", self.phase)
        for id in update.get("start", ()):
            require(self.get_item(id)["stage"] in ("remaining", "started"))
            self.get_item(id)["stage"] = "started"

    def get_item(self, id):
        require(id in self.items)
        return self.items[id]

    def add_item(self, add, is_caller, earlier_values):
        values = add["values"]
        if add["id"] in self.items:
            return require(values in self.items[add["id"]]["value_history"])
        require(not self.locked or set(values) == self.fields)
        require(is_caller or add["distinct"] or values not in earlier_values)
        self.fields.update(values)
        new = {
            "value_history": [values],
            "stage": "remaining",
            "supplied": is_caller,
            "sealed": False,
        }
        self.items[add["id"]] = new
        return None

    def amend(self, item, values, is_caller):
        require(not self.locked or set(values) <= self.fields)
        self.fields.update(values)
        if (merged := item["value_history"][-1] | values) != item["value_history"][-1]:
            require(is_caller or not item["supplied"])
            item["value_history"].append(merged)
            item["supplied"] |= is_caller

    def settle_item(self, item, status, is_caller):
        if item["stage"] != status:
            require(item["stage"] not in ("finished", "skipped"))
            item.update(stage=status, sealed=is_caller)

    def is_blocked(self):
        settled = all(i["stage"] in ("finished", "skipped") for i in self.items.values())
        return not settled or "unread" in self.sources.values()


def format_block(data):
    return f"<task_memory>{json.dumps(data)}</task_memory>"


def create_state_machine(memory, other_memory):
    class Machine(RuleBasedStateMachine):
        """One task is written in deltas and a second in snapshots."""

        def __init__(self):
            super().__init__()
            self.reference = ReferenceModel()
            self.delta, self.snapshot = memory.task("delta"), memory.task("snapshot")

        def teardown(self):
            replayed = State()
            for entry in self.delta.history():
                replayed = apply_entry(replayed, entry)
                assert replayed == self.delta.at(entry.version)
            assert replayed == self.delta.state == other_memory.task("delta").state
            memory.delete("delta")
            memory.delete("snapshot")

        def try_update(self, update, is_caller):
            after = copy.deepcopy(self.reference)
            try:
                after.apply_update(update, is_caller)
            except RuleViolation:
                return False
            self.reference = after
            return True

        @rule(update=UPDATES)
        def write_as_caller(self, update):
            accepted = self.try_update(update, is_caller=True)
            for task in (self.delta, self.snapshot):
                assert is_accepted(task.update, update) == accepted

        @rule(update=UPDATES)
        def write_as_model(self, update):
            accepted = self.try_update(update, is_caller=False)
            assert (self.delta.observe(format_block(update)).refusal is None) == accepted
            if accepted:
                # A snapshot holds one status for an item, so two changes take two snapshots.
                for key in (key for key in PARTS if key in update):
                    self.write_snapshot({key: update[key]})

        def write_snapshot(self, part):
            view = read_view(self.snapshot.view(dialect="snapshot"))
            for add in part.get("add", ()):
                add["distinct"] = True  # The delta has already passed the duplicate check.
            result = self.snapshot.observe(
                format_block(as_snapshot(view, part)), dialect="snapshot"
            )
            assert result.refusal is None

        @rule()
        def claim_item(self):
            available_ids = [
                id for id, item in self.reference.items.items() if item["stage"] == "remaining"
            ]
            for task in (self.delta, self.snapshot):
                assert [
                    item.id for item in filter(None, [task.claim(lease=1e-9)])
                ] == available_ids[:1]
            for id in available_ids[:1]:
                self.reference.items[id]["stage"] = "in_doubt"

        @rule(id=IDS, done=st.booleans())
        def resolve_item(self, id, done):
            item, target = self.reference.items.get(id, {}), "finished" if done else "remaining"
            allowed = item.get("stage") in ("in_doubt", target)
            for task in (self.delta, self.snapshot):
                assert is_accepted(task.resolve, id, done=done) == allowed
            if item.get("stage") == "in_doubt":
                item.update(stage=target, sealed=done)

        @rule()
        def start_new_run(self):
            self.delta, self.snapshot = self.delta.new_run(), self.snapshot.new_run()
            for item in self.reference.items.values():
                item["stage"] = item["stage"].replace("started", "in_doubt")

        @rule()
        def complete_task(self):
            assert is_accepted(self.delta.complete) != self.reference.is_blocked()

        @invariant()
        def check_dialects_match_reference(self):
            reference = self.reference
            for task, dialect in ((self.delta, "delta"), (self.snapshot, "snapshot")):
                view = read_view(task.view(dialect=dialect))
                assert {i.id: (i.values, i.status) for i in view.items} == {
                    id: (item["value_history"][-1], item["stage"])
                    for id, item in reference.items.items()
                }
                assert {source.id: source.status for source in view.sources} == reference.sources
                assert {*view.rules, *view.constraints} == reference.constraints
                assert (set(view.fields), view.locked) == (reference.fields, reference.locked)
                assert task.state.phase == reference.phase
                assert bool(task.blockers()) == reference.is_blocked()
                assert not (task.state.complete and reference.is_blocked())

    return Machine


def is_accepted(call, *arguments, **options):
    try:
        call(*arguments, **options)
    except Refused:
        return False
    return True


def test_the_rules_hold_replay_gives_the_state_and_the_dialects_agree(db):
    with Memory(db, sync=False) as memory, Memory(db) as other_memory:
        run_state_machine_as_test(
            create_state_machine(memory, other_memory),
            # Shrinking against a database takes minutes, and 40 steps can be read as they are.
            settings=settings(max_examples=60, stateful_step_count=40, phases=[Phase.generate]),
        )
