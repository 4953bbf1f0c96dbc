"""Packing of samples into prefix trees, so that a shared token is computed once.

After sorting by prefix keys, no earlier sample shares a longer prefix with a sample than its
predecessor does. The remaining tokens are the sample's branch, and a pack is a concatenation of
branches.

`pack_samples` puts the full path of each sample in its pack. `pack_with_shared_prefixes` computes a
common prompt prefix in a separate pass, whose backward pass runs after those of all dependent
packs.
"""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from atmem_trainers.data.samples import ImageSpan, Sample, TokenArray, get_common_prefix_length

# Attention gathers keys and values along each sample's whole path. This bounds that copy.
_PATH_TOKENS_PER_PACKED_TOKEN = 8
# A shorter prefix saves less than its separate pass costs.
_MIN_SHARED_PREFIX_LENGTH = 64


@dataclass(frozen=True)
class TreeBranch:
    """The tokens from `start` to `end` of sample number `index`. Earlier tokens are shared."""

    index: int
    sample: Sample
    start: int
    end: int

    def __len__(self) -> int:
        return self.end - self.start


@dataclass(frozen=True)
class SamplePack:
    """The input of one forward pass, and the shared prefixes to compute immediately before it."""

    branches: tuple[TreeBranch, ...]
    shared_prefixes: tuple["SamplePack", ...] = ()

    @property
    def start(self) -> int:
        """The number of leading tokens of every path that are in shared prefixes."""
        return self.branches[0].start

    @property
    def end(self) -> int:
        return self.start + sum(map(len, self.branches))

    @property
    def indices(self) -> list[int]:
        return [branch.index for branch in self.branches]

    @property
    def tokens(self) -> TokenArray:
        return np.concatenate(
            [branch.sample.tokens[branch.start : branch.end] for branch in self.branches]
        )

    @property
    def positions(self) -> TokenArray:
        return np.hstack(
            [branch.sample.positions[:, branch.start : branch.end] for branch in self.branches]
        )

    @property
    def images(self) -> list[ImageSpan]:
        return [
            image
            for branch in self.branches
            for image in branch.sample.images
            if branch.start <= image.start < branch.end
        ]

    @cached_property
    def paths(self) -> list[TokenArray]:
        """For each sample, its tokens' indices in the shared prefixes followed by the pack."""
        paths, path, token_count = [], np.arange(self.start), self.start
        for branch in self.branches:
            path = np.concatenate([path[: branch.start], token_count + np.arange(len(branch))])
            paths.append(path)
            token_count += len(branch)
        return paths

    @property
    def predictions(self) -> TokenArray:
        """For each reply token in order: the row of the pack that predicts it, and its ID."""
        pairs = zip(self.branches, self.paths, strict=True)
        return np.hstack(
            [
                [path[branch.sample.prompt_length - 1 :] - self.start, branch.sample.reply_tokens]
                for branch, path in pairs
            ]
        )


def pack_samples(
    samples: Sequence[Sample], max_tokens: int, *, tree: bool = True
) -> list[SamplePack]:
    """Return the fewest evenly filled packs of at most `max_tokens` computed tokens.

    A longer sample gets its own pack. If `tree` is false, samples share no tokens.
    """
    split_into_packs = partial(
        _split_branches, _build_branches(samples, tree), max_tokens * _PATH_TOKENS_PER_PACKED_TOKEN
    )
    min_pack_count = len(split_into_packs(max_tokens))
    return split_into_packs(
        bisect_left(
            range(max_tokens),
            True,
            key=lambda token_limit: len(split_into_packs(token_limit)) <= min_pack_count,
        )
    )


def pack_with_shared_prefixes(samples: Sequence[Sample], max_tokens: int) -> list[SamplePack]:
    """Return packs of one sample or at most `max_tokens` tokens, in depth-first order."""
    packs: list[SamplePack] = []
    shared_prefixes: list[SamplePack] = []
    subtrees = [(_build_branches(samples, tree=True), 0)] if samples else []
    while subtrees:
        branches, start = subtrees.pop()
        first, *rest = branches
        pack = SamplePack((replace(first, start=start), *rest), tuple(shared_prefixes))
        if not rest or pack.end - start <= max_tokens:
            packs.append(pack)
            shared_prefixes.clear()
            continue
        fork_index = min(range(1, len(branches)), key=partial(_get_fork_sort_key, branches))
        # A shared prefix predicts no reply token, so a sample's loss is in one pack.
        common_length = min(
            branches[fork_index].start, *(branch.sample.prompt_length - 1 for branch in branches)
        )
        if common_length - start >= _MIN_SHARED_PREFIX_LENGTH:
            shared_prefixes.append(SamplePack((replace(first, start=start, end=common_length),)))
            subtrees.append((branches, common_length))
        else:
            subtrees += [(branches[fork_index:], start), (branches[:fork_index], start)]
    return packs


def _get_fork_sort_key(branches: Sequence[TreeBranch], index: int) -> tuple[int, int]:
    """Order forks by depth, and then by how evenly they split `branches`."""
    return branches[index].start, abs(2 * index - len(branches))


def _build_branches(samples: Sequence[Sample], tree: bool) -> list[TreeBranch]:
    # A sample's last token is only ever a target, so it is not computed.
    keys = [sample.prefix_keys[:-1] for sample in samples]
    branches: list[TreeBranch] = []
    for index in sorted(range(len(samples)), key=lambda index: keys[index].tobytes()):
        start = (
            get_common_prefix_length(keys[branches[-1].index], keys[index])
            if branches and tree
            else 0
        )
        branches.append(TreeBranch(index, samples[index], start, len(keys[index])))
    return branches


def _split_branches(
    branches: Sequence[TreeBranch], max_path_tokens: int, max_tokens: int
) -> list[SamplePack]:
    packs: list[list[TreeBranch]] = []
    computed_tokens = path_tokens = 0
    for branch in branches:
        computed_tokens, path_tokens = computed_tokens + len(branch), path_tokens + branch.end
        if packs and computed_tokens <= max_tokens and path_tokens <= max_path_tokens:
            packs[-1].append(branch)
        else:
            packs.append([replace(branch, start=0)])
            computed_tokens = path_tokens = branch.end
    return [SamplePack(tuple(pack)) for pack in packs]
