"""Planning of a batch's prefill, so that each shared token is computed once."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from atmem_trainers.data.samples import TokenArray, get_common_prefix_length

# Copying can require another forward pass, which costs more than a few tokens.
_MIN_COPY_LENGTH = 32


@dataclass(frozen=True)
class SlotPrefill:
    """The prefill of one slot.

    The slot keeps `retained_length` tokens, copies from `source` up to `start`, and computes the
    remaining tokens.
    """

    slot: int
    retained_length: int
    start: int
    source: "SlotPrefill | None" = None
    round_index: int = 0


def plan_prefill(
    prompt_keys: Mapping[int, TokenArray], cached_keys: Mapping[int, TokenArray]
) -> list[list[SlotPrefill]]:
    """Return the prefills by round. In each round, copy in order, then compute in any order.

    Args:
        prompt_keys: The prefix keys that each slot must contain.
        cached_keys: The prefix keys that each slot contains now.
    """
    rounds: dict[int, list[SlotPrefill]] = defaultdict(list)
    previous: SlotPrefill | None = None
    # After sorting, a prompt shares its longest prefix with its immediate predecessor.
    for slot in sorted(prompt_keys, key=lambda slot: prompt_keys[slot].tobytes()):
        retained_length = (
            get_common_prefix_length(prompt_keys[slot], cached_keys[slot])
            if slot in cached_keys
            else 0
        )
        common_length = (
            get_common_prefix_length(prompt_keys[slot], prompt_keys[previous.slot])
            if previous
            else 0
        )
        if previous and common_length - retained_length >= _MIN_COPY_LENGTH:
            source = previous
            while source.source and source.start >= common_length:
                source = source.source
            previous = SlotPrefill(
                slot,
                retained_length,
                common_length,
                source,
                source.round_index + (source.start < common_length),
            )
        else:
            previous = SlotPrefill(slot, retained_length, retained_length)
        rounds[previous.round_index].append(previous)
    return [rounds[round_index] for round_index in sorted(rounds)]
