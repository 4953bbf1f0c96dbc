"""Shuffled training batches whose samples still share prefixes."""

from collections.abc import Sequence

import numpy as np

from atmem_trainers import distributed
from atmem_trainers.data.samples import Sample


def build_batches(
    episodes: Sequence[Sequence[Sample]], batch_size: int, run_length: int, seed: Sequence[int]
) -> list[list[Sample]]:
    """Split one epoch into batches.

    Args:
        episodes: The samples of each episode, in order.
        batch_size: The number of samples in each batch except the last.
        run_length: The number of consecutive steps that the shuffle keeps together. They share a
            goal and a history.
        seed: The seed of the shuffle.
    """
    runs = [
        episode[start : start + run_length]
        for episode in episodes
        for start in range(0, len(episode), run_length)
    ]
    order = np.random.default_rng(seed).permutation(len(runs))
    samples = [sample for run_index in order for sample in runs[run_index]]
    return [samples[start : start + batch_size] for start in range(0, len(samples), batch_size)]


def get_rank_shard(samples: Sequence[Sample]) -> list[Sample]:
    """Return this rank's contiguous part of `samples`. All parts have similar token counts."""
    lengths = np.array([len(sample) for sample in samples])
    midpoints = lengths.cumsum() - lengths / 2
    owner_ranks = midpoints * distributed.get_world_size() // max(1, lengths.sum())
    return [
        samples[index] for index in np.flatnonzero(owner_ranks == distributed.get_rank()).tolist()
    ]
