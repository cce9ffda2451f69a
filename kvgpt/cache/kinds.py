"""Sort a model's layers by what they keep. A pool has blocks of its own for each kind."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from kvgpt.model import GPT, Attention, KVCache, State, keepers


@dataclass(frozen=True)
class Kind:
    block_size: int  # slots
    block_bytes: int = 1
    capacity: int = 0  # the most slots that a sequence takes; 0 is one for every token
    slots: Sequence[int] = ()  # with a capacity, the slot of each position
    layers: tuple[int, ...] = ()  # their places in a KVCache

    def held(self, tokens: int) -> int:
        return min(tokens, self.capacity or tokens)

    def blocks_for(self, tokens: int) -> int:
        return -(-self.held(tokens) // self.block_size)

    def block_of(self, position: int) -> int:
        """Which of a sequence's blocks this token is written to."""
        return (self.slots[position] if self.capacity else position) // self.block_size


def _slot_rule(keeper: Attention | State, longest: int) -> tuple[int, tuple[int, ...]]:
    """Its capacity, and each position's slot. A window that no text fills needs no ring."""
    if isinstance(keeper, State):
        return 2, (0, 1) * (longest // 2 + 1)
    if not 0 < keeper.window < longest:
        return 0, ()
    return keeper.window, tuple(keeper.slot(torch.arange(longest, device="cpu")).tolist())


def sort_into_kinds(model: GPT, longest: int, block_size: int, int8: bool = False) -> list[Kind]:
    """For texts of up to `longest` tokens."""
    one_token = model.new_cache(1, 1, int8=int8, device="meta").layers
    groups: dict[tuple[bool, int, tuple[int, ...]], list[int]] = {}
    for place, keeper in enumerate(keepers(model)):
        if one_token[place].buffers:
            key = isinstance(keeper, State), *_slot_rule(keeper, longest)
            groups.setdefault(key, []).append(place)

    kinds = []
    for (is_state, capacity, slots), places in groups.items():
        size, stored = block_size, KVCache([one_token[place] for place in places]).nbytes
        if is_state:  # one block holds both its slots
            size = capacity
        elif capacity:  # smaller blocks, if they then fit the ring more closely
            size = math.ceil(capacity / math.ceil(capacity / block_size))
        block_bytes = stored if is_state else size * stored
        kinds.append(Kind(size, block_bytes, capacity, slots, tuple(places)))
    return kinds
