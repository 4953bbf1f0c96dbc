"""Synthesis in environments other than the templates."""

import json
import shutil
import sys
import types
import uuid
from pathlib import Path

import pytest
from PIL import Image

from atmem_sdk import AtmemError
from atmem_sdk.agent import Action, ModelPolicy, ObservationConfig, Reply, Screen, write_reply
from atmem_trainers.synthesis import Dataset, grounded, scripted, synthesize

DONE = write_reply(None, "It is on.", Action("status", goal_status="complete"))


class LampEnvironment:
    """Its switch is at 30, 150, and works on even seeds."""

    goal, max_steps = "Switch it on.", 3

    def __init__(self, seed):
        self.identity, self.seed, self.on, self.closed = uuid.uuid4().hex, seed, False, False

    def observe(self, *, screenshot=False):
        image = Image.new("RGB", (100, 200)) if screenshot else None
        return Screen(f"lamp {'lit' if self.on else 'dark'}", (100, 200), image)

    def act(self, action):
        self.on = (action.x, action.y) == (30, 150) and self.seed % 2 == 0

    def score(self):
        return float(self.on)

    def close(self):
        self.closed = True


OPENED_LAMPS = []


def open_lamp(spec, *, seed, state_directory, resume):
    OPENED_LAMPS.append(LampEnvironment(seed))
    return OPENED_LAMPS[-1]


@pytest.fixture
def lamps(monkeypatch):
    monkeypatch.setitem(sys.modules, "lamps", types.SimpleNamespace(open=open_lamp))
    OPENED_LAMPS.clear()
    return OPENED_LAMPS


def generate_lamp_reply(prompt, *_):
    return (
        DONE if "lit" in prompt.screen else write_reply(None, "Dark.", Action("click", x=30, y=150))
    )


def test_environments_alternate_and_only_verified_episodes_are_kept(lamps):
    names, first = ["lamps:open:a", "lamps:open:b"], 2**30
    kept = synthesize(
        6, teacher=generate_lamp_reply, environments=names, skip={f"lamps:open:b#{first}"}
    )
    assert [(episode.id, episode.split, len(episode.steps)) for episode in kept] == [
        (f"lamps:open:a#{first}", "train", 2),
        (f"lamps:open:a#{first + 2}", "train", 2),
        (f"lamps:open:b#{first + 2}", "train", 2),
    ]
    assert len(lamps) == 5 and all(lamp.closed for lamp in lamps)


def test_a_grounder_finds_the_target_on_any_screen(lamps, chat_endpoint):
    class Planner:
        def reply(self, prompt):
            tap = 'Reason: Dark.\nAction: {"action_type": "click", "target": "the switch"}'
            return Reply(DONE if "lit" in prompt.screen else tap)

    server = chat_endpoint(lambda _: "(30, 150)")
    sight = ObservationConfig(screenshot=True, coordinates="thousandths")
    with ModelPolicy(
        "g", base_url=server.url, sight=ObservationConfig(screenshot=True)
    ) as grounder:
        grounded_teacher = grounded(Planner(), grounder)
        [episode] = synthesize(
            1, sight=sight, teacher=grounded_teacher, environments=["lamps:open"]
        )
        with pytest.raises(AtmemError, match="sees only text"):
            list(synthesize(1, teacher=grounded_teacher, environments=["lamps:open"]))
    action = json.loads(episode.steps[0].reply.partition("Action: ")[2])
    assert action == {"action_type": "click", "x": 300, "y": 750}


def test_a_datascope_family_is_refused_by_this_name_too():
    with pytest.raises(AtmemError, match="contaminates the benchmark"):
        list(
            synthesize(
                1, teacher=generate_lamp_reply, environments=["datascope:SmsDavidTodoToTasks:V1"]
            )
        )


def test_reference_teacher_is_rejected_for_other_environments(cli):
    with pytest.raises(AtmemError, match="need a model"):
        list(synthesize(1, environments=["lamps:open"]))
    assert (
        "needs a teacher" in cli("synth", "--out", "data", "--env", "lamps:open", status=2).stderr
    )


@pytest.fixture
def orders_arguments(tmp_path):
    shutil.copy(Path(__file__).parents[3] / "examples/orders.py", tmp_path)
    return "synth", "--out", "data", "--env", "orders:Orders", "--policy", "orders:Teacher"


def test_scripted_teacher_runs_each_seed_and_every_tenth_is_held_out(
    cli, orders_arguments, tmp_path
):
    result = json.loads(cli(*orders_arguments, "--episodes", 20, "--workers", 3, "--json").stdout)
    assert result["added"] == 20 and 0 < result["with_memory"] < 20
    assert result["trained_steps"] == result["steps"] and result["templates"] == 1
    held_out = [episode.id for episode in Dataset(tmp_path / "data").episodes("validation")]
    assert held_out == [f"orders:Orders#{2**30 + offset}" for offset in (9, 19)]


def test_first_rejection_reasons_are_printed(cli, orders_arguments):
    process = cli(*orders_arguments, "--episodes", 20, "--dialect", "snapshot")
    assert (process.stdout + process.stderr).count("ended as refused, with a score of 0. The") == 3


def test_a_script_that_needs_more_than_the_student_sees_is_refused(lamps):
    script = scripted(lambda *_: types.SimpleNamespace(sight=ObservationConfig()))
    screenshot_only = ObservationConfig(text=False, screenshot=True)
    with pytest.raises(AtmemError, match="needs the text"):
        list(synthesize(1, sight=screenshot_only, teacher=script, environments=["lamps:open"]))
