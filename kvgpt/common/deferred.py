"""A tensor that is computed only if something reads it."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn


class Deferred(Tensor):
    """It has a shape and a dtype, and no memory. A kernel that understands it never needs any.

    Any other operation gets the real tensor, so code that was not expected still works.
    """

    compute: Callable[[], Tensor]
    dense: Tensor | None
    __torch_function__ = nn.Parameter.__torch_function__  # which is off

    @classmethod
    def of(
        cls,
        compute: Callable[[], Tensor],
        shape: Sequence[int],
        dtype: torch.dtype,
        device: torch.device,
    ) -> Self:
        self: Self = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        self.compute, self.dense = compute, None
        return self

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return func(*all_real(args), **all_real(kwargs or {}))

    def made_real(self) -> Tensor:
        if self.dense is None:
            self.dense = self.compute()
        return self.dense


def real(x: Tensor) -> Tensor:
    return x.made_real() if isinstance(x, Deferred) else x


def all_real(value: Any) -> Any:
    """An operation's arguments, with the real tensor in place of each deferred one."""
    if isinstance(value, dict):
        return {key: all_real(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [all_real(item) for item in value]
    return real(value)


# Without this private part of PyTorch, nothing is deferred, and everything is computed at once.
CAN_DEFER = hasattr(Tensor, "_make_wrapper_subclass")
