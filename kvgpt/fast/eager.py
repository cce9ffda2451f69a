"""Steer plain model.py away from PyTorch's slow kernels. The results stay the same."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from kvgpt.cache.parts import attend_to_parts, call_in_parts, side_by_side
from kvgpt.common.device import is_native
from kvgpt.fast import scores
from kvgpt.fast.calls import attention_call, put_off
from kvgpt.fast.gpu.steer import steering
from kvgpt.fast.packed import (
    Packed,
    as_stored,
    in_parts,
    plain_attention,
    tensors_in,
)
from kvgpt.model import GPT, average, score
from kvgpt.storage.int8_weights import FEW_ROWS, int8_product, plain_product

SDPA = F.scaled_dot_product_attention
PRODUCTS = {F.linear, SDPA, torch.einsum, torch.matmul, Tensor.matmul}
MANY_ROWS = 32
Kernel = Callable[..., Tensor]
ONEDNN = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512") and (
    torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")
)


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """PyTorch gives fp32 products to MKL, which on AMD processors is half as fast as oneDNN."""
    large = input.numel() >= MANY_ROWS * input.shape[-1] and weight.numel() >= 2**15
    usual = weight.ndim == 2 and input.dtype == weight.dtype == torch.float32
    usual &= bias is None or (bias.shape, bias.stride()) == (weight.shape[:1], (1,))
    if not (ONEDNN and large and usual) or torch.is_grad_enabled():
        return F.linear(input, weight, bias)
    out: Tensor = torch.ops.mkldnn._linear_pointwise(input, weight, bias, "none", [], "")
    return out


class _Steer(TorchFunctionMode):
    def __init__(self, widen: bool, attend: Kernel | None, multiply: Kernel | None) -> None:
        super().__init__()
        self.multiply = multiply
        self.widen = widen  # most CPUs only emulate 16-bit products
        self.attend, self.has_kernel = attend or plain_attention, attend is not None
        self.takes_packed = getattr(attend, "takes_packed", False)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling():  # an edit that compiles a part, as flex attention does
            return func(*args, **kwargs)
        if call_with_int8 := int8_product(func, args, kwargs):
            return self.multiply_by_int8(*call_with_int8)
        if call := call_in_parts(func, args, kwargs):
            with self:
                return call()
        if func is attend_to_parts:
            q, parts, scale = args
            return self.__torch_function__(SDPA, (), (q, *side_by_side(parts, q)), {"scale": scale})
        if (stand_in := put_off(func, args, kwargs, not self.takes_packed)) is not None:
            return stand_in
        if self.has_kernel and (whole := scores.whole_call(func, args, kwargs)):
            (q, k, v, mask, scale), cap, sink, shape = whole
            attend = partial(self.attend_part, scale=scale, cap=cap)
            return in_parts(attend, q, as_stored(k), as_stored(v), mask, sink).reshape(shape)
        if self.has_kernel and (stand_in := scores.follow(func, args, kwargs)) is not None:
            return stand_in
        if self.widen and func in (score, average):
            result = func(*map(_widen, args), **{key: _widen(x) for key, x in kwargs.items()})
            return (
                result if func is score else result.to(scores.average_call(args, kwargs)[1].dtype)
            )
        # One row times a matrix is the case that PyTorch already does well.
        if func not in PRODUCTS or (func is F.linear and args[0].numel() == args[0].shape[-1]):
            return func(*args, **kwargs)
        if found := attention_call(func, args, kwargs):
            q, k, v, mask, scale = found
            attend = partial(self.attend_part, scale=scale)
            return in_parts(attend, q, as_stored(k), as_stored(v), mask)
        return self.product(_linear if func is F.linear else func, *args, **kwargs)

    def multiply_by_int8(self, x: Tensor, weight: Any, bias: Tensor | None) -> Tensor:
        if self.multiply:
            return self.multiply(x, weight, bias)
        widen = self.widen and x.shape[:-1].numel() > FEW_ROWS
        y: Tensor = plain_product(_widen(x) if widen else x, weight, bias, _linear)
        return y.to(x.dtype)

    def attend_part(
        self, q: Tensor, k: Packed, v: Packed, mask: Tensor, sink: Any = None, **settings: Any
    ) -> Tensor:
        streams = (x.data if x.scales is None else x for x in (k.gathered(), v.gathered()))
        return self.product(self.attend, q, *streams, mask, sink=sink, **settings)

    def product(self, func: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
        if not self.widen:
            return func(*args, **kwargs)
        dtype = next(tensors_in([args, kwargs])).dtype
        return func(*map(_widen, args), **{k: _widen(x) for k, x in kwargs.items()}).to(dtype)


def _widen(x: Any) -> Any:
    return x.float() if isinstance(x, Tensor) and x.is_floating_point() and x.itemsize < 4 else x


def good_kernels(
    model: GPT, rows: int = MANY_ROWS, attend: Kernel | None = None, multiply: Kernel | None = None
) -> AbstractContextManager[Any]:
    """`rows` tokens run at once.

    On a CPU, `attend` stands in for PyTorch's attention, and `multiply` takes 8-bit weights.
    """
    weight = model.embed.weight
    if weight.is_cuda:
        return steering("masked")
    emulated = not is_native(weight.device, weight.dtype)
    if not weight.is_cpu or not (rows >= MANY_ROWS or emulated or attend or multiply):
        return nullcontext()  # watching every operation would cost more than it gains
    return _Steer(emulated, attend, multiply)
