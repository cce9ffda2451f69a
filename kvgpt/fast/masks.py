"""The form in which both attention kernels take a mask."""

import torch
from torch import Tensor


def additive(mask: Tensor) -> Tensor:
    """fp32 numbers to add to the scores, without the axes along which the mask only repeats."""
    mask = mask[tuple(slice(None) if step else slice(1) for step in mask.stride()[:-1])]
    return torch.where(mask, 0.0, -torch.inf) if mask.dtype == torch.bool else mask.float()
