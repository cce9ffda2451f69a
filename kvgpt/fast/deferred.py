"""A tensor that is computed only if something reads it."""

from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only


class Deferred(Tensor):
    """It has a shape and a dtype, and no memory. A kernel that understands it never needs any.

    Any other operation gets the real tensor, so code that was not expected still works.
    """

    compute: Callable[[], Tensor]
    dense: Tensor | None
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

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
        args, kwargs = tree_map_only(Deferred, real, (args, kwargs or {}))
        return func(*args, **kwargs)


def real(x: Tensor) -> Tensor:
    if not isinstance(x, Deferred):
        return x
    if x.dense is None:
        x.dense = x.compute()
    return x.dense
