"""A realistic workload for a model with random weights, which cannot write valid replies.

The engine samples as many tokens as the scripted reply has, and the scripted reply then replaces
them. Prompts, screens and reply lengths are therefore those of real episodes, and equal for every
engine.
"""

import random
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial

from atmem_datascope.environment import open_environment
from atmem_datascope.reference import open_policy
from atmem_sdk import Memory
from atmem_sdk.agent import (
    Action,
    EpisodeSettings,
    Trajectory,
    run_episode,
    write_reply,
)
from atmem_trainers.rl.engines.protocol import (
    Completion,
    GenerateFunction,
    GenerationRequest,
    RolloutEngine,
)
from atmem_trainers.rl.rollouts import EpisodePlan
from atmem_trainers.training.learner import Learner

ENVIRONMENT_NAMES = (
    "SmsAgentPhoneToMarkorTxt:V1",
    "FilesWorkMergeToMarkorCsv:V1",
    "MarkorTaskAssignmentDistribute:V1",
    "SmsWorkoutPlaylistRetroMarkor:V1",
)
# Sampled episodes differ in wording and in step count. Identical scripts would share their whole
# history, and overstate the benefit of a prefix tree.
_FILLER_WORDS = (
    "so",
    "now",
    "next",
    "then",
    "well",
    "right",
    "here",
    "good",
    "fine",
    "again",
    "still",
)
_WAIT_REPLY = write_reply(None, "The screen may still be loading, so I wait.", Action("wait"))
_WAIT_PROBABILITY = 0.15


@cache
def run_reference_episode(
    name: str, seed: int, settings: EpisodeSettings, memory_on: bool
) -> Trajectory:
    """Return the reference policy's trajectory in the environment `name`."""
    environment = open_environment(name, seed=seed)
    with Memory(":memory:") as memory:
        task = memory.task("demonstration") if memory_on else None
        return run_episode(environment, open_policy(environment, settings), task, settings=settings)


def iter_workload_texts(names: Sequence[str] = ENVIRONMENT_NAMES) -> Iterator[str]:
    """Yield the text of the reference episodes in `names`, to train a tokenizer on."""
    yield " ".join([_WAIT_REPLY, *_FILLER_WORDS])
    for seed, name in enumerate(names):
        for memory_on in (True, False):
            for step in run_reference_episode(name, seed, EpisodeSettings(), memory_on).steps:
                yield from (message["content"] for message in step.prompt.messages())
                yield step.reply.text


def build_scripted_groups(
    names: Sequence[str], group_size: int, settings: EpisodeSettings
) -> tuple[list[EpisodePlan], list[list[str]]]:
    """Return the plans of one group per environment, and each episode's scripted replies."""
    plans: list[EpisodePlan] = []
    scripts = []
    for group, name in enumerate(names):
        open_world = partial(open_environment, name, seed=group)
        for member in range(group_size):
            plans.append(
                EpisodePlan(group, open_world, memory_on=member < group_size // 2, seed=len(plans))
            )
            steps = run_reference_episode(name, group, settings, plans[-1].memory_on).steps
            scripts.append(
                _randomize_replies([step.reply.text for step in steps], random.Random(len(plans)))
            )
    return plans, scripts


def _randomize_replies(replies: list[str], generator: random.Random) -> list[str]:
    randomized = []
    for reply in replies:
        for text in [_WAIT_REPLY, reply] if generator.random() < _WAIT_PROBABILITY else [reply]:
            filler = " ".join(generator.sample(_FILLER_WORDS, generator.randint(2, 8)))
            randomized.append(text.replace("Reason: ", f"Reason: {filler}: ", 1))
    return randomized


@dataclass(frozen=True)
class ScriptedEngine:
    """Makes `engine` sample as many tokens as each scripted reply has, and returns the script."""

    engine: RolloutEngine
    scripts: Sequence[Sequence[str]]

    @contextmanager
    def serve_weights(self, learner: Learner) -> Iterator[GenerateFunction]:
        encoder, step_counts = learner.model.encoder, Counter[int]()

        def generate_scripted(requests: Sequence[GenerationRequest]) -> list[Completion]:
            replies = []
            for request in requests:
                text = self.scripts[request.episode_index][step_counts[request.episode_index]]
                step_counts[request.episode_index] += 1
                replies.append(
                    encoder.append_reply_text(request.prompt, text).reply_tokens.tolist()
                )
            sized_requests = [
                replace(request, max_tokens=len(tokens))
                for request, tokens in zip(requests, replies, strict=True)
            ]
            return [
                # A random model can draw a stop token, and then has too few logprobs.
                Completion(
                    tokens,
                    (completion.logprobs * len(tokens))[: len(tokens)],
                    completion.cached_tokens,
                )
                for tokens, completion in zip(replies, generate(sized_requests), strict=True)
            ]

        with self.engine.serve_weights(learner) as generate:
            yield generate_scripted
