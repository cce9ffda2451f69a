"""Keep a model's cache and recordings from one `generate` call for the next.

A recording reads the weights where they are, so it follows any change to their values. It does not
follow a change to the code, the modules or their settings. So it is kept only for a model that is
made of our own classes and PyTorch's, and only for as long as nothing about those has changed.
"""

import sys
import threading
from dataclasses import dataclass
from types import FunctionType
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kvgpt.cache.precision import Precision
from kvgpt.common.tidy import known_facts, once_a_call
from kvgpt.model import GPT, KVCache
from kvgpt.storage.int8_weights import Int8Weight

MOST_BYTES = 2**28  # of a cache that is kept. Beside a larger one, warm-up hardly counts.
SHORTEST = 256  # tokens of room, once requests have differed in length
PLAIN_VALUES = (bool, int, float, str, tuple, type(None))
BOOKKEEPING = set(vars(nn.Module()))


class Identity(NamedTuple):
    model: object  # what `identify` gave
    settings: object


@dataclass(frozen=True)
class Kept:
    """It must not refer to the model, or that could never be freed."""

    identity: Identity
    length: int
    cache: KVCache
    precision: Precision
    recorded: dict[str, Any]
    facts: dict[object, Any]
    values: list[Tensor]  # a summary of the weights, if anything here was made from their values

    def serves(self, model: GPT, identity: object, length: int) -> bool:
        if self.identity != identity or self.length < length:
            return False
        return not self.values or all(map(torch.equal, self.values, _summary(model)))


_kept: WeakKeyDictionary[GPT, Kept] = WeakKeyDictionary()
_taking = threading.Lock()


def _is_ours(code: Any) -> bool:
    package = str(code.__module__).partition(".")[0]
    return package in ("kvgpt", "torch") or package in sys.stdlib_module_names


def _state_of(value: Any) -> object:
    if isinstance(value, Tensor):
        where = value.padded if isinstance(value, Int8Weight) else value
        return where.data_ptr(), where.dtype, where.shape, where.stride()
    return value if isinstance(value, PLAIN_VALUES) else id(value)


@once_a_call
def identify(model: GPT) -> object | None:
    """Equal for as long as a recording of the model stays right. None if that cannot be told."""
    state: list[object] = []
    classes: set[type] = set()
    for module in model.modules():
        if module._forward_hooks or module._forward_pre_hooks:
            return None
        settings = [x for name, x in vars(module).items() if name not in BOOKKEEPING]
        if any(map(callable, settings)):
            return None
        state += id(module), *map(_state_of, settings)
        state += map(_state_of, module._parameters.values())
        state += map(_state_of, module._buffers.values())
        classes.add(type(module))
    if nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks:
        return None

    # The code: those classes, and all else in the files that define ours.
    classes = {base for kind in classes for base in kind.__mro__ if base is not object}
    if not all(map(_is_ours, classes)):
        return None
    files = [sys.modules[x.__module__] for x in classes if x.__module__.startswith("kvgpt.")]
    classes |= {x for file in files for x in vars(file).values() if isinstance(x, type)}
    classes = {kind for kind in classes if _is_ours(kind)}
    for scope in sorted({*classes, *files} - {Tensor}, key=id):
        members = list(vars(scope).values())
        functions = [x for x in members if isinstance(x, FunctionType)]
        is_our_scope = scope in files or scope.__module__.startswith("kvgpt.")
        if is_our_scope and not all(map(_is_ours, functions)):
            return None
        state.append([x for x in members if isinstance(x, (*PLAIN_VALUES, FunctionType))])
    return state, list(map(id, vars(F).values()))


def take(model: GPT) -> Kept | None:
    """Whoever takes it is its only user, until `keep` puts it back."""
    with _taking:
        kept = _kept.pop(model, None)
    if kept is None or kept.identity.model != identify(model):
        return None
    known_facts(model).update(kept.facts)
    return kept


def keep(
    model: GPT, identity: Identity, length: int, cache: KVCache, precision: Precision,
    recorded: dict[str, Any],
) -> None:  # fmt: skip
    if cache.nbytes <= MOST_BYTES:
        # bf16 copies of fp32 weights, and a 4-bit cache's calibration, come from the values.
        from_values = recorded["stepper"]["narrow"] or precision.bits == 4
        values = _summary(model) if from_values else []
        kept = Kept(identity, length, cache, precision, recorded, known_facts(model), values)
        with _taking:
            _kept[model] = kept


@torch.no_grad()
def _summary(model: GPT) -> list[Tensor]:
    """Each matrix times one uneven vector: a single pass, which any edit to it changes."""
    weights = [x for x in model.parameters() if not isinstance(x, Int8Weight)]
    vector = torch.arange(1, max(x.shape[-1] for x in weights) + 1).sqrt().sin().to(weights[0])
    return [x @ vector[: x.shape[-1]] if x.ndim > 1 else x.clone() for x in weights]


def with_room_to_spare(length: int) -> int:
    return max(SHORTEST, 1 << (length - 1).bit_length())
