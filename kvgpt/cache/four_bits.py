"""A 4-bit cache. Attention leans hardest on the first and latest tokens, so those stay whole.

Every token is stored both ways: rounded, in an ordinary cache, and whole, in a small ring. Each
query reads one copy of each key. Which one depends only on their positions, so prefill and decode
give the same results.
"""

from functools import partial
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor

from kvgpt.cache.basis import Basis
from kvgpt.cache.layout import FIRST_WHOLE, LATEST_WHOLE
from kvgpt.cache.nibbles import pack
from kvgpt.cache.parts import Coded, Contents, Part
from kvgpt.model import Attention, LayerCache, RingCache
from kvgpt.variants.sinks import SinkAttention


class _WholeTokens:
    """That ring has the slot rule of attention sinks."""

    sinks, recent = FIRST_WHOLE, LATEST_WHOLE
    window = FIRST_WHOLE + LATEST_WHOLE
    slot, occupant = SinkAttention.slot, SinkAttention.occupant


WHOLE_TOKENS = cast(Attention, _WholeTokens())


class Int4Cache(LayerCache):
    def __init__(self, inner: LayerCache, whole: LayerCache, bases: list[Basis]) -> None:
        """`inner` has every stream's bytes, and then their scales."""
        super().__init__(inner.buffers + whole.buffers)
        self.inner, self.whole, self.bases = inner, whole, bases

    @property
    def length(self) -> int:
        return self.inner.length

    def view(self, length: int, rows: slice) -> LayerCache:
        return Int4Cache(self.inner.view(length, rows), self.whole.view(length, rows), self.bases)

    def positions(self, last: Tensor) -> Tensor:
        return self.inner.positions(last)

    def update(self, pos: Tensor, *new: Tensor) -> tuple[list[Tensor], Tensor]:
        count, dtype = len(new), self.whole.buffers[0].dtype
        moved = [basis.enter(x) for basis, x in zip(self.bases, new, strict=True)]
        data, scales = zip(*(pack(x, dtype) for x in moved), strict=True)
        stored, key_pos = self.inner.update(pos, *data, *scales)
        rounded = [Coded(stored[i], stored[count + i], four_bits=True) for i in range(count)]
        whole, whole_pos = self.whole.update(pos, *(x.to(dtype) for x in moved))

        # Where the whole tokens are among the rounded ones, which is what the mask is for.
        if isinstance(self.inner, RingCache):
            places = (key_pos[:, None, :] == whole_pos[:, :, None]).byte().argmax(dim=-1)
        else:
            places = whole_pos.clamp(min=0)
        present = (whole_pos >= 0) & (key_pos.gather(1, places) == whole_pos)

        def parts(k: int, v: int, mask: Tensor) -> list[Part]:
            mask = without_repeated_rows(mask)
            rows = (len(pos), *mask.shape[1:3])
            index = places[:, None, None, :].expand(*rows, -1)
            for_whole = mask.expand(*rows, -1).gather(-1, index)
            is_whole = partial(_is_whole, pos)
            return [
                Part(rounded[k], rounded[v], _only(mask, ~is_whole(key_pos))),
                Part(
                    Coded(whole[k]),
                    Coded(whole[v]),
                    _only(for_whole, is_whole(whole_pos) & present[:, None, None, :]),
                ),
            ]

        def dense(number: int) -> Tensor:
            kept = present & _is_whole(pos[:, -1:], whole_pos)[:, 0, 0]
            x = _overlaid(rounded[number], whole[number], places.where(kept, -1))
            return self.bases[number].leave(x).to(new[number].dtype)

        return Contents(parts, dense, self.bases).stand_ins(new, key_pos.shape[1]), key_pos

    def everything(self) -> list[Tensor]:
        """The streams in fp32, of a full cache with no window."""
        stored, count = self.inner.read(), len(self.bases)
        last = torch.full((1, 1), self.length - 1, device=stored[0].device)
        places = self.whole.positions(last)
        return [
            basis.leave(_overlaid(Coded(stored[i], stored[count + i], True), whole, places))
            for i, (basis, whole) in enumerate(zip(self.bases, self.whole.read(), strict=True))
        ]


def _overlaid(rounded: Coded, whole: Tensor, places: Tensor) -> Tensor:
    """With each whole vector in place of its rounded one, unless its place is -1."""
    x = F.pad(rounded.decoded(torch.float32), (0, 0, 1, 0))  # those go to a spare first slot
    index = (places + 1)[:, None, :, None].expand_as(whole)
    return x.scatter(2, index, whole.float())[:, :, 1:]


def _is_whole(pos: Tensor, key_pos: Tensor) -> Tensor:
    """For each query and key, (B, 1, T, S)."""
    query, key = pos[:, None, :, None], key_pos[:, None, None, :]
    return (key < FIRST_WHOLE) | (key > query - LATEST_WHOLE)


def without_repeated_rows(mask: Tensor) -> Tensor:
    """In a decode step, one row of the mask serves all of a group's queries."""
    return mask[:, :, :1] if mask.stride(2) == 0 else mask


def _only(mask: Tensor, allowed: Tensor) -> Tensor:
    """`allowed` has a row for each token, and the mask has those rows for each head of a group."""
    T = allowed.shape[2]
    if 1 < T < mask.shape[2]:
        allowed = allowed.repeat(1, 1, mask.shape[2] // T, 1)
    return mask & allowed if mask.dtype == torch.bool else mask.where(allowed, -torch.inf)
