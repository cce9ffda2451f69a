"""Follow model.py as it writes a causal mask, without building it.

The mask of a long prompt has billions of entries, and flash attention needs none of them. So the
comparison `key <= query` is put off, along with the steps that only reshape its result. Any
other step, such as a window's second comparison or an edit's bias, builds the mask as written.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvgpt.common.deferred import Deferred, real

RESHAPES = {"unflatten", "expand", "flatten"}


class Rule(NamedTuple):
    """Stands for (key <= query) & filled."""

    key: Tensor  # positions, (B, 1, 1, S)
    query: Tensor  # positions, (B, 1, T, 1)
    filled: Tensor | None = None  # which slots hold a key, (B, 1, 1, S)


class UnbuiltMask(Deferred):
    """Its last axis is the keys. Before that, the rule's T queries repeat over and over."""

    rule: Rule


def is_plain_causal(key: Tensor, query: Tensor, filled: Tensor | None) -> bool:
    """Whether the keys are all there and in order, and the queries are the last T of them."""
    S, T = key.shape[3], query.shape[2]
    if T > S:
        return False
    order = torch.arange(S, device=key.device)
    facts = [key == order, query == order[S - T :, None], filled]
    return bool(torch.cat([fact.flatten() for fact in facts if fact is not None]).all())


def follow(func: Callable[..., Tensor], args: Any, kwargs: Any) -> UnbuiltMask | None:
    """A stand-in for this call's result, if that is a causal mask."""
    name = getattr(func, "__name__", "").strip("_")
    if name in ("le", "ge") and len(args) == 2 and not kwargs:
        found = _comparison(*(args if name == "le" else args[::-1]))
    elif name in ("and", "logical_and") and len(args) == 2 and not kwargs:
        found = _condition(*args) or _condition(*args[::-1])
    elif name in RESHAPES and _is_unbuilt(args[0]):
        found = _reshape(args[0], lambda x: func(x, *args[1:], **kwargs))
    else:
        return None
    if found is None:
        return None
    rule, shape = found

    def build() -> Tensor:
        return func(*map(real, args), **kwargs)

    mask = UnbuiltMask.of(build, shape, torch.bool, rule.key.device)
    mask.rule = rule
    return mask


def _is_unbuilt(x: Any) -> bool:
    return isinstance(x, UnbuiltMask) and x.dense is None


def _per_key(x: Any, dtype: torch.dtype) -> bool:
    return type(x) is Tensor and x.dtype == dtype and x.ndim == 4 and x.shape[1:3] == (1, 1)


def _comparison(key: Any, query: Any) -> tuple[Rule, tuple[int, ...]] | None:
    if not (_per_key(key, torch.int64) and type(query) is Tensor and query.ndim == 4):
        return None
    if not _per_key(query.mT, torch.int64):
        return None
    return Rule(key, query), (max(len(key), len(query)), 1, query.shape[2], key.shape[3])


def _condition(mask: Any, condition: Any) -> tuple[Rule, tuple[int, ...]] | None:
    if not (_is_unbuilt(mask) and mask.ndim == 4 and _per_key(condition, torch.bool)):
        return None
    if mask.rule.filled is not None:  # a further condition is an edit, which will hide something
        return None
    if len(condition) > len(mask) or condition.shape[3] != mask.shape[3]:
        return None
    return mask.rule._replace(filled=condition), mask.shape


def _reshape(
    mask: UnbuiltMask, change: Callable[[Tensor], Tensor]
) -> tuple[Rule, tuple[int, ...]] | None:
    shape = change(torch.empty(mask.shape, device="meta")).shape
    T = mask.rule.query.shape[2]
    keeps_queries_and_keys = len(shape) >= 4 and shape[-2] % T == 0 and shape[-1] == mask.shape[-1]
    return (mask.rule, shape) if keeps_queries_and_keys else None
