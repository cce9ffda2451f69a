"""The models whose cache cannot be cut, and why."""

import torch

from kvgpt.cache.describe import caching, has_state
from kvgpt.cache.parts import Coded, Part
from kvgpt.common.errors import UserError
from kvgpt.eviction.layers import AfterThePast, Forgetful, OwnArithmeticError
from kvgpt.model import GPT, KVCache, keepers


def require_evictable(model: GPT) -> None:
    if problem := _problem(model):
        raise UserError(f"--keep and --bound cannot cut this model's cache: {problem}")


@torch.no_grad()
def _problem(model: GPT) -> str | None:
    layers, context = caching(model), model.config.context
    if has_state(model) or not layers:
        return "it has a fixed state, which cannot be read a second time to score the tokens"
    if any(attn.window for attn in layers):
        remedy = "--window 0" + " --attention grouped" * (model.config.attention == "sinks")
        return f"it has a window, which drops tokens by a rule of its own. Drop that with {remedy}"
    shapes = {tuple(attn.streams.values()) for attn in layers}
    if len(shapes) > 1 or len({stream.heads for stream in shapes.pop()}) > 1:
        return "its layers or streams differ in shape, and one budget must serve them all"

    device = model.embed.weight.device
    keys = torch.arange(context, device=device)[None]
    for attn in model.attentions():
        mask = attn.visible(keys[:, -1:], keys)
        if mask.dtype != torch.bool or not mask.all():
            return "its `visible` hides or weighs earlier tokens, and a cut cache shows them all"

    def nothing(k: int, v: int) -> Part:
        shapes = layers[0].streams.values()
        empty = [Coded(model.embed.weight.new_zeros(1, x.heads, 0, x.width)) for x in shapes]
        return Part(empty[k], empty[v], keys[:, None, None, :0] > 0)

    cache = KVCache([AfterThePast(Forgetful([]), 0, nothing) for _ in keepers(model)])
    try:
        model.features(keys[:, :1] * 0, 0, cache)
    except OwnArithmeticError:
        return "it reads its keys by some way other than `attend`, which is all a cut cache serves"
    return None
