from statistics import fmean

import msgspec
import pytest
from msgspec.structs import replace

from atmem_datascope.micro_suite import MICRO_SUITE
from atmem_sdk import Memory
from atmem_sdk.agent import Action, open_environment
from atmem_trainers.ablation.config import AblationConfig
from atmem_trainers.ablation.instances import FIRST_HELD_OUT_SEED, FIRST_TRAIN_SEED, open_instance
from atmem_trainers.ablation.teacher import (
    MEMORY_OFF_RATE,
    UNNECESSARY_MEMORY_RATE,
    create_demonstration,
)


@pytest.fixture(scope="module")
def demonstrations():
    """Pairs of a world and the teacher's episode, which has passed the verifier."""
    with Memory(":memory:") as memory:
        return [
            (open_instance(seed).world, create_demonstration(seed, memory.task(str(seed))))
            for seed in range(FIRST_TRAIN_SEED, FIRST_TRAIN_SEED + 900)
        ]


def uses_memory(episode):
    return any("<task_memory>" in step.reply for step in episode.steps)


def test_half_of_the_tasks_need_memory():
    assert [recipe.needs_memory for recipe in MICRO_SUITE.values()].count(True) * 2 == len(
        MICRO_SUITE
    )


@pytest.mark.parametrize("name", MICRO_SUITE)
def test_a_task_opens_by_name_and_is_not_solved_by_waiting(name):
    environment = open_environment(f"datascope:{name}")
    environment.act(Action("wait"))
    assert environment.score() == 0
    assert environment.observe().text.count(" icon ") == 3


def test_every_teacher_reply_is_trained_on(demonstrations):
    assert all(step.train for _, episode in demonstrations for step in episode.steps)


def test_only_the_view_holds_a_needed_pin_when_it_is_first_typed(demonstrations):
    checked = 0
    for world, episode in demonstrations:
        for pin in {
            change.after["Text"] for change in world.expected_changes if world.recipe.needs_memory
        }:
            prompt = next(s.prompt for s in episode.steps if f'"text":"{pin}"' in s.reply)
            assert pin in prompt.view
            assert pin not in str(replace(prompt, view=None).messages())
            checked += 1
    assert checked == 600


def test_a_task_that_needs_no_memory_shows_its_pin_when_it_is_typed(demonstrations):
    typed = [
        (change.after["Text"], episode.steps[-2].prompt)
        for world, episode in demonstrations
        for change in world.expected_changes
        if change.after and not world.recipe.needs_memory
    ]
    assert len(typed) == 300
    assert all(pin in prompt.goal + prompt.screen for pin, prompt in typed)


def test_teacher_uses_unnecessary_memory_at_its_configured_rate(demonstrations):
    assert all(
        uses_memory(episode) for world, episode in demonstrations if world.recipe.needs_memory
    )
    simple_episodes = [
        episode for world, episode in demonstrations if not world.recipe.needs_memory
    ]
    with_memory = [episode for episode in simple_episodes if episode.steps[0].prompt.view]
    assert 1 - len(with_memory) / len(simple_episodes) == pytest.approx(MEMORY_OFF_RATE, abs=0.07)
    assert fmean(map(uses_memory, with_memory)) == pytest.approx(UNNECESSARY_MEMORY_RATE, abs=0.07)


def test_first_prompts_differ_only_in_their_goals(demonstrations):
    first_prompts = [episode.steps[0].prompt for _, episode in demonstrations]
    assert len({replace(prompt, goal="") for prompt in first_prompts if prompt.view}) == 1


def test_held_out_instances_are_not_in_the_training_data():
    def encode_instances(first_seed, count):
        worlds = (open_instance(seed).world for seed in range(first_seed, first_seed + count))
        return {msgspec.json.encode([world.goal, world.data]) for world in worlds}

    config = AblationConfig()
    held_out = encode_instances(FIRST_HELD_OUT_SEED, config.held_out)
    assert len(held_out) == config.held_out
    assert held_out.isdisjoint(encode_instances(FIRST_TRAIN_SEED, config.episodes))
