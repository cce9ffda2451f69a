"""Watch model.py run on a GPU, and give its attention to the best kernel for the occasion."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from kvgpt.cache import nibbles
from kvgpt.cache.parts import Part, attend_to_parts, call_in_parts, side_by_side
from kvgpt.common.deferred import real
from kvgpt.fast import scores
from kvgpt.fast.calls import attention_call, put_off, writes_in_place
from kvgpt.fast.coverage import count_kernel_call
from kvgpt.fast.gpu import causal, fused
from kvgpt.fast.packed import (
    Packed,
    as_stored,
    coded_as_stored,
    expand_both,
    in_parts,
    tensors_in,
)
from kvgpt.fast.sharing import SharedResults
from kvgpt.storage.int8_weights import int8_product

# masked: PyTorch's attention, with the mask as written.
# causal: the same, but a causal mask is left to a kernel that needs none. For many tokens.
# split, triton: split-K for one token a row, through PyTorch's kernel or ours.
Kernel = Literal["masked", "causal", "split", "triton"]

# What positions, masks and block tables are made with. On whole numbers, these are shared.
INDEX_ARITHMETIC = {
    "arange", "zeros_like", "add", "sub", "mul", "remainder", "mod", "gather", "invert", "clamp",
    "lt", "le", "gt", "ge", "eq", "ne", "and", "or", "where",
}  # fmt: skip


def _is_index(x: Tensor) -> bool:
    return type(x) is Tensor and x.dtype in (torch.int64, torch.bool)


class Steer(TorchFunctionMode):
    """For one forward pass."""

    def __init__(self, kernel: Kernel, share: bool = True) -> None:
        super().__init__()
        self.kernel = kernel
        self.shared = SharedResults(share and kernel != "masked")
        self.masks: list[causal.UnbuiltMask] = []
        self.causal_calls = 0

    @property
    def built_no_mask(self) -> bool:
        return self.causal_calls > 0 and all(mask.dense is None for mask in self.masks)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():  # an edit that compiles a part, as flex attention does
            return func(*args, **kwargs)
        if call := call_in_parts(func, args, kwargs):
            with self:
                return call()
        if func is attend_to_parts:
            return self.attend_to_parts(*args)
        if found := attention_call(func, args, kwargs):
            return self.attend(*found)
        if (stand_in := put_off(func, args, kwargs, self.kernel != "triton")) is not None:
            return stand_in
        if self.kernel == "triton":
            if call_with_int8 := int8_product(func, args, kwargs):
                from kvgpt.fast.gpu.triton_product import MOST_ROWS, product

                if args[0].shape[:-1].numel() <= MOST_ROWS:
                    return product(*call_with_int8)
            if func is nibbles.pack:
                from kvgpt.fast.gpu.triton_packing import pack

                return pack(*args)
            if whole := scores.whole_call(func, args, kwargs):
                return _triton(*whole.call, whole.cap, whole.sink).reshape(whole.shape)
            if (stand_in := scores.follow(func, args, kwargs)) is not None:
                return stand_in
        if self.kernel == "causal" and (mask := causal.follow(func, args, kwargs)) is not None:
            self.masks.append(mask)
            return mask
        return self.share(func, args, kwargs) if self.shared.enabled else func(*args, **kwargs)

    def share(self, func: Any, args: Any, kwargs: Any) -> Any:
        name = getattr(func, "__name__", "")
        if writes_in_place(func, kwargs):
            self.shared.written(list(filter(_is_index, tensors_in(kwargs.get("out", args[:1])))))
        elif name.strip("_") in INDEX_ARITHMETIC and _gives_index(args, kwargs):
            return self.shared.once(func, args, kwargs)
        return func(*args, **kwargs)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float | None) -> Tensor:
        if self.kernel == "triton":
            return _triton(q, k, v, mask, scale)
        keys = as_stored(k)
        values = keys if v is k else as_stored(v)
        if self.kernel == "split":
            count_kernel_call(keys.data, values.data, copied=keys.copied_bytes > 0)
        if T := self.causal_queries(q, mask):
            self.causal_calls += 1
            return in_parts(partial(_causal, scale=scale, T=T), q, keys, values, None)
        return in_parts(partial(self.masked, scale=scale), q, keys, values, real(mask))

    def attend_to_parts(self, q: Tensor, parts: list[Part], scale: float | None) -> Tensor:
        if self.kernel != "triton":
            return self.attend(q, *side_by_side(parts, q), scale)
        from kvgpt.fast.gpu.triton_attention import Keys, decode_attention_to

        stored = [
            Keys(coded_as_stored(k), coded_as_stored(v), mask, spans) for k, v, mask, spans in parts
        ]
        return decode_attention_to(q, stored, scale)

    def causal_queries(self, q: Tensor, mask: Tensor) -> int:
        """T, if the mask is the plain causal one for each of the stacked heads; or else 0."""
        if not isinstance(mask, causal.UnbuiltMask) or mask.dense is not None:
            return 0
        if mask.shape[-2] != q.shape[-2] or not self.shared.once(causal.is_plain_causal, mask.rule):
            return 0
        return mask.rule.query.shape[2]

    def masked(self, q: Tensor, k: Packed, v: Packed, mask: Tensor, scale: float | None) -> Tensor:
        if self.kernel == "split":
            return fused.split_attention(q, *expand_both(k, v), mask, scale, self.shared)
        return fused.masked_attention(q, *expand_both(k, v), mask, scale)


def _triton(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, *settings: Any) -> Tensor:
    from kvgpt.fast.gpu.triton_attention import decode_attention

    return decode_attention(q, mask, *as_stored(k), *as_stored(v), *settings)


def _causal(q: Tensor, k: Packed, v: Packed, _: None, scale: float | None, T: int) -> Tensor:
    return fused.causal_attention(q, *expand_both(k, v), scale, T)


def _gives_index(args: Any, kwargs: Any) -> bool:
    whole = all(_is_index(x) if isinstance(x, Tensor) else isinstance(x, int) for x in args)
    return whole and kwargs.keys() <= {"device", "min", "max"}


@contextmanager
def steering(kernel: Kernel, share: bool = True) -> Iterator[Steer]:
    with fused.backends(), Steer(kernel, share) as steer:
        yield steer
