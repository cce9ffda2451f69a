"""Attention over a cache that is in several parts, such as 4-bit tokens and whole ones.

model.py knows nothing of this. Such a cache gives it a stand-in for each stream, and when `attend`
hands those to PyTorch's attention, `attend_to_parts` runs in its place.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import wrap_torch_function

from kvgpt.cache.basis import Basis
from kvgpt.cache.nibbles import unpack
from kvgpt.common.deferred import Deferred


class Coded(NamedTuple):
    """Keys or values as they are stored."""

    data: Tensor
    scales: Tensor | None = None
    four_bits: bool = False

    def decoded(self, dtype: torch.dtype) -> Tensor:
        if self.scales is None:
            return self.data.to(dtype)
        numbers = unpack(self.data, dtype) if self.four_bits else self.data
        return numbers * self.scales.to(dtype)


class Spans(NamedTuple):
    """For heads of different lengths, whose vectors lie end to end in one list."""

    bounds: Tensor  # (B, KV, 2): where each head's vectors start, and how many there are
    longest: int  # no head has more

    def padded(self) -> tuple[Tensor, Tensor]:
        """Each head's places in that list, padded to one length, and which of them are real."""
        start, count = self.bounds[..., :1], self.bounds[..., 1:]
        longest = int(count.max()) if count.is_cpu else self.longest  # a GPU would have to wait
        steps = torch.arange(longest, device=count.device)
        return (start + steps) * (steps < count), steps < count


class Part(NamedTuple):
    """It has a mask, as `attend` has stacked it. Or it has spans, and every query sees it all."""

    k: Coded
    v: Coded
    mask: Tensor | None = None
    spans: Spans | None = None


def gathered(coded: Coded, index: Tensor) -> Coded:
    scales = None if coded.scales is None else F.embedding(index, coded.scales)
    return coded._replace(data=F.embedding(index, coded.data), scales=scales)


def side_by_side(parts: list[Part], q: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Dense keys, values and a mask, with the parts one after another."""
    keys, values, masks = [], [], []
    for k, v, mask, spans in parts:
        if spans:
            index, real = spans.padded()
            k, v, mask = gathered(k, index), gathered(v, index), real[:, :, None]
        assert mask is not None
        keys.append(k.decoded(q.dtype))
        values.append(v.decoded(q.dtype))
        masks.append(mask)
    shape = torch.broadcast_shapes(*(mask.shape[:-1] for mask in masks))
    if any(mask.is_floating_point() for mask in masks):
        masks = [x if x.is_floating_point() else torch.where(x, 0.0, -torch.inf) for x in masks]
        masks = [mask.to(q.dtype) for mask in masks]
    joined = torch.cat([mask.expand(*shape, -1) for mask in masks], dim=-1)
    return torch.cat(keys, dim=2), torch.cat(values, dim=2), joined


@wrap_torch_function(lambda q, parts, scale: (q,))
def attend_to_parts(q: Tensor, parts: list[Part], scale: float | None) -> Tensor:
    """One softmax over all their keys. The kernels in kvgpt/fast/ do this with no copy."""
    return F.scaled_dot_product_attention(q, *side_by_side(parts, q), scale=scale)


@dataclass(frozen=True)
class Contents:
    """All that one layer's cache holds, as it is in this step."""

    parts: Callable[[int, int, Tensor], list[Part]]  # from two streams' numbers, and the mask
    dense: Callable[[int], Tensor]  # one stream, for a variant that does arithmetic on it
    bases: list[Basis] | None = None  # the coordinates that each stream is stored in
    attend: Callable[[Tensor, list[Part], float | None], Tensor] = attend_to_parts

    def stand_ins(self, like: tuple[Tensor, ...], length: int) -> list[Tensor]:
        return [InParts.standing_for(self, number, x, length) for number, x in enumerate(like)]


class InParts(Deferred):
    """One stream of such a cache."""

    contents: Contents
    number: int

    @classmethod
    def standing_for(cls, contents: Contents, number: int, like: Tensor, length: int) -> "InParts":
        shape = (*like.shape[:2], length, like.shape[3])
        self = cls.of(lambda: contents.dense(number), shape, like.dtype, like.device)
        self.contents, self.number = contents, number
        return self

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if call := call_in_parts(func, args, kwargs or {}):
            return call()
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs or {})


def call_in_parts(func: Any, args: Any, kwargs: Any) -> Callable[[], Tensor] | None:
    """What to run in its place, if this is PyTorch's attention to such a cache."""
    if func is not F.scaled_dot_product_attention:
        return None
    given = dict(zip(("query", "key", "value", "attn_mask"), args, strict=False)) | kwargs
    q, k, v, mask = (given.pop(name, None) for name in ("query", "key", "value", "attn_mask"))
    scale = given.pop("scale", None)
    if not (isinstance(k, InParts) and isinstance(v, InParts) and k.contents is v.contents):
        return None
    usual = mask is not None and mask.ndim == 4 and q.shape[:2] == k.shape[:2] == v.shape[:2]
    if not usual or len(args) > 4 or any(given.values()):
        return None
    contents = k.contents

    def call() -> Tensor:
        parts = contents.parts(k.number, v.number, mask)
        if contents.bases is None:
            return contents.attend(q, parts, scale)
        # The few queries are moved to the keys' coordinates, and not the many keys to theirs.
        moved = contents.bases[k.number].query(q).to(q.dtype)
        return contents.bases[v.number].leave(contents.attend(moved, parts, scale)).to(q.dtype)

    return call
