"""Replay the arithmetic of positions and masks with NumPy, whose small calls cost far less."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvgpt.fast.packed import tensors_in

UFUNCS: dict[str, Any] = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "remainder": np.remainder,
    "lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal,
    "eq": np.equal, "ne": np.not_equal, "bitwise_and": np.bitwise_and, "bitwise_or": np.bitwise_or,
}  # fmt: skip


class IndexStep:
    """One such operation. Its arrays are views of the recorded tensors."""

    def __init__(self, function: Callable[..., Any], *args: Any) -> None:
        self.function = function
        self.args = [x.numpy() if isinstance(x, Tensor) else x for x in args]

    def __call__(self) -> None:
        self.function(*self.args)


def _is_whole(x: Any) -> bool:
    if isinstance(x, Tensor):
        return x.is_cpu and x.dtype in (torch.int64, torch.bool)
    return isinstance(x, int)


def index_step(func: Any, args: Any, kwargs: Any, out: Tensor) -> IndexStep | None:
    """What makes `out` again, if this is arithmetic on whole numbers that NumPy does alike."""
    if kwargs or func.namespace != "aten" or not all(map(_is_whole, [*args, out])):
        return None
    name = func.overloadpacket.__name__
    if name == "where" and len(args) == 3:
        return IndexStep(_where, *args, out)
    if name == "bitwise_not":
        return IndexStep(np.invert, *args, out)
    has_booleans = any(x.dtype == torch.bool for x in tensors_in(args))
    if name in UFUNCS and len(args) == 2 and (name.startswith("bitwise") or not has_booleans):
        return IndexStep(UFUNCS[name], *args, out)
    return None


def _where(condition: Any, chosen: Any, other: Any, out: Any) -> None:
    np.copyto(out, other)
    np.copyto(out, chosen, where=condition)


def check_bounds(index: Any, size: int, out: Any) -> None:
    """Copy indices, counted from the start, as PyTorch also takes them from the end."""
    low, high = index.min(), index.max()
    if low < -size or high >= size:
        raise IndexError(f"index {high if high >= size else low} is out of bounds for size {size}")
    np.copyto(out, index % size if low < 0 else index)
