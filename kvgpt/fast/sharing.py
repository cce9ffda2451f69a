"""Compute a repeated result once. Every layer works out the same positions and the same mask."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from torch import Tensor

from kvgpt.fast.packed import tensors_in


class SharedResultChangedError(Exception):
    """A result that has two owners was changed in place. Run again without sharing."""


def storage(x: Tensor) -> int:
    return x.untyped_storage().data_ptr()


class SharedResults:
    """Lasts for one forward pass, and must be told of every write to a tensor during it."""

    def __init__(self, enabled: bool = True) -> None:
        self.enabled = enabled
        self.results: dict[Any, Any] = {}
        self.shared: set[int] = set()  # storages that were handed out more than once
        self.writes: Counter[int] = Counter()  # by storage

    def identify(self, value: Any) -> Any:
        """Equal for two values that are sure to hold the same numbers."""
        if isinstance(value, Tensor):
            version = self.writes[storage(value)]
            return value.data_ptr(), value.shape, value.stride(), value.dtype, version
        if isinstance(value, list | tuple):
            return tuple(map(self.identify, value))
        return type(value), value

    def once(
        self, func: Any, args: Any, kwargs: Any = None, compute: Callable[[], Any] | None = None
    ) -> Any:
        """func(*args, **kwargs), or what `compute` gives in its place, unless that is known."""
        kwargs = kwargs or {}
        key = func, self.identify([args, list(kwargs.items())])
        if self.enabled and key in self.results:
            result = self.results[key][0]
            if not any(self.writes[storage(x)] for x in tensors_in(result)):
                self.shared.update(map(storage, tensors_in(result)))
                return result
        result = compute() if compute else func(*args, **kwargs)
        # Holding on to the tensors keeps their addresses from being used for others.
        self.results[key] = result, args, kwargs, self.results.get(key)
        return result

    def written(self, value: Any) -> None:
        for x in tensors_in(value):
            self.writes[storage(x)] += 1
            if storage(x) in self.shared:
                raise SharedResultChangedError("it changes a shared tensor in place")
