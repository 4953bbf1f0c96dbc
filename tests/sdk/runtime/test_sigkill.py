import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from atmem_sdk import Memory


@pytest.mark.parametrize("has_verify", [True, False])
def test_1000_items_with_a_flaky_tool_survive_100_sigkills(db, tmp_path, has_verify):
    script_path, effects_path = Path(__file__).with_name("sigkill_job.py"), tmp_path / "effects"
    effects_path.touch()
    command = [sys.executable, script_path, db, effects_path, str(has_verify)]
    subprocess.run(command, check=True, timeout=600)
    effects = Counter(effects_path.read_text().split())
    with Memory(db) as memory:
        task = memory.task("invoices")
        items, history, in_doubt_items = task.state.items, task.history(), task.in_doubt()
    finished_ids = {id for id, item in items.items() if item.status == "finished"}
    in_doubt_ids = {item.id for item in in_doubt_items}

    assert set(effects.values()) == {1}
    assert finished_ids <= effects.keys() <= items.keys() == finished_ids | in_doubt_ids
    assert len(items) == 1_000 and not any(item.late for item in items.values())
    assert len({entry.run for entry in history if entry.update.begin}) == 101
    # An attempt that a kill interrupted has no error of its own.
    if has_verify:
        assert not in_doubt_ids
        errors = [failure.error for entry in history for failure in entry.update.fail]
        no_effect_count = sum("interrupted" in error for error in errors)
        lost_reply_count = sum("reply was lost" in error for error in errors)
        effect_count = sum(len(entry.update.resolve) for entry in history) - lost_reply_count
    else:
        killed_ids = {item.id for item in in_doubt_items if item.error is None}
        no_effect_count, effect_count = len(killed_ids - {*effects}), len(killed_ids & {*effects})
    print(f"{len(finished_ids)=} {len(in_doubt_ids)=} {no_effect_count=} {effect_count=}")
    assert no_effect_count and effect_count, "the kills must land before and after effects"
