"""The interface between the training loop and a rollout engine."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Protocol

from atmem_trainers.data.samples import Sample
from atmem_trainers.training.learner import Learner


@dataclass(frozen=True)
class GenerationRequest:
    """One step's prompt. Engines use `episode_index` to find the episode's cached prefix."""

    episode_index: int
    prompt: Sample
    seed: int
    max_tokens: int


@dataclass(frozen=True)
class Completion:
    """The sampled tokens, including the stop token, and their logprobs at sampling time."""

    tokens: list[int]
    logprobs: list[float]
    cached_tokens: int = 0


GenerateFunction = Callable[[Sequence[GenerationRequest]], list[Completion]]


class RolloutEngine(Protocol):
    """Samples replies at one temperature, and never a vision placeholder."""

    def serve_weights(self, learner: Learner) -> AbstractContextManager[GenerateFunction]:
        """Yield a function that samples from the current weights of `learner`, with empty caches.

        This is the only way to sample, so no rollout can precede a weight synchronization. Every
        process must enter the context together.
        """
