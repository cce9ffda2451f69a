"""A built model's cache as a Layout, from the streams and states that its attention declares."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

from kvgpt.cache.layout import Layer, Layout
from kvgpt.model import GPT, Attention, KVCache, LayerCache, State, keepers


def describe(model: GPT) -> Layout:
    config = model.config
    latent = config.attention == "latent"
    layers = [
        Layer(config.n_head, tuple(attn.streams.values()), attn.window, latent, tuple(attn.streams))
        for attn in model.attentions()
    ]
    states = [
        (name.rpartition(".")[2], math.prod(module.shape))
        for name, module in model.named_modules()
        if isinstance(module, State)
    ]
    return Layout.of_run(layers, states, config.n_layer, config.attention)


def caching(model: GPT) -> list[Attention]:
    """The attention layers that store something for each token."""
    return [attn for attn in model.attentions() if attn.streams]


def borrowing(model: GPT) -> list[Attention]:
    """Those that keep nothing at all, and so can only read what another layer has stored."""
    return [attn for attn in model.attentions() if not attn.streams and keepers(attn) == [attn]]


def has_state(model: GPT) -> bool:
    return any(isinstance(keeper, State) for keeper in keepers(model))


def longest_that_matters(model: GPT, length: int) -> int:
    """Once every ring has filled, a longer text changes nothing about the shapes in a step."""
    longest = max((attn.window or length for attn in caching(model)), default=0)
    return min(length, longest + 1)


def _one_token(model: GPT, int8: bool, dtype: torch.dtype | None) -> list[LayerCache]:
    """Sizes are read from tensors, so that they follow an edit to `new_cache`."""
    layers = model.new_cache(1, 1, int8=int8, dtype=dtype, device="meta").layers
    wanted = caching(model)
    return [layer for layer, keeper in zip(layers, keepers(model), strict=True) if keeper in wanted]


def number_bytes(
    model: GPT, int8: bool = False, dtype: torch.dtype | None = None
) -> tuple[int, int]:
    """Bytes for each number, and for each vector's scale."""
    for layer in _one_token(model, int8, dtype):
        return layer.buffers[0].itemsize, layer.buffers[-1].itemsize if int8 else 0
    return 0, 0


def row_bytes(
    model: GPT, int8: bool = False, dtype: torch.dtype | None = None
) -> Callable[[int], int]:
    """The bytes of one row of the cache, as a function of its length."""
    stored = [KVCache([layer]).nbytes for layer in _one_token(model, int8, dtype)]
    return partial(_held_bytes, stored, describe(model))


def _held_bytes(stored: list[int], layout: Layout, length: int) -> int:
    pairs = zip(stored, layout.layers, strict=True)
    return layout.fixed_bytes + sum(size * layer.held(length) for size, layer in pairs)


def measure(
    model: GPT, rows: int, length: int, int8: bool = False, dtype: torch.dtype | None = None
) -> int:
    """The bytes that `model.new_cache` would allocate."""
    return rows * row_bytes(model, int8, dtype)(length)


def token_bytes(model: GPT, int8: bool = False, dtype: torch.dtype | None = None) -> int:
    """What a token adds to the cache, until the windows are full."""
    return KVCache(_one_token(model, int8, dtype)).nbytes


def growth(model: GPT, int8: bool = False, dtype: torch.dtype | None = None) -> dict[str, int]:
    return describe(model).growth(*number_bytes(model, int8, dtype))


def attention_kind(model: GPT) -> str:
    return describe(model).description()


def as_mha(model: GPT) -> Layout:
    """The same model with a key and a value for every query head, in every layer."""
    config, layout = model.config, describe(model)
    streams = ((config.n_head, config.head_dim),) * 2
    return replace(layout, layers=[Layer(config.n_head, streams)] * config.n_layer, states=[])
