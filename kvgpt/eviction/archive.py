"""The tokens that outlasted a cut. Each row has one list of them, for all its layers and heads.

A head takes only as much of the list as it kept, so the memory of the others is really gone.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from kvgpt.cache.nibbles import pack
from kvgpt.cache.parts import Coded, Spans, gathered
from kvgpt.cache.precision import Precision
from kvgpt.model import Int8Cache, LayerCache


class Entries(NamedTuple):
    """Some tokens of some heads, end to end."""

    tensors: list[Tensor]  # positions (N,), scores (N,), each stream (N, width), any scales (N, 1)
    counts: Tensor  # (layers, KV)


class _Catcher(LayerCache):
    def update(self, pos: Tensor, *new: Tensor) -> tuple[list[Tensor], Tensor]:
        self.buffers = list(new)
        return list(new), pos


def encode(
    streams: list[Tensor], precision: Precision, place: int, dtype: torch.dtype
) -> list[Tensor]:
    """One layer's streams, (1, KV, S, D), as its cache would store them: numbers, then scales."""
    if precision.bits == 4:
        pairs = zip(precision.bases[place], streams, strict=True)
        data, scales = zip(*(pack(basis.enter(x), dtype) for basis, x in pairs), strict=True)
        return [*data, *scales]
    if precision.bits == 8:
        Int8Cache(caught := _Catcher([])).update(streams[0], *streams)
        return [x.to(dtype) if x.is_floating_point() else x for x in caught.buffers]
    return [x.to(dtype) for x in streams]


class Archive:
    def __init__(
        self, like: list[Tensor], bits: int, layers: int, rows: int, tokens: int, longest: int
    ) -> None:
        """Room for `tokens` in each head, on average. `like` are one layer's buffers."""
        heads, device = like[0].shape[1], like[0].device
        self.capacity = tokens * layers * heads  # entries in each row
        size = max(1, rows * self.capacity)
        self.tensors = [
            torch.zeros(size, dtype=torch.int32, device=device),
            torch.zeros(size, dtype=torch.bfloat16, device=device),
            *(x.new_zeros(size, x.shape[3]) for x in like),
        ]
        self.bounds = torch.zeros(layers, rows, heads, 2, dtype=torch.int64, device=device)
        self.used = [0] * rows
        self.longest = max(1, min(longest, self.capacity))

        stored = self.tensors[2:]
        count = len(stored) // 2 if bits else len(stored)
        self.streams = [
            Coded(stored[i], stored[count + i] if bits else None, bits == 4) for i in range(count)
        ]

    @property
    def entry_bytes(self) -> int:
        return sum(x[0].nbytes for x in self.tensors)

    def spans(self, layer: int, rows: slice = slice(None)) -> Spans:
        return Spans(self.bounds[layer, rows], self.longest)

    def put(self, row: int, entries: Entries) -> None:
        start, counts = row * self.capacity, entries.counts
        self.used[row] = len(entries.tensors[0])
        for own, given in zip(self.tensors, entries.tensors, strict=True):
            own[start : start + len(given)] = given
        ends = start + counts.flatten().cumsum(0).view_as(counts)
        self.bounds[:, row] = torch.stack([(ends - counts) * (counts > 0), counts], dim=-1)

    def get(self, row: int) -> Entries:
        start = row * self.capacity
        tensors = [x[start : start + self.used[row]] for x in self.tensors]
        return Entries(tensors, self.bounds[:, row, :, 1])

    def clear(self, row: int) -> None:
        self.used[row] = 0
        self.bounds[:, row] = 0

    def padded(self, layer: int, row: int) -> tuple[Tensor, Tensor, Tensor]:
        """For each head, (KV, S): where its entries are, their positions and their scores."""
        spans = self.spans(layer, slice(row, row + 1))
        longest = min(self.longest, max(0, int(spans.bounds[..., 1].max())))
        index, real = (x[0] for x in spans._replace(longest=longest).padded())
        positions, scores = self.tensors[0][index].long(), self.tensors[1][index].float()
        return index, positions.where(real, -1), scores

    def decoded(self, index: Tensor) -> list[Tensor]:
        """Those entries' streams, (1, KV, S, D) in fp32, still in the basis that they have here."""
        return [gathered(x, index[None]).decoded(torch.float32) for x in self.streams]
