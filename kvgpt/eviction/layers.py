"""A layer's cache in two parts: the tokens that were kept at a cut, and those that came since."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from kvgpt.cache.parts import Coded, Contents, InParts, Part, Spans, attend_to_parts
from kvgpt.model import LayerCache

Attend = Callable[[Tensor, list[Part], float | None], Tensor]


class OwnArithmeticError(NotImplementedError):
    """A cut cache has no one (B, KV, S, D) tensor to give."""


def _no_dense_copy(number: int) -> Tensor:
    raise OwnArithmeticError


class AfterThePast(LayerCache):
    """`inner` stores position p in slot p - shift. Every query also sees all that `past` gives."""

    def __init__(
        self,
        inner: LayerCache,
        shift: Tensor | int,
        past: Callable[[int, int], Part],  # from the numbers of two streams
        attend: Attend = attend_to_parts,
    ) -> None:
        super().__init__(inner.buffers)
        self.inner, self.shift, self.past, self.attend = inner, shift, past, attend

    def view(self, length: int, rows: slice) -> LayerCache:
        """For one row, whose shift is a number."""
        assert isinstance(self.shift, int)
        inner = self.inner.view(length - self.shift, rows)
        return AfterThePast(inner, self.shift, self.past, self.attend)

    def update(self, pos: Tensor, *new: Tensor) -> tuple[list[Tensor], Tensor]:
        # A row that has ended idles at position 0.
        streams, slots = self.inner.update((pos - self.shift).clamp(min=0), *new)
        key_pos = torch.where(slots >= 0, slots + self.shift, slots)

        def whole(k: int, v: int, mask: Tensor) -> list[Part]:
            return [Part(Coded(streams[k]), Coded(streams[v]), mask)]

        first = streams[0]
        own = first.contents if isinstance(first, InParts) else Contents(whole, _no_dense_copy)

        def parts(k: int, v: int, mask: Tensor) -> list[Part]:
            return [self.past(k, v), *own.parts(k, v, mask)]

        both = replace(own, parts=parts, dense=_no_dense_copy, attend=self.attend)
        return both.stand_ins(new, key_pos.shape[1]), key_pos


class CutLayer(AfterThePast):
    """Its past is in an Archive, and is read there."""

    def __init__(self, inner: LayerCache, shift: Tensor, streams: list[Coded], spans: Spans):
        super().__init__(inner, shift, lambda k, v: Part(streams[k], streams[v], spans=spans))
        self.shifts, self.streams, self.spans = shift, streams, spans

    def view(self, length: int, rows: slice) -> LayerCache:
        inner = self.inner.view(min(length, self.inner.length), rows)
        spans = self.spans._replace(bounds=self.spans.bounds[rows])
        return CutLayer(inner, self.shifts[rows], self.streams, spans)


class Forgetful(LayerCache):
    """Tokens that are read through this see each other, and are not stored."""

    def update(self, pos: Tensor, *new: Tensor) -> tuple[list[Tensor], Tensor]:
        return list(new), pos
