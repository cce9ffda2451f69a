"""A built model's cache as a Layout, from the streams and states that its attention declares."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

from kvgpt.cache.four_bits import WHOLE_TOKENS
from kvgpt.cache.layout import Layer, Layout
from kvgpt.cache.precision import Precision
from kvgpt.common.tidy import once_a_call
from kvgpt.model import GPT, Attention, KVCache, LayerCache, State, keepers


@once_a_call
def _keepers(model: GPT) -> list[Attention | State]:
    return keepers(model)


def _attentions(model: GPT) -> list[Attention]:
    return [keeper for keeper in _keepers(model) if isinstance(keeper, Attention)]


@once_a_call
def describe(model: GPT) -> Layout:
    config = model.config
    latent = config.attention == "latent"
    layers = [
        Layer(config.n_head, tuple(attn.streams.values()), attn.window, latent, tuple(attn.streams))
        for attn in _attentions(model)
    ]
    states = [
        (name.rpartition(".")[2], math.prod(module.shape))
        for name, module in (model.named_modules() if has_state(model) else [])
        if isinstance(module, State)
    ]
    return Layout.of_run(layers, states, config.n_layer, config.attention)


def caching(model: GPT) -> list[Attention]:
    """The attention layers that store something for each token."""
    return [attn for attn in _attentions(model) if attn.streams]


def borrowing(model: GPT) -> list[Attention]:
    """Those that keep nothing at all, and so can only read what another layer has stored."""
    return [attn for attn in _attentions(model) if not attn.streams and keepers(attn) == [attn]]


def has_state(model: GPT) -> bool:
    return any(isinstance(keeper, State) for keeper in _keepers(model))


def longest_that_matters(model: GPT, length: int, bits: int = 0) -> int:
    """Once every ring has filled, a longer text changes nothing about the shapes in a step."""
    longest = max((attn.window or length for attn in caching(model)), default=0)
    if bits == 4:
        longest = max(longest, WHOLE_TOKENS.window)
    return min(length, longest + 1)


@once_a_call
def _one_token(model: GPT, bits: int, dtype: torch.dtype | None) -> list[LayerCache]:
    """Sizes are read from tensors, so that they follow an edit to `new_cache`."""
    layers = Precision(bits).new_cache(model, 1, 1, dtype, "meta").layers
    wanted = caching(model)
    pairs = zip(layers, _keepers(model), strict=True)
    return [getattr(layer, "inner", layer) for layer, keeper in pairs if keeper in wanted]


def number_bytes(model: GPT, bits: int = 0, dtype: torch.dtype | None = None) -> tuple[float, int]:
    """Bytes for each number, and for each vector's scale. `bits` is as in Precision."""
    for layer in _one_token(model, bits, dtype):
        number = 0.5 if bits == 4 else layer.buffers[0].itemsize
        return number, layer.buffers[-1].itemsize if bits else 0
    return 0, 0


def row_bytes(model: GPT, bits: int = 0, dtype: torch.dtype | None = None) -> Callable[[int], int]:
    """The bytes of one row of the cache, as a function of its length."""
    stored = [KVCache([layer]).nbytes for layer in _one_token(model, bits, dtype)]
    layout = describe(model)
    fixed = layout.fixed_bytes(*number_bytes(model, bits, dtype))
    return partial(_held_bytes, stored, layout.layers, fixed)


def _held_bytes(stored: list[int], layers: list[Layer], fixed: int, length: int) -> int:
    return fixed + sum(size * x.held(length) for size, x in zip(stored, layers, strict=True))


def measure(
    model: GPT, rows: int, length: int, bits: int = 0, dtype: torch.dtype | None = None
) -> int:
    """The bytes that `new_cache` would allocate."""
    return rows * row_bytes(model, bits, dtype)(length)


def token_bytes(model: GPT, bits: int = 0, dtype: torch.dtype | None = None) -> int:
    """What a token adds to the cache, until the windows are full."""
    return KVCache(_one_token(model, bits, dtype)).nbytes


def growth(model: GPT, bits: int = 0, dtype: torch.dtype | None = None) -> dict[str, int]:
    return describe(model).growth(*number_bytes(model, bits, dtype))


def attention_kind(model: GPT) -> str:
    return describe(model).description()


def as_mha(model: GPT) -> Layout:
    """The same model with a key and a value for every query head, in every layer."""
    config, layout = model.config, describe(model)
    streams = ((config.n_head, config.head_dim),) * 2
    return replace(layout, layers=[Layer(config.n_head, streams)] * config.n_layer, states=[])
