import json
import re
from collections import Counter

import pytest

from atmem_datascope.environment import open_environment
from atmem_datascope.templates import TEMPLATES
from atmem_sdk import AtmemError, Memory
from atmem_sdk.agent import (
    Episode,
    EpisodeSettings,
    ModelPolicy,
    ObservationConfig,
    PromptTooLong,
    Reply,
)
from atmem_trainers.synthesis import from_policy, grounded, reference, synthesize
from atmem_trainers.synthesis.teachers import get_widget_center, parse_action, replace_action

DONE = 'Reason: Done.\nAction: {"action_type": "status", "goal_status": "complete"}'
SINGLE_TEMPLATE = {"templates": ["NoteCashToExpenses"], "levels": ["V1"], "recoveries": 0}


@pytest.fixture(scope="module")
def faulty_episodes():
    return list(synthesize(2 * len(TEMPLATES), levels=["V1"], recoveries=1))


def filter_by_fault(episodes, fault):
    matching = [episode for episode in episodes if episode.fault == fault]
    assert len(matching) >= 20
    return matching


def test_every_template_is_recovered_from_and_stays_in_one_split(faulty_episodes):
    assert Counter(episode.template for episode in faulty_episodes) == dict.fromkeys(TEMPLATES, 2)
    splits = Counter(split for _, split in {(e.template, e.split) for e in faulty_episodes})
    assert splits.total() == len(TEMPLATES) and 8 <= splits["validation"] <= 20


def test_a_wrong_tap_is_in_the_history_and_is_not_trained_on(faulty_episodes):
    for episode in filter_by_fault(faulty_episodes, "wrong_tap"):
        [index] = [index for index, step in enumerate(episode.steps) if not step.train]
        tap = parse_action(episode.steps[index].reply)
        assert tap["action_type"] == "click"
        assert parse_action(episode.steps[index + 1].prompt.history[-1].text) == tap


def test_a_refused_reply_is_not_trained_on_and_its_correction_is(faulty_episodes):
    for episode in filter_by_fault(faulty_episodes, "refused_update"):
        [index] = [index for index, step in enumerate(episode.steps) if not step.train]
        refused, corrected = episode.steps[index : index + 2]
        assert corrected.prompt.history[-1].message.startswith("Refused")
        assert corrected.prompt.view == refused.prompt.view
        assert corrected.reply.startswith("<task_memory>")


def test_a_restart_loses_the_history_and_keeps_the_memory(faulty_episodes):
    restarts = [
        next(step.prompt for step in episode.steps if step.prompt.resumed)
        for episode in filter_by_fault(faulty_episodes, "restart")
    ]
    assert all(not prompt.history and "Phase:" in prompt.view for prompt in restarts)
    assert any("In doubt" in prompt.view for prompt in restarts)


def test_tasks_that_need_no_memory_write_none(faulty_episodes):
    for episode in faulty_episodes:
        writes = any("<task_memory>" in step.reply for step in episode.steps)
        assert writes == TEMPLATES[episode.template].needs_memory


@pytest.mark.parametrize(
    "sight",
    [
        ObservationConfig(),
        ObservationConfig(text=False, screenshot=True, max_side=100),
        ObservationConfig(text=False, screenshot=True, max_side=32, coordinates="thousandths"),
    ],
)
def test_the_replies_pass_the_task_in_the_real_loop_with_the_same_prompts(sight):
    [demonstration] = synthesize(1, sight=sight, **SINGLE_TEMPLATE)
    with Memory(":memory:") as memory:
        phone = open_environment("NoteCashToExpenses:V1", seed=0)
        episode = Episode(phone, memory.task("again"), sight=sight)
        for step in demonstration.steps:
            assert episode.prompt() == step.prompt
            assert sight.text or '"index"' not in step.reply
            episode.advance(Reply(step.reply))
        assert episode.trajectory().success


def test_workers_do_not_change_the_episodes_and_the_seed_does():
    sequential = list(synthesize(20))
    assert list(synthesize(20, workers=4)) == sequential
    assert not {e.id for e in sequential} & {e.id for e in synthesize(20, seed=1)}


def test_an_episode_that_fails_its_verifier_is_dropped():
    attempts = []
    assert not list(synthesize(3, teacher=lambda *_: DONE, on_attempt=attempts.append))
    assert [attempt.status for attempt in attempts] == ["not_verified"] * 3


def test_context_overflow_counts_as_not_verified():
    def overflow_after_first_step(prompt, *rest):
        if prompt.history:
            raise PromptTooLong("Too long.")
        return reference(prompt, *rest)

    attempts = []
    assert not list(
        synthesize(
            6, teacher=overflow_after_first_step, on_attempt=attempts.append, **SINGLE_TEMPLATE
        )
    )
    assert [attempt.status for attempt in attempts] == ["not_verified"] * 6


def test_teachers_no_op_step_is_not_trained_on():
    def tap_invalid_index_first(prompt, *rest):
        if prompt.history:
            return reference(prompt, *rest)
        return 'Reason: First, tap.\nAction: {"action_type": "click", "index": 999}'

    [demonstration] = synthesize(1, teacher=tap_invalid_index_first, **SINGLE_TEMPLATE)
    assert [step.train for step in demonstration.steps[:2]] == [False, True]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"templates": ["SmsDavidTodoToTasks"]}, "DataScope family"),
        ({"templates": ["AddTsk"]}, "AddTask"),
        ({"levels": ["V4"]}, "V1, V2, V3"),
    ],
)
def test_a_bad_choice_of_tasks_is_refused(options, cause):
    with pytest.raises(AtmemError, match=cause):
        list(synthesize(1, **options))


def test_a_model_teaches_from_the_students_own_prompts(chat_endpoint):
    [expected] = synthesize(1, **SINGLE_TEMPLATE)
    script = {step.prompt.messages()[1]["content"]: step.reply for step in expected.steps}
    server = chat_endpoint(lambda request: script[request["text"]])
    with ModelPolicy("teacher", base_url=server.url) as model:
        assert list(synthesize(1, teacher=from_policy(model), **SINGLE_TEMPLATE)) == [expected]


@pytest.mark.parametrize(
    ("student", "answer"),
    [
        (ObservationConfig(), "({x}, {y})"),
        (
            ObservationConfig(text=False, screenshot=True, max_side=200),
            "<think>2 or 3</think>x1={x}, y1={y}",
        ),
        (ObservationConfig(), '{{"bbox_2d": [{left}, {y}, {right}, {y}]}}'),
    ],
)
def test_grounder_converts_targets_to_the_students_action_format(chat_endpoint, student, answer):
    current = {}

    def plan_action(request):
        assert '"target"' in request["system"]
        reply = reference(
            current["prompt"], current["phone"], ObservationConfig(), EpisodeSettings()
        )
        action = parse_action(reply)
        if "index" in action:
            action["target"] = f"element {action.pop('index')}"
        return replace_action(reply, action)

    def locate_target(request):
        assert "1000 at the right" in request["system"]
        x, y = get_widget_center(current["phone"].phone.tree, int(request["text"].split()[1]))
        x, y = x * 1000 // 720, y * 1000 // 1600
        return answer.format(x=x, y=y, left=x - 400, right=x + 400)

    grounder_observation = ObservationConfig(
        screenshot=True, max_side=32, coordinates="thousandths"
    )
    with (
        ModelPolicy("planner", base_url=chat_endpoint(plan_action).url) as planner,
        ModelPolicy(
            "grounder", base_url=chat_endpoint(locate_target).url, sight=grounder_observation
        ) as grounder,
    ):

        def generate_reply(prompt, phone, *rest):
            current.update(prompt=prompt, phone=phone)
            return grounded(planner, grounder)(prompt, phone, *rest)

        [demonstration] = synthesize(1, teacher=generate_reply, sight=student, **SINGLE_TEMPLATE)
    assert all(step.train for step in demonstration.steps)
    assert "target" not in json.dumps([[s.prompt.system, s.reply] for s in demonstration.steps])
    assert any(
        re.search('"index"' if student.text else '"x"', s.reply) for s in demonstration.steps
    )
