"""Compares the decoding kernels with plain attention. Run it with TRITON_INTERPRET=1."""

import torch
from torch.nn.functional import scaled_dot_product_attention
from torch.testing import assert_close

from atmem_trainers.rl.engines.decode_attention import store_and_attend

SLOT_LENGTH, SCALE = 600, 0.3
# No cached key, fewer keys than splits, and several blocks in a split. Slots are out of order.
lengths, starts = torch.tensor([1, 66, 590]), torch.tensor([2, 0, 1]) * SLOT_LENGTH
write_indices = starts + lengths - 1
torch.manual_seed(0)
# The head size is not a power of 2, and the inputs are strided as in a fused layer.
query, key, value = torch.randn(3, 10, 24).split([6, 2, 2], 1)
cache = torch.full((2, 3 * SLOT_LENGTH, 2, 24), torch.nan)
for start, write_index in zip(starts, write_indices, strict=True):
    cache[:, start:write_index].normal_()
expected_cache = cache.clone()
expected_cache[:, write_indices] = torch.stack([key, value])

output = store_and_attend(
    query, key, value, cache, write_indices, starts.int(), lengths.int(), SCALE
)

assert_close(cache, expected_cache, equal_nan=True)
for slot, (start, write_index) in enumerate(zip(starts, write_indices, strict=True)):
    keys, values = expected_cache[:, start : write_index + 1].transpose(1, 2)
    expected = scaled_dot_product_attention(
        query[slot, :, None], keys, values, scale=SCALE, enable_gqa=True
    )
    assert_close(output[slot], expected[:, 0])
