"""Vectors as 4-bit numbers, two to a byte, with one scale for each vector.

The sixteen levels are -7.5, -6.5 ... 7.5, and a vector's largest number is put on an end one.
So a vector that is unpacked and packed again stays the same.
"""

import torch
from torch import Tensor
from torch.overrides import wrap_torch_function


@wrap_torch_function(lambda x, dtype: (x,))  # so that a decode step can do it in one kernel
def pack(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """From fp32 (..., D), the bytes (..., D / 2), and the scales (..., 1) in `dtype`."""
    scales = (x.abs().amax(-1, keepdim=True) / 7.5).clamp(min=1e-6).to(dtype)
    levels = (x / scales - 0.5).round().clamp(-8, 7)
    # A byte's low bits have a level of the first half, counted from 0. Its high bits have the
    # one that is as far into the second half.
    low, high = levels.chunk(2, dim=-1)
    data = high * 16 + (low + 8)
    return data.to(torch.int8), scales


def unpack(data: Tensor, dtype: torch.dtype) -> Tensor:
    """The levels, (..., D), which are still to be scaled."""
    low = (data & 15).to(dtype) - 7.5
    high = (data >> 4).to(dtype) + 0.5
    return torch.cat([low, high], dim=-1)
