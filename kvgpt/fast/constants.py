"""Results that no input affects, such as RoPE's frequencies. A replay need not make them again."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kvgpt.fast.packed import tensors_in
from kvgpt.fast.sharing import storage


def is_random(func: Any) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(func, "tags", ())


class Constants:
    def __init__(self) -> None:
        self.by_address: dict[int, Tensor] = {}

    def adopt(self, func: Any, inputs: Any, out: Any) -> bool:
        """Whether `out` is a constant. If so, it is kept, and so is every view of it."""
        if getattr(func, "namespace", "aten") != "aten":  # someone's own operation may have state
            return False
        if is_random(func):
            return False
        if not all(storage(x) in self.by_address for x in tensors_in(inputs)):
            return False
        self.by_address |= {storage(x): x for x in tensors_in(out)}
        return True

    def before_writing(self, func: Any, args: Any, kwargs: Any) -> list[Callable[[], object]]:
        """Steps that put back the constants which this operation is about to change."""
        schema = func._schema.arguments
        given = dict(zip((x.name for x in schema), args, strict=False)) | kwargs
        written = [given.get(x.name) for x in schema if x.alias_info and x.alias_info.is_write]
        changed = [self.by_address.pop(storage(x), None) for x in tensors_in(written)]
        return [partial(x.copy_, x.clone()) for x in changed if x is not None]
