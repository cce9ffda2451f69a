"""Sort a model's layers by what they keep. A pool has blocks of its own for each kind."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from kvgpt.cache.four_bits import WHOLE_TOKENS, Int4Cache
from kvgpt.cache.precision import Precision
from kvgpt.model import GPT, Attention, State, keepers


@dataclass(frozen=True)
class Kind:
    block_size: int  # slots
    block_bytes: int = 1
    capacity: int = 0  # the most slots that a sequence takes; 0 is one for every token
    slots: Sequence[int] = ()  # with a capacity, the slot of each position
    stores: tuple[int, ...] = ()  # their places in the list that `stores` gives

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


class Store(NamedTuple):
    """Buffers that have their slots in common."""

    layer: int  # its place in a KVCache
    rule: Attention | State
    one_slot: list[Tensor]  # on the meta device


def stores(model: GPT, bits: int) -> list[Store]:
    """One for each layer of a cache, and then one for each 4-bit layer's whole tokens."""
    layers = Precision(bits).new_cache(model, 1, 1, device="meta").layers
    found = [
        (place, keeper, getattr(layer, "inner", layer))
        for place, (keeper, layer) in enumerate(zip(keepers(model), layers, strict=True))
    ]
    found += [(i, WHOLE_TOKENS, x.whole) for i, x in enumerate(layers) if isinstance(x, Int4Cache)]
    return [Store(place, rule, [x[:, :, :1] for x in it.buffers]) for place, rule, it in found]


def sort_into_kinds(model: GPT, longest: int, block_size: int, bits: int = 0) -> list[Kind]:
    """For texts of up to `longest` tokens."""
    all_stores = stores(model, bits)
    groups: dict[tuple[bool, int, tuple[int, ...]], list[int]] = {}
    for place, store in enumerate(all_stores):
        if store.one_slot:
            key = isinstance(store.rule, State), *_slot_rule(store.rule, longest)
            groups.setdefault(key, []).append(place)

    kinds = []
    for (is_state, capacity, slots), places in groups.items():
        size = block_size
        slot_bytes = sum(x.nbytes for place in places for x in all_stores[place].one_slot)
        if is_state:  # one block holds both its slots
            size = capacity
        elif capacity:  # smaller blocks, if they then fit the ring more closely
            size = math.ceil(capacity / math.ceil(capacity / block_size))
        kinds.append(Kind(size, size * slot_bytes, capacity, slots, tuple(places)))
    return kinds
