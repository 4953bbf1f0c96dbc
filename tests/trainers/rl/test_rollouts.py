import threading
from functools import partial

import pytest
import torch
from two_buttons import TwoButtons

from atmem_sdk.agent import Action, EpisodeSettings, ObservationConfig, write_reply
from atmem_trainers.data.encoding import SampleEncoder
from atmem_trainers.errors import TrainingError
from atmem_trainers.rl.config import ObjectiveConfig
from atmem_trainers.rl.engines.protocol import Completion
from atmem_trainers.rl.groups import compute_advantages, compute_rollout_metrics, plan_groups
from atmem_trainers.rl.objective import ClippedObjective, Experience
from atmem_trainers.rl.rollouts import EpisodeOutcome, EpisodePlan, RolloutRunner

ADD_ITEM_REPLY = write_reply(
    {"add": [{"id": "zebra", "values": {"a": "b"}}]}, "go", Action("click", index=0)
)
PRESS_REPLY = write_reply(None, "go", Action("click", index=0))
DONE_REPLY = write_reply(None, "end", Action("status", goal_status="complete"))
INVALID_UPDATE_REPLY = write_reply({"finish": ["unknown"]}, "go", Action("click", index=0))


@pytest.fixture(scope="module")
def encoder(text_model_directory):
    return SampleEncoder.load(str(text_model_directory))


@pytest.fixture
def run_scripted(encoder):
    def run_episodes(
        replies,
        environments=(TwoButtons,) * 2,
        parallel=8,
        max_length=9000,
        batches=None,
        **settings,
    ):
        """Run episodes that all send `replies`. Those at even indices have memory."""
        scripts = [iter(replies) for _ in environments]

        def generate(requests):
            if batches is not None:
                batches.append([request.episode_index for request in requests])
            # One token a byte: encoding the text again would give other tokens.
            byte_tokens = [
                [
                    *(
                        t
                        for c in next(scripts[r.episode_index])
                        for t in encoder.tokenizer.encode(c)
                    ),
                    stop,
                ]
                for r in requests
            ]
            return [Completion(tokens, [-1.0] * len(tokens)) for tokens in byte_tokens]

        stop = encoder.stop_ids[0]
        plans = [
            EpisodePlan(0, partial(environment, 0), n % 2 == 0, n)
            for n, environment in enumerate(environments)
        ]
        runner = RolloutRunner(
            encoder, ObservationConfig(), EpisodeSettings(**settings), parallel, 100, max_length
        )
        return runner.run_rollouts(plans, generate)

    return run_episodes


def test_group_has_one_seed_and_memory_on_in_half_of_its_episodes(make_config):
    plans = plan_groups(make_config(), lambda seed: seed, 1)
    assert [plan.memory_on for plan in plans] == [True, True, False, False] * 2
    environments = [plan.open_environment() for plan in plans]
    assert environments == [environments[0]] * 4 + [environments[4]] * 4
    assert (
        len({*environments, plan_groups(make_config(), lambda seed: seed, 2)[0].open_environment()})
        == 3
    )
    assert len({plan.seed for plan in plans}) == 8


@pytest.mark.parametrize("settings", [{}, {"view_in_system": True}])
def test_no_prompt_holds_memory_when_it_is_off(run_scripted, encoder, settings):
    on, off = run_scripted([ADD_ITEM_REPLY, DONE_REPLY], **settings)
    assert "zebra" in encoder.decode_reply(on.steps[1][0].tokens)
    for prompt, _ in off.steps:
        for word in ("zebra", "task_memory", "task_state"):
            assert word not in encoder.decode_reply(prompt.tokens)
    assert "Step 1. Reason: go" in encoder.decode_reply(off.steps[1][0].tokens)
    assert (on.outcome.active_step_count, off.outcome.active_step_count) == (2, 0)


@pytest.mark.parametrize("memory_on", [True, False])
def test_the_sampled_tokens_are_trained_and_memory_only_when_it_is_on(
    run_scripted, encoder, memory_on
):
    prompt, completion = run_scripted([ADD_ITEM_REPLY, DONE_REPLY])[not memory_on].steps[0]
    assert (
        completion.tokens != encoder.append_reply_text(prompt, ADD_ITEM_REPLY).reply_tokens.tolist()
    )
    sample = encoder.append_reply_tokens(prompt, completion.tokens)
    objective = ClippedObjective(
        [Experience(sample, completion.logprobs, 1.0, memory_on)], ObjectiveConfig()
    )
    logprobs = torch.tensor(completion.logprobs, requires_grad=True)
    objective([0], logprobs).backward()
    trained = sample.reply_tokens[logprobs.grad.numpy() != 0].tolist()
    first = 0 if memory_on else ADD_ITEM_REPLY.index("\nReason:")
    assert trained == completion.tokens[first:]
    assert objective.token_count == len(trained)


def test_there_is_no_guard(run_scripted):
    on, _ = run_scripted([ADD_ITEM_REPLY, DONE_REPLY], guard=True)
    assert (on.outcome.step_count, on.outcome.success) == (2, 1)


def test_a_refusal_spends_a_step_and_only_memory_that_is_on_refuses(run_scripted):
    on, off = run_scripted([INVALID_UPDATE_REPLY] * 4 + [PRESS_REPLY, DONE_REPLY], max_refusals=3)
    assert (len(on.steps), on.outcome.refused_step_count, on.outcome.success) == (6, 4, 1)
    assert (len(off.steps), off.outcome.refused_step_count, off.outcome.success) == (6, 0, 0)


def test_valid_updates_are_counted_over_the_blocks_written_with_memory_on(run_scripted):
    outcomes = [
        rollout.outcome
        for rollout in run_scripted(
            [
                INVALID_UPDATE_REPLY,
                ADD_ITEM_REPLY,
                "no action",
                ADD_ITEM_REPLY,
                INVALID_UPDATE_REPLY,
                ADD_ITEM_REPLY,
                DONE_REPLY,
            ]
        )
    ]
    assert compute_rollout_metrics(outcomes)["memory/valid_updates"] == 3 / 5


def test_an_episode_that_never_says_it_is_done_has_not_succeeded(run_scripted):
    class OneStepButtons(TwoButtons):
        max_steps = 1

    [rollout] = run_scripted([PRESS_REPLY], [OneStepButtons])
    assert (rollout.outcome.step_count, rollout.outcome.success) == (1, 0)


@pytest.mark.parametrize("method", ["__init__", "observe", "act", "score"])
def test_crashed_episode_is_excluded(run_scripted, caplog, method):
    def raise_connection_error(*_, **__):
        raise ConnectionError("the emulator went away")

    rollouts = run_scripted(
        [PRESS_REPLY, DONE_REPLY],
        [TwoButtons, type("CrashingButtons", (TwoButtons,), {method: raise_connection_error})] * 2,
    )
    outcomes = [rollout.outcome for rollout in rollouts]
    assert compute_advantages(outcomes, ObjectiveConfig()) == [0] * 4
    assert [len(rollout.steps) for rollout in rollouts] == [2, 0, 2, 0]
    assert (
        compute_rollout_metrics(outcomes)["success/on"],
        compute_rollout_metrics(outcomes)["episodes/left_out"],
    ) == (1, 2)
    assert "ConnectionError: the emulator went away" in caplog.text


def test_oversized_first_prompt_is_reported(run_scripted):
    outcomes = [
        rollout.outcome for rollout in run_scripted([PRESS_REPLY, DONE_REPLY], max_length=200)
    ]
    with pytest.raises(TrainingError, match=r"Every episode .* exceed model\.max_length \(200\)"):
        compute_advantages(outcomes, ObjectiveConfig())


def test_context_overflow_fails_the_episode_and_is_trained_on(run_scripted, caplog):
    first_prompt = len(run_scripted([DONE_REPLY])[0].steps[0][0])
    on, off = run_scripted([ADD_ITEM_REPLY, DONE_REPLY], max_length=first_prompt + 100)
    assert (on.outcome.error, on.outcome.success, len(on.steps)) == (None, 0, 1)
    assert off.outcome.success == 1
    assert "ends unfinished" in caplog.text


@pytest.mark.parametrize(
    ("settings", "steps"), [({}, 102), ({"max_steps": 100}, 100), ({"max_steps": 200}, 102)]
)
def test_an_environments_own_step_limit_holds_unless_a_lower_one_is_set(
    run_scripted, settings, steps
):
    long_class = type("Long", (TwoButtons,), {"max_steps": 102})
    [rollout] = run_scripted([PRESS_REPLY] * 200, [long_class], instructions="Go.", **settings)
    assert rollout.outcome.step_count == steps


def test_a_score_outside_its_range_stops_the_run(run_scripted):
    with pytest.raises(TrainingError, match="from 0 to 1, not 100"):
        run_scripted([DONE_REPLY], [type("Percent", (TwoButtons,), {"score": lambda _: 100})])


def test_pending_episode_replaces_a_finished_one(run_scripted):
    one_step_class, batches = type("OneStepButtons", (TwoButtons,), {"max_steps": 1}), []
    run_scripted(
        [PRESS_REPLY, PRESS_REPLY, DONE_REPLY],
        [TwoButtons, one_step_class, one_step_class, TwoButtons],
        parallel=2,
        batches=batches,
    )
    assert batches == [[0, 1], [0, 2], [0, 3], [3], [3]]


def test_environment_waiting_for_a_device_does_not_block_its_owner(run_scripted, monkeypatch):
    monkeypatch.setattr("atmem_trainers.rl.rollouts._OPEN_TIMEOUT_SECONDS", 0.01)
    device, batches = threading.Lock(), []

    class PooledButtons(TwoButtons):
        def __init__(self, seed):
            assert device.acquire(timeout=30)
            super().__init__(seed)

        def close(self):
            device.release()

    rollouts = run_scripted([PRESS_REPLY, DONE_REPLY], [PooledButtons] * 3, batches=batches)
    assert [rollout.outcome.success for rollout in rollouts] == [1, 1, 1]
    assert sorted(batches) == [[0], [0], [1], [1], [2], [2]]


def test_an_environment_keeps_one_thread_and_is_closed_when_the_engine_fails(run_scripted):
    threads, environments = [], []

    class ThreadRecordingButtons(TwoButtons):
        def __getattribute__(self, name):
            if name in ("observe", "act", "close"):
                threads.append((id(self), threading.get_ident()))
                environments.append(self)
            return super().__getattribute__(name)

    with pytest.raises(StopIteration):
        run_scripted([PRESS_REPLY], [ThreadRecordingButtons] * 3)
    assert len(set(threads)) == 3
    assert all(environment.closed for environment in environments)


def test_a_long_episode_counts_once_in_its_group():
    outcomes = [
        EpisodeOutcome(0, True, success=1, step_count=90, active_step_count=45),
        EpisodeOutcome(0, False, success=0, step_count=1),
        EpisodeOutcome(1, True, success=1, step_count=2, active_step_count=2),
        EpisodeOutcome(1, False, success=1, step_count=50),
    ]
    assert compute_advantages(outcomes, ObjectiveConfig()) == pytest.approx([1, -1, -1, 1])


def test_environments_that_ignore_their_seed_are_rejected():
    outcomes = [EpisodeOutcome(0, True, goal=goal, step_count=1) for goal in ("pay Ann", "pay Bob")]
    with pytest.raises(TrainingError, match="'pay Ann' and 'pay Bob'"):
        compute_advantages(outcomes, ObjectiveConfig())
