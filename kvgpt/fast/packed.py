"""Keys and values as a cache stores them, for kernels that need no dense copy."""

import math
from collections.abc import Callable, Iterator
from itertools import product
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from kvgpt import model
from kvgpt.cache.parts import Coded
from kvgpt.common.deferred import Deferred, real
from kvgpt.common.device import scratch_budget


class Packed(NamedTuple):
    """Stands for data[table] * scales[table], of shape (B, KV, S, D).

    Only for the decode kernels, data may be uint8, which is then two 4-bit numbers to a byte.
    """

    data: Tensor
    scales: Tensor | None = None
    table: Tensor | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        slots = self.data.shape[:-1] if self.table is None else self.table.shape
        return *slots, self.width

    @property
    def width(self) -> int:
        return self.data.shape[-1] * (2 if self.data.dtype == torch.uint8 else 1)

    @property
    def dtype(self) -> torch.dtype:
        return (self.data if self.scales is None else self.scales).dtype

    @property
    def copied_bytes(self) -> int:
        """What `expanded` allocates."""
        gathered = 0 if self.table is None else self.data.itemsize
        scaled = 0 if self.scales is None else self.scales.itemsize
        return math.prod(self.shape) * (gathered + scaled)

    def fits_the_kernels(self) -> bool:
        if len(self.shape) != 4:
            return False
        one_for_each_vector = (*self.data.shape[:-1], 1)
        if self.scales is None:
            return True
        return self.data.dtype == torch.int8 and self.scales.shape == one_for_each_vector

    def part(self, index: tuple[slice, ...]) -> "Packed":
        """Some rows, some heads of them, and perhaps some of their slots."""
        if self.table is not None:
            return self._replace(table=self.table[index])
        return Packed(self.data[index], None if self.scales is None else self.scales[index])

    def gathered(self) -> "Packed":
        if self.table is None:
            return self
        scales = None if self.scales is None else F.embedding(self.table, self.scales)
        return Packed(F.embedding(self.table, self.data), scales)

    def expanded(self) -> Tensor:
        data, scales, _ = self.gathered()
        return data if scales is None else (data * scales).contiguous()


class Unexpanded(Deferred):
    """What a paged or 8-bit cache hands to attention."""

    packed: Packed

    @classmethod
    def standing_for(cls, packed: Packed) -> "Unexpanded":
        self = cls.of(packed.expanded, packed.shape, packed.dtype, packed.data.device)
        self.packed = packed
        return self


def as_stored(x: Tensor | Packed) -> Packed:
    if isinstance(x, Packed):
        return x
    if isinstance(x, Unexpanded) and x.dense is None:  # once expanded, it may have been changed
        return x.packed
    return Packed(real(x))


def coded_as_stored(coded: Coded, stored: Callable[[Tensor], Packed] = as_stored) -> Packed:
    """If its data and scales are paged, they share one table."""
    if coded.scales is None:
        return stored(coded.data)
    data, scales = stored(coded.data), stored(coded.scales)
    numbers = data.data.view(torch.uint8) if coded.four_bits else data.data
    return Packed(numbers, scales.data, data.table)


def in_parts(
    attend: Callable[..., Tensor], q: Tensor, k: Packed, v: Packed, *masks: Tensor | None
) -> Tensor:
    """attend(q, k, v, *masks) on so few rows and heads at a time that their copies are small."""
    B, KV = q.shape[:2]
    per_head = (k.copied_bytes + v.copied_bytes) // (B * KV)
    heads = max(1, scratch_budget(q.device) // max(1, per_head))
    if heads >= B * KV or not k.shape[:2] == v.shape[:2] == (B, KV):
        return attend(q, k, v, *masks)
    rows = max(1, heads // KV)
    out = q.new_empty(*q.shape[:3], v.shape[-1])
    for row, head in product(range(0, B, rows), range(0, KV, heads)):
        index = slice(row, row + rows), slice(head, head + heads)
        parts = (_mask_part(mask, index) for mask in masks)
        out[index] = attend(q[index], k.part(index), v.part(index), *parts)
    return out


def _mask_part(mask: Tensor | None, index: tuple[slice, slice]) -> Tensor | None:
    """An axis that the mask lacks, or has once, serves every row or head."""
    if mask is None:
        return None
    mask = mask[(None,) * (4 - mask.ndim)]
    return mask[tuple(x if n > 1 else slice(None) for x, n in zip(index, mask.shape, strict=False))]


def expand_both(k: Packed, v: Packed) -> tuple[Tensor, Tensor]:
    """A variant may use one stream as both, which then takes one copy."""
    keys = k.expanded()
    return keys, keys if k is v else v.expanded()


def plain_attention(
    q: Tensor,
    k: Tensor | Packed,
    v: Tensor | Packed,
    mask: Tensor,
    scale: float | None = None,
    cap: float | None = None,
    sink: Tensor | None = None,
) -> Tensor:
    """What the kernels compute, on keys and values in either form. scores.py has the last two."""
    keys, values = (x.to(q.dtype) for x in expand_both(as_stored(k), as_stored(v)))
    if cap is None and sink is None:
        return F.scaled_dot_product_attention(q, keys, values, mask, scale=scale)
    scores = model.score(q, keys, scale)
    scores = scores if cap is None else cap * scores.tanh()
    scores = scores if sink is None else torch.cat([scores, sink], dim=-1)
    out: Tensor = model.average(scores, values, mask)
    return out


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item)
