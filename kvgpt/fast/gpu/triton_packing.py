"""`pack` of kvgpt/cache/nibbles.py as one kernel, in place of a dozen small ones."""

import torch
import triton
import triton.language as tl
from torch import Tensor


@triton.jit
def _level(x, scale):  # type: ignore[no-untyped-def]
    """From 0 to 15."""
    return tl.minimum(tl.maximum(tl.floor(x / scale) + 8, 0), 15).to(tl.int32)


@triton.jit  # type: ignore[untyped-decorator]
def pack_vector(data, scales, x, HALF: tl.constexpr, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    vector, d = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    low = tl.load(x + 2 * HALF * vector + d, d < HALF, 0)
    high = tl.load(x + 2 * HALF * vector + HALF + d, d < HALF, 0)
    top = tl.max(tl.maximum(tl.abs(low), tl.abs(high)), 0)
    scale = tl.maximum(top / 7.5, 1e-6).to(scales.dtype.element_ty)
    tl.store(scales + vector, scale)
    byte = (_level(high, scale.to(tl.float32)) - 8) * 16 + _level(low, scale.to(tl.float32))
    tl.store(data + HALF * vector + d, byte.to(tl.int8), d < HALF)


def pack(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    half = x.shape[-1] // 2
    data = x.new_empty(*x.shape[:-1], half, dtype=torch.int8)
    scales = x.new_empty(*x.shape[:-1], 1, dtype=dtype)
    pack_vector[(scales.numel(),)](data, scales, x.contiguous(), half, triton.next_power_of_2(half))
    return data, scales
