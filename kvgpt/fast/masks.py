"""The forms in which the attention kernels take a mask."""

import torch
from torch import Tensor


def without_repeats(mask: Tensor) -> Tensor:
    """Cut to length 1 the axes along which the mask only repeats, such as a group's queries."""
    return mask[tuple(slice(None) if step else slice(1) for step in mask.stride()[:-1])]


def additive(mask: Tensor) -> Tensor:
    """fp32 numbers to add to the scores."""
    mask = without_repeats(mask)
    return (torch.where(mask, 0.0, -torch.inf) if mask.dtype == torch.bool else mask).float()
