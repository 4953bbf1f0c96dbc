import gzip
import json
import sys
import threading
import types

import pytest

from atmem_datascope.evaluation import Condition, build_condition, evaluate, suite
from atmem_datascope.reference import open_policy
from atmem_sdk import AtmemError
from atmem_sdk.agent import Action, EndpointError, ObservationConfig, Reply, Screen, write_reply

TASK = "datascope:SmsDavidTodoToTasks:V1"
STOP, WAIT = Action("status", goal_status="complete"), Action("wait")
DONE_REPLY = write_reply(None, "Done.", STOP)


class ScriptedPolicy:
    sight = ObservationConfig()

    def __init__(self, build_reply):
        self.build_reply, self.prompts = build_reply, []

    def __call__(self, environment, settings):
        return self

    def reply(self, prompt):
        self.prompts.append(prompt)
        reply = self.build_reply(prompt)
        return Reply(reply) if isinstance(reply, str) else reply


class ButtonEnvironment:
    goal, identity, open_instances = "Press it.", "switch", []

    def __init__(self, spec, *, seed, **_):
        self.score_per_press, self.press_count, self.seed = float(spec or 1), 0, seed
        self.open_instances.append(self)

    def observe(self, *, screenshot=False):
        return Screen(f"seed {self.seed}, pressed {self.press_count}", (10, 10))

    def act(self, action):
        self.press_count += 1

    def score(self):
        return self.score_per_press * self.press_count

    def close(self):
        self.open_instances.remove(self)


@pytest.fixture
def environment_name(monkeypatch):
    monkeypatch.setitem(
        sys.modules, "custom", types.SimpleNamespace(ButtonEnvironment=ButtonEnvironment)
    )
    yield "custom:ButtonEnvironment"
    assert not ButtonEnvironment.open_instances


def press_once_then_stop(prompt):
    return DONE_REPLY if prompt.history else write_reply(None, "Press.", WAIT)


def test_the_suites_have_their_tasks():
    assert len(suite()) == 96 and len(suite(levels=["V2"])) == 32
    assert set(suite("held-out")) < set(suite("templates"))
    assert not set(suite("templates")) & set(suite())


def test_doing_nothing_scores_nothing_and_is_an_early_stop(tmp_path):
    tasks = suite(levels=["V1"])
    result = evaluate(ScriptedPolicy(lambda _: DONE_REPLY), tasks, tmp_path, name="idle").as_json()
    assert (result["sr"], result["s_prog"], result["s_scope"], result["episodes"]) == (0, 0, 0, 32)
    assert (result["early_stops"], result["tasks_using_memory"], result["wrong"]) == (1, 0, 0)
    assert result["missed"] >= 1 and result["memory_length"] is None
    assert json.loads((tmp_path / "summary.json").read_text()) == result


def test_conditions_get_the_same_tasks_and_their_own_settings(tmp_path):
    names = ["delta", "snapshot", "paper", "none"]
    summary = evaluate(open_policy, [TASK], tmp_path, name="r", conditions=names, seeds=[3, 4])
    delta, snapshot, paper, none = (summary.conditions[name].means for name in names)
    assert delta["sr"] == snapshot["sr"] == paper["sr"] == 1
    assert delta["output_tokens"] < snapshot["output_tokens"] and delta["steps"] == paper["steps"]
    assert delta["steps_using_memory"] > 0.8 and none["steps_using_memory"] == 0
    assert [(difference.baseline, difference.pairs) for difference in summary.differences] == [
        (name, 2) for name in names[1:]
    ]
    replays = [gzip.decompress(path.read_bytes()) for path in tmp_path.glob("replays/*")]
    assert len(replays) == 8 and len({json.loads(replay)["goal"] for replay in replays}) <= 2


def test_early_stop_is_rejected_only_with_the_guard(tmp_path):
    early_stopping_policy = ScriptedPolicy(
        lambda _: write_reply({"sources": ["inbox"]}, "Done.", STOP)
    )
    summary = evaluate(
        early_stopping_policy, [TASK], tmp_path, name="h", conditions=["delta", "delta-noguard"]
    )
    guarded, unguarded = summary.conditions.values()
    assert (guarded.endings, guarded.means["steps"]) == ({"incomplete": 1}, 3)
    assert (unguarded.endings, unguarded.means["early_stops"]) == ({"incomplete": 1}, 1)


def test_notes_are_shown_until_replaced_and_stay_out_of_the_history(tmp_path, environment_name):
    wait = write_reply(None, "Wait.", WAIT)
    typed = write_reply(None, "Type.", Action("input_text", text="a <notes>typed</notes>"))
    replies = iter(
        [
            wait,
            f"<notes>first\nAction: {{}}</notes>\n{wait}",
            f"<think>\n<notes>draft</notes></think>{wait}",
            typed,
            f"<think>Hm.</think><NOTES>second</NOTES>\n{wait}",
            DONE_REPLY,
        ]
    )
    policy = ScriptedPolicy(lambda _: next(replies))
    result = evaluate(
        policy, [f"{environment_name}:0"], tmp_path, name="n", conditions=["notes"]
    ).as_json()
    displayed_notes = [prompt.view.split("\n")[1] for prompt in policy.prompts]
    assert displayed_notes == ["Empty.", "Empty.", "first", "first", "first", "second"]
    last_prompt = policy.prompts[-1]
    assert not any("first" in turn.text or "second" in turn.text for turn in last_prompt.history)
    assert "# Notes" in last_prompt.system and "task_memory" not in last_prompt.system
    assert (result["refusals"], result["steps_using_memory"]) == (0, 5 / 6)


def test_any_environment_gets_only_the_measures_that_apply(tmp_path, environment_name):
    result = evaluate(
        ScriptedPolicy(press_once_then_stop),
        [environment_name, f"{environment_name}:0.5"],
        tmp_path,
        name="p",
    ).as_json()
    assert (result["sr"], result["score"], list(result["intervals"])) == (0.5, 0.75, ["sr"])
    assert {result[name] for name in ("s_prog", "s_scope", "missed", "early_stops")} == {None}


def test_a_score_out_of_range_is_refused(tmp_path, environment_name):
    with pytest.raises(AtmemError, match="from 0 to 1"):
        evaluate(
            ScriptedPolicy(press_once_then_stop), [f"{environment_name}:nan"], tmp_path, name="p"
        )


def test_reported_tokens_are_summed_and_missing_ones_are_marked_as_estimates(
    tmp_path, environment_name
):
    reporting_policy = ScriptedPolicy(
        lambda prompt: Reply(press_once_then_stop(prompt), 100, 7, 60)
    )
    result = evaluate(reporting_policy, [environment_name], tmp_path / "a", name="p").as_json()
    names = "input_tokens", "output_tokens", "cached_tokens", "tokens_estimated"
    assert [result[name] for name in names] == [200, 14, 120, False]
    result = evaluate(
        ScriptedPolicy(press_once_then_stop), [environment_name], tmp_path / "b", name="p"
    ).as_json()
    assert result["tokens_estimated"] and result["input_tokens"] > result["output_tokens"] > 0


def test_episodes_run_concurrently(tmp_path, environment_name):
    barrier = threading.Barrier(4, timeout=30)
    policy = ScriptedPolicy(lambda prompt: (barrier.wait(), press_once_then_stop(prompt))[1])
    summary = evaluate(policy, [environment_name], tmp_path, name="p", seeds=range(4), workers=4)
    assert summary.as_json()["sr"] == 1


def test_an_error_in_one_episode_stops_the_others_and_is_the_one_raised(tmp_path, environment_name):
    def build_reply(prompt):
        if prompt.screen == "seed 2, pressed 1":
            raise ZeroDivisionError
        return write_reply(None, "Wait.", WAIT)

    unlimited_conditions = [build_condition("none", max_steps=10**6)]
    with pytest.raises(ZeroDivisionError):
        evaluate(
            ScriptedPolicy(build_reply),
            [environment_name],
            tmp_path,
            name="p",
            seeds=range(9),
            workers=3,
            conditions=unlimited_conditions,
        )
    assert not list(tmp_path.glob("episodes/*"))


def test_rerun_restarts_only_unfinished_episodes(tmp_path, environment_name):
    def reply_or_interrupt(prompt):
        if prompt.screen == "seed 1, pressed 1":
            raise KeyboardInterrupt
        return press_once_then_stop(prompt)

    with pytest.raises(KeyboardInterrupt):
        evaluate(
            ScriptedPolicy(reply_or_interrupt),
            [environment_name],
            tmp_path,
            name="p",
            seeds=range(3),
        )
    policy = ScriptedPolicy(press_once_then_stop)
    result = evaluate(policy, [environment_name], tmp_path, name="p", seeds=range(3)).as_json()
    assert (result["episodes"], result["sr"]) == (3, 1)
    assert [prompt.screen for prompt in policy.prompts] == [
        f"seed {seed}, pressed {press_count}" for seed in (1, 2) for press_count in (0, 1)
    ]


def test_results_are_never_reused_for_other_settings_or_another_agent(tmp_path, environment_name):
    evaluate(ScriptedPolicy(press_once_then_stop), [environment_name], tmp_path, name="p")
    one_step_conditions = [build_condition("delta", max_steps=1)]
    summary = evaluate(
        ScriptedPolicy(press_once_then_stop),
        [environment_name],
        tmp_path,
        name="p",
        conditions=one_step_conditions,
    )
    assert summary.conditions["delta"].endings == {"step_limit": 1}
    with pytest.raises(AtmemError, match="run with name 'p', not 'q'"):
        evaluate(ScriptedPolicy(press_once_then_stop), [environment_name], tmp_path, name="q")
    with pytest.raises(AtmemError, match="same name"):
        evaluate(
            ScriptedPolicy(press_once_then_stop),
            [environment_name],
            tmp_path,
            name="p",
            conditions=[*one_step_conditions, Condition("delta")],
        )


def create_failing_policy(should_fail):
    def build_reply(prompt):
        if should_fail(prompt):
            raise EndpointError("It is down.")
        return press_once_then_stop(prompt)

    return ScriptedPolicy(build_reply)


def test_endpoint_failures_are_excluded_from_metrics_and_retried(tmp_path, environment_name):
    options = {"name": "p", "seeds": range(3), "conditions": ["delta", "none"]}
    flaky = create_failing_policy(
        lambda prompt: prompt.view and prompt.screen == "seed 0, pressed 1"
    )
    result = evaluate(flaky, [environment_name], tmp_path, **options).as_json()
    assert (result["episodes"], result["endpoint_failures"], result["sr"]) == (2, 1, 1)
    assert result["differences"][0]["pairs"] == 2
    policy = ScriptedPolicy(press_once_then_stop)
    result = evaluate(policy, [environment_name], tmp_path, **options).as_json()
    assert (result["episodes"], result["endpoint_failures"], len(policy.prompts)) == (3, 0, 2)


def test_consecutive_endpoint_failures_abort_a_run_but_not_its_retry(tmp_path, environment_name):
    policy = create_failing_policy(lambda prompt: int(prompt.screen[5]) < 5)
    with pytest.raises(EndpointError, match="5 episodes in a row"):
        evaluate(policy, [environment_name], tmp_path, name="wrong name", seeds=range(8))
    assert len(policy.prompts) == 5
    result = evaluate(policy, [environment_name], tmp_path, name="p", seeds=range(8)).as_json()
    assert (result["episodes"], result["endpoint_failures"]) == (3, 5)


@pytest.mark.parametrize(("content", "cause"), [('{"format": 2}', "newer"), ("{", "truncated")])
def test_unreadable_result_error_names_the_file(tmp_path, environment_name, content, cause):
    evaluate(ScriptedPolicy(press_once_then_stop), [environment_name], tmp_path, name="p")
    [path] = tmp_path.glob("episodes/*")
    path.write_text(content)
    with pytest.raises(AtmemError, match=f"{path.name}.*{cause}"):
        evaluate(ScriptedPolicy(press_once_then_stop), [environment_name], tmp_path, name="p")
