"""Measure a model's keys, values and queries on a little text, to choose each stream's Basis."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from kvgpt.cache.basis import Basis, Rotation
from kvgpt.model import GPT, Attention, KVCache, LayerCache, keepers, score

ROWS, LENGTH = 8, 48
FURTHEST = 4096  # RoPE rotates the keys, so the rows start at positions up to here
SKIPPED = 2  # a row's first tokens are unlike any others


class _Recorder(LayerCache):
    """It stores nothing for later, so each row is read as in training."""

    def __init__(self) -> None:
        super().__init__([])
        self.queries: dict[int, Tensor] = {}  # by the number of the stream that is their keys

    def update(self, pos: Tensor, *new: Tensor) -> tuple[list[Tensor], Tensor]:
        self.buffers = list(new)
        return list(new), pos


class _QueryWatcher(TorchFunctionMode):
    def __init__(self, recorders: list[_Recorder]) -> None:
        super().__init__()
        self.recorders = recorders

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (F.scaled_dot_product_attention, score) and len(args) > 1:
            q, k = args[:2]
            for recorder in self.recorders:
                for number in (i for i, stream in enumerate(recorder.buffers) if stream is k):
                    recorder.queries[number] = q.reshape(*k.shape[:2], -1, k.shape[3])
        return func(*args, **kwargs or {})


def _spread(x: Tensor, in_pairs: bool) -> Tensor:
    """Each number's root mean square, (heads, D). RoPE mixes a pair, so those are given one."""
    square = x.square().mean(dim=(0, 2))
    if in_pairs:
        square = (square + square.roll(x.shape[-1] // 2, dims=-1)) / 2
    return (square + 0.01 * square.mean(-1, keepdim=True) + 1e-12).sqrt()


def _basis(stream: Tensor, queries: Tensor | None, rope: bool, rotation: Rotation) -> Basis:
    x = stream[:, :, min(SKIPPED, stream.shape[2] - 1) :].float()
    mean = x.mean(dim=(0, 2))
    is_key = queries is not None
    size = _spread(x - mean[:, None], rope and is_key)
    read = torch.ones_like(size) if queries is None else _spread(queries.float(), rope)
    # A score's error is the rounding's, which follows the key's size, times the query's size.
    # That product is least when each number is as large in the key as it is in the query.
    weights = (read / size).sqrt()
    weights = weights / weights.mean(-1, keepdim=True)
    return Basis(mean[:, None], weights[:, None], rotation)


@torch.no_grad()
def calibrate(model: GPT, text: list[int]) -> list[list[Basis]]:
    """For each layer of the model's cache, a Basis for each of its streams."""
    config, device = model.config, model.embed.weight.device
    length = min(LENGTH, config.context)
    starts = torch.linspace(0, len(text) - length, ROWS).long()
    tokens = torch.tensor(text)[starts[:, None] + torch.arange(length)]
    pos = torch.linspace(0, min(config.context, FURTHEST) - length, ROWS).long()[:, None]

    states = model.new_cache(ROWS, 1).layers
    pairs = zip(keepers(model), states, strict=True)
    layers = [_Recorder() if isinstance(keeper, Attention) else state for keeper, state in pairs]
    with _QueryWatcher([layer for layer in layers if isinstance(layer, _Recorder)]):
        model.features(tokens.to(device), pos.to(device), KVCache(layers))

    rope, rotation = config.positions == "rope", functools.cache(Rotation.random)
    return [
        [
            _basis(x, layer.queries.get(number), rope, rotation(x.shape[3], device))
            for number, x in enumerate(layer.buffers)
        ]
        if isinstance(layer, _Recorder)
        else []
        for layer in layers
    ]
