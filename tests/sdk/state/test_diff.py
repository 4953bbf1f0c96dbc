import pytest

from atmem_sdk import Update
from atmem_sdk.state import Amend


def build_item(id, status="remaining", **other_fields):
    return {"id": id, "values": {"name": id}, "status": status, **other_fields}


@pytest.fixture
def write_snapshot(scratch, block):
    def write_snapshot(**snapshot):
        return scratch.observe(block(**snapshot), dialect="snapshot")

    write_snapshot(
        items=[build_item("a"), build_item("b", "finished")], constraints=["c"], locked=True
    )
    scratch.view(dialect="snapshot")
    return write_snapshot


def test_only_the_difference_is_logged(write_snapshot):
    changed = build_item("a", "finished", values={"name": "A"})
    result = write_snapshot(
        items=[changed, build_item("b", "finished")], constraints=["c"], locked=True
    )
    assert result.update == Update(amend=[Amend("a", {"name": "A"})], finish=["a"])


def test_omitted_rows_are_kept(scratch, write_snapshot):
    before = scratch.state
    assert write_snapshot(items=[], constraints=[], locked=False).refusal is None
    assert scratch.state == before


def test_a_snapshot_does_not_undo_later_changes(scratch, write_snapshot):
    scratch.finish("a")
    assert write_snapshot(items=[build_item("a"), build_item("c")]).refusal is None
    assert [i.status for i in scratch.state.items.values()] == ["finished", "finished", "remaining"]


@pytest.mark.parametrize(
    ("snapshot", "cause"),
    [
        ({"items": [build_item("b")]}, 'reopen item "b" without a reason'),
        ({"items": [build_item("b", "started")]}, "already finished"),
        ({"items": [build_item("a", "in_doubt")]}, "cannot set"),
        ({"items": [build_item("c"), build_item("c")]}, "listed twice"),
        ({"items": [{"id": "c"}]}, 'no "values"'),
        ({"items": [build_item("b2", values={"name": "b"})]}, 'same values as item "b"'),
        ({"fields": ["name", "day"]}, "widen them with a reason"),
        ({"finish": ["a"]}, "Its keys are: phase, constraints"),
    ],
)
def test_the_rules_hold_for_snapshots(write_snapshot, snapshot, cause):
    assert cause in write_snapshot(**snapshot).refusal


def test_reasons_reopen_and_widen(scratch, write_snapshot):
    write_snapshot(
        items=[build_item("b", reason="not saved")],
        fields=["name", "day"],
        widen_reason="due dates",
    )
    assert (scratch.state.counts.remaining, scratch.state.schema.fields) == (2, ("name", "day"))
