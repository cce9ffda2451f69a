"""Follow a variant's scores from model.py's `score` to its `average`, without computing them.

The attention kernels can scale the scores, cap them with tanh, and give a share of the weight to
extra ones. If that is all that happens on the way, a kernel takes both halves. After any other
step the scores are computed as written.
"""

import threading
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kvgpt import model
from kvgpt.common.deferred import CAN_DEFER, Deferred, all_real
from kvgpt.fast.calls import AttentionCall, writes_in_place
from kvgpt.fast.packed import tensors_in

LOOKS_AT_THE_DTYPE = {Tensor.new_zeros, Tensor.new_ones, Tensor.new_full}


class Recipe(NamedTuple):
    """Stands for cap * tanh(scale * q k), with `extra` after it. Of tensors, or of graph nodes."""

    q: Any
    k: Any
    scale: float
    cap: float | None = None
    extra: Any = None


class UnmadeScores(Deferred):
    recipe: Recipe


class _Unmade(threading.local):
    def __init__(self) -> None:
        self.scores: list[weakref.ref[UnmadeScores]] = []  # since the last `average`


_unmade = _Unmade()


def first_recipe(args: Any, kwargs: Any, tensor_of: Callable[[Any], Tensor]) -> Recipe:
    """From the arguments of `score`."""
    given = dict(zip(("q", "k", "scale"), args, strict=False)) | kwargs
    q, scale = given["q"], given.get("scale")
    return Recipe(q, given["k"], tensor_of(q).shape[-1] ** -0.5 if scale is None else scale)


def next_recipe(
    func: Any, args: Any, kwargs: Any, recipe_of: Callable[[Any], Recipe | None]
) -> Recipe | None:
    """What this call makes of some scores, if the kernels can do it too."""
    name = getattr(func, "__name__", str(func)).replace("__", "")  # in place, it keeps one _
    if name in ("cat", "concat", "concatenate") and args:
        dim = args[1] if len(args) > 1 else kwargs.get("dim")
        if dim not in (-1, 3) or len(args[0]) != 2 or recipe_of(args[0][1]):
            return None
        recipe = recipe_of(args[0][0])
        return recipe._replace(extra=args[0][1]) if recipe and recipe.extra is None else None

    if name in ("mul", "rmul") and args and isinstance(args[0], int | float):
        args = args[::-1]
    recipe = recipe_of(args[0]) if args and not kwargs else None
    if recipe is None or recipe.extra is not None:
        return None
    if name == "tanh" and recipe.cap is None:
        return recipe._replace(cap=1.0)
    if len(args) != 2 or not isinstance(args[1], int | float) or not args[1]:
        return None
    if name not in ("mul", "rmul", "div", "truediv"):
        return None
    factor = args[1] if "mul" in name else 1 / args[1]
    if recipe.cap is None:
        return recipe._replace(scale=recipe.scale * factor)
    return recipe._replace(cap=recipe.cap * factor)


def _recipe_of(x: Any) -> Recipe | None:
    return x.recipe if isinstance(x, UnmadeScores) and x.dense is None else None


def follow(func: Any, args: Any, kwargs: Any) -> Tensor | None:
    """This call's result, if it needs no scores to be made. For scores, that is a stand-in."""
    if _unmade.scores and writes_in_place(func, kwargs):
        # This may change what they are to be made from, so they are made first.
        waiting, _unmade.scores = _unmade.scores, []
        all_real([x for reference in waiting if (x := reference()) is not None])
        return None
    if func is model.score and CAN_DEFER and not torch.is_grad_enabled():
        recipe = first_recipe(args, kwargs, lambda x: x)
    elif func in LOOKS_AT_THE_DTYPE and _recipe_of(args[0]):
        made: Tensor = func(
            torch.empty(0, dtype=torch.float32, device=args[0].device), *args[1:], **kwargs
        )
        return made
    elif args and any(map(_recipe_of, tensors_in(args[:2]))):
        if (found := next_recipe(func, args, kwargs, _recipe_of)) is None:
            return None
        recipe = found
    else:
        return None
    q, k, _, _, extra = recipe
    if q.ndim != 4 or k.ndim != 4 or (extra is not None and extra.shape[:-1] != q.shape[:-1]):
        return None
    columns = k.shape[2] + (0 if extra is None else extra.shape[3])

    def compute() -> Tensor:
        result: Tensor = func(*all_real(args), **all_real(kwargs))
        return result

    scores = UnmadeScores.of(compute, (*q.shape[:3], columns), torch.float32, q.device)
    scores.recipe = recipe
    _unmade.scores = [x for x in _unmade.scores if x() is not None] + [weakref.ref(scores)]
    return scores


class WholeCall(NamedTuple):
    """Both halves as one call of a kernel."""

    call: AttentionCall
    cap: float | None
    sink: Tensor | None  # (B, KV, G * T, 1): one score that weighs as much as the extra ones
    shape: tuple[int, ...]  # of what `average` returns


def average_call(args: Any, kwargs: Any) -> tuple[Any, Any, Any]:
    given = dict(zip(("scores", "v", "mask"), args, strict=False)) | kwargs
    return given["scores"], given["v"], given["mask"]


def whole_call(func: Any, args: Any, kwargs: Any) -> WholeCall | None:
    """If this is `average`, of scores that have not been made."""
    if func is not model.average:
        return None
    scores, v, mask = average_call(args, kwargs)
    if (recipe := _recipe_of(scores)) is None or recipe.k.shape[:3] != v.shape[:3]:
        return None
    if mask.ndim != 4:
        return None
    _unmade.scores = []
    return stacked(recipe, v, mask, v.shape[1])


def stacked(recipe: Recipe, v: Tensor, mask: Tensor, KV: int) -> WholeCall:
    """The kernels take each group's queries one after another, as `attend` gives them."""
    q, k, scale, cap, extra = recipe
    B, H, T, _ = q.shape
    groups = (KV, H // KV) if mask.shape[1] == H else (1, 1)
    rows = mask.unflatten(1, groups).expand(-1, -1, H // KV, T, -1).flatten(2, 3)
    sink = None
    if extra is not None and extra.shape[3]:
        sink = extra.float() if extra.shape[3] == 1 else extra.float().logsumexp(3)
        sink = sink.reshape(B, KV, -1, 1)
    call = AttentionCall(q.reshape(B, KV, H // KV * T, -1), k, v, rows, scale)
    return WholeCall(call, cap, sink, (B, H, T, v.shape[-1]))
