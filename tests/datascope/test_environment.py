import json
import os
from pathlib import Path

import pytest

from atmem_datascope.environment import open_environment
from atmem_sdk import AtmemError
from atmem_sdk.agent import Action, EnvironmentGone

TASK_SPEC = "SmsDavidTodoToTasks:V1"
EXAMPLES_DIRECTORY = Path(__file__).parents[2] / "examples"
ADD_TASK_ACTIONS = [
    Action("open_app", app_name="Tasks"),
    Action("click", x=600, y=1500),
    Action("input_text", index=2, text="Caf\u00e9\x00"),
    Action("click", x=600, y=1500),
]


@pytest.fixture
def journaled_phone(tmp_path):
    """Return an environment in which a task was added, and the path of its journal."""
    environment = open_environment(TASK_SPEC, seed=1, state_directory=tmp_path)
    assert [environment.act(action) for action in ADD_TASK_ACTIONS] == [None] * 4
    return environment, tmp_path / f"{environment.identity}.jsonl"


def resume_environment(environment, journal_path, spec=TASK_SPEC, seed=1):
    return open_environment(
        spec, seed=seed, state_directory=journal_path.parent, resume=environment.identity
    )


def test_resume_restores_the_state_except_the_toast(journaled_phone):
    environment, resumed = journaled_phone[0], resume_environment(*journaled_phone)
    assert resumed.identity == environment.identity
    assert resumed.phone.data == environment.phone.data
    assert resumed.phone.tree.widgets == environment.phone.tree.widgets[:-1]


def test_truncated_last_action_is_discarded(journaled_phone):
    with journaled_phone[1].open("ab") as file:
        file.write(b'{"action_type":"navigate_ho')
    resume_environment(*journaled_phone).act(Action("open_app", app_name="Mail"))
    assert resume_environment(*journaled_phone).phone.tree.app == "Mail"


@pytest.mark.parametrize("ending", [b"", b"\r\n", b"\n\n\n"])
def test_complete_last_action_is_replayed_with_any_line_ending(journaled_phone, ending):
    journaled_phone[1].write_bytes(journaled_phone[1].read_bytes().rstrip() + ending)
    resume_environment(*journaled_phone).act(Action("wait"))
    assert resume_environment(*journaled_phone).phone.data == journaled_phone[0].phone.data


def test_two_runs_never_mix_their_actions_in_one_journal(journaled_phone):
    resume_environment(*journaled_phone).act(Action("open_app", app_name="Mail"))
    with pytest.raises(EnvironmentGone, match="Another process has appended"):
        journaled_phone[0].act(Action("navigate_home"))
    assert resume_environment(*journaled_phone).phone.tree.app == "Mail"


def test_unusable_state_directory_is_named_in_the_error(journaled_phone):
    with pytest.raises(AtmemError, match=f"Cannot create a journal in .*{journaled_phone[1].name}"):
        open_environment(TASK_SPEC, seed=1, state_directory=journaled_phone[1])


def test_fresh_phones_and_clones_never_share_an_identity(journaled_phone):
    phones = [journaled_phone[0], journaled_phone[0].clone(), open_environment(TASK_SPEC, seed=1)]
    assert len({phone.identity for phone in phones}) == 3


@pytest.mark.parametrize("overrides", [{"seed": 2}, {"spec": "SmsDavidTodoToTasks:V2"}])
def test_another_world_is_not_resumed(journaled_phone, overrides):
    with pytest.raises(EnvironmentGone, match=f"is for {TASK_SPEC} with seed 1"):
        resume_environment(*journaled_phone, **overrides)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "corrupt"),
        (b"\xff\n", "corrupt"),
        (b'{"format":1}\n{"action_type":"fly"}\n', "corrupt"),
        (b'{"format":2,"seed":[]}\n[]\n', "newer release"),
    ],
)
def test_a_journal_that_cannot_be_read_is_refused_and_kept(journaled_phone, content, message):
    journaled_phone[1].write_bytes(content)
    with pytest.raises(AtmemError, match=message):
        resume_environment(*journaled_phone)
    assert journaled_phone[1].read_bytes() == content


@pytest.mark.parametrize(
    ("identity", "message"), [("0" * 32, "no journal"), ("../x", "not a phone identity")]
)
def test_resume_without_a_journal_raises_environment_gone(tmp_path, identity, message):
    with pytest.raises(EnvironmentGone, match=message):
        open_environment(TASK_SPEC, seed=1, state_directory=tmp_path, resume=identity)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("SmsDavidTodo", "closest are: SmsDavidTodoToTasks"),
        ("SmsDavidTodoToTasks:V4", "no level 'V4'"),
        ("no_such.RECIPE", "Cannot load"),
        ("json.dumps", "not a Recipe"),
    ],
)
def test_invalid_spec_error_states_the_cause(spec, message):
    with pytest.raises(AtmemError, match=message):
        open_environment(spec, seed=0)


def test_the_command_resumes_a_family_from_outside_the_package(cli):
    python_path = os.pathsep.join(filter(None, [str(EXAMPLES_DIRECTORY), os.getenv("PYTHONPATH")]))

    def run_command(*extra_arguments):
        arguments = [
            "--env",
            "datascope:custom_family.WATERING:V3",
            "--policy",
            "reference",
            "--json",
        ]
        return json.loads(
            cli("run", *arguments, *extra_arguments, env={"PYTHONPATH": python_path}).stdout
        )

    assert run_command("--max-steps", 20)["ending"] == "step_limit"
    assert run_command()["success"]
