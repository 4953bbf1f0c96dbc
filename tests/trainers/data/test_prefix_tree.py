from unittest.mock import patch

import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from atmem_trainers.data import prefix_tree
from atmem_trainers.data.prefix_tree import pack_samples, pack_with_shared_prefixes
from atmem_trainers.data.samples import Sample
from atmem_trainers.modeling.attention import AttentionPaths, compute_tree_attention

ROWS = st.lists(st.lists(st.sampled_from([1, 2, 256]), min_size=2, max_size=7), min_size=1)


def create_sample(tokens):
    return Sample(np.array(tokens), np.zeros(len(tokens), np.uint8), (), 1)


@settings(max_examples=100, derandomize=True, deadline=None)
@given(ROWS, st.integers(1, 30), st.booleans())
def test_every_sample_can_be_read_back_from_packs_that_fit(rows, size, tree):
    packs = list(pack_samples([create_sample(row) for row in rows], size, tree=tree))
    assert sorted(index for pack in packs for index in pack.indices) == list(range(len(rows)))
    for pack in packs:
        assert len(pack.tokens) <= size or len(pack.branches) == 1
        assert pack.predictions[1].tolist() == [t for i in pack.indices for t in rows[i][1:]]
        for index, path in zip(pack.indices, pack.paths, strict=True):
            assert pack.tokens[path].tolist() == rows[index][:-1]
            assert pack.positions[0, path].tolist() == list(range(len(path)))


@settings(max_examples=100, derandomize=True, deadline=None)
@given(ROWS)
def test_each_distinct_prefix_is_computed_once(rows):
    (pack,) = pack_samples([create_sample(row) for row in rows], 10_000)
    assert len(pack.tokens) == len({tuple(row[:n]) for row in rows for n in range(1, len(row))})


@settings(max_examples=100, derandomize=True, deadline=None)
@given(ROWS, st.integers(1, 12), st.integers(1, 3))
def test_shared_prefixes_and_packs_reconstruct_every_sample(rows, size, min_prefix_length):
    samples = [Sample(np.array(row), np.zeros(len(row)), (), len(row) - 1) for row in rows]
    with patch.object(prefix_tree, "_MIN_SHARED_PREFIX_LENGTH", min_prefix_length):
        packs = pack_with_shared_prefixes(samples, size)
    assert sorted(index for pack in packs for index in pack.indices) == list(range(len(rows)))
    cached_tokens = []
    for pack in packs:
        assert len(pack.tokens) <= size or len(pack.branches) == 1
        for part in (*pack.shared_prefixes, pack):
            cached_tokens[part.start :] = part.tokens.tolist()
        for index, path in zip(pack.indices, pack.paths, strict=True):
            assert [cached_tokens[token_index] for token_index in path] == rows[index][:-1]
        assert pack.tokens[pack.predictions[0]].tolist() == [rows[i][-2] for i in pack.indices]


def test_long_shared_prefix_is_computed_once_for_any_pack_size():
    rows = [[0] * 100 + [goal] * 70 + [step] * 10 for goal in (1, 2) for step in (3, 4, 5)]
    packs = pack_with_shared_prefixes(
        [Sample(np.array(row), np.zeros(180), (), 175) for row in rows], 1
    )
    computed = sum(len(part.tokens) for pack in packs for part in (*pack.shared_prefixes, pack))
    assert computed == 100 + 2 * 70 + 6 * 9


def test_attention_costs_in_proportion_to_the_number_of_branches():
    def count_flops(branch_count):
        rows = [[0] * 10 + [branch + 1] * 11 for branch in range(branch_count)]
        (pack,) = pack_samples([create_sample(row) for row in rows], 10_000)
        x = torch.randn(1, 1, len(pack.tokens), 4)
        with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
            compute_tree_attention(
                None, x, x, x, None, scaling=1.0, paths=AttentionPaths.from_pack(pack, x)
            )
        return counter.get_total_flops()

    assert count_flops(40) - count_flops(30) == count_flops(20) - count_flops(10) > 0


def test_packs_are_filled_evenly():
    packs = pack_samples([create_sample([first, 0, 0]) for first in range(8)], 14)
    assert [len(pack.tokens) for pack in packs] == [8, 8]
