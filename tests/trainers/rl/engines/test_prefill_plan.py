import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from atmem_trainers.rl.engines.prefill_plan import plan_prefill

# Runs of 32 tokens, so that every shared prefix is long enough to copy.
prompts = st.lists(st.sampled_from([-7, 1, 256]), max_size=5).map(
    lambda runs: np.repeat(np.array(runs, np.int64), 32)
)
keys_by_slot = st.dictionaries(st.integers(0, 9), prompts)


@settings(derandomize=True, deadline=None, max_examples=200)
@given(keys_by_slot, keys_by_slot)
def test_plan_fills_every_slot_and_computes_no_token_twice(prompt_keys, cached_keys):
    content = {
        slot: cached_keys[slot].tolist() if slot in cached_keys else [] for slot in prompt_keys
    }
    computed = []
    for prefills in plan_prefill(prompt_keys, cached_keys):
        for prefill in prefills:
            copied = (
                content[prefill.source.slot][prefill.retained_length : prefill.start]
                if prefill.source
                else []
            )
            content[prefill.slot] = content[prefill.slot][: prefill.retained_length] + copied
        for prefill in prefills:
            keys = prompt_keys[prefill.slot].tolist()
            content[prefill.slot] += keys[prefill.start :]
            computed += [tuple(keys[: end + 1]) for end in range(prefill.start, len(keys), 32)]
    assert content == {slot: keys.tolist() for slot, keys in prompt_keys.items()}
    assert len(computed) == len(set(computed))


def test_equal_prompts_need_only_two_rounds():
    rounds = plan_prefill(dict.fromkeys(range(16), np.arange(100)), {})
    assert [len(prefills) for prefills in rounds] == [1, 15]
