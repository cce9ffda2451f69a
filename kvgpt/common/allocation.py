"""Allocate many tensors together."""

import numpy as np
import torch
from torch import Tensor


def empty_like_all(
    tensors: list[Tensor], device: torch.device, dtype: torch.dtype | None = None
) -> list[Tensor]:
    """On the CPU they are side by side in one NumPy array, for which Linux gives huge pages.

    Those are quicker to fill, and to stream through at every step.
    """
    if device.type != "cpu":
        return [torch.empty(x.shape, dtype=dtype or x.dtype, device=device) for x in tensors]
    sizes = [-(-x.numel() * (dtype or x.dtype).itemsize // 64) * 64 for x in tensors]  # whole lines
    block = np.empty(sum(sizes) + 64, np.uint8)
    parts = np.split(block[-block.ctypes.data % 64 :], np.cumsum(sizes))
    return [
        torch.from_numpy(part).view(dtype or x.dtype)[: x.numel()].view(x.shape)
        for x, part in zip(tensors, parts, strict=False)
    ]


def in_one_block(tensors: list[Tensor], dtype: torch.dtype | None = None) -> list[Tensor]:
    copies = empty_like_all(tensors, tensors[0].device, dtype) if tensors else []
    return [copy.copy_(x.detach()) for copy, x in zip(copies, tensors, strict=True)]
