"""A built model's cache as a Layout, from the streams that its attention declares."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

from kvgpt.cache.layout import Layer, Layout
from kvgpt.model import GPT, KVCache


def describe(model: GPT) -> Layout:
    config = model.config
    latent = config.attention == "latent"
    layers = [
        Layer(config.n_head, tuple(attn.streams.values()), attn.window, latent, tuple(attn.streams))
        for attn in model.attentions()
    ]
    return Layout.of_run(layers, config.attention)


def _one_token(model: GPT, int8: bool, dtype: torch.dtype | None) -> KVCache:
    """Sizes are read from tensors, so that they follow an edit to `new_cache`."""
    return model.new_cache(1, 1, int8=int8, dtype=dtype, device="meta")


def number_bytes(model: GPT, int8: bool = False) -> tuple[int, int]:
    """Bytes for each number, and for each vector's scale."""
    buffers = _one_token(model, int8, None).layers[0].buffers
    return buffers[0].itemsize, buffers[-1].itemsize if int8 else 0


def row_bytes(
    model: GPT, int8: bool = False, dtype: torch.dtype | None = None
) -> Callable[[int], int]:
    """The bytes of one row of the cache, as a function of its length."""
    stored = [KVCache([layer]).nbytes for layer in _one_token(model, int8, dtype).layers]
    return partial(_held_bytes, stored, describe(model).layers)


def _held_bytes(stored: list[int], layers: list[Layer], length: int) -> int:
    return sum(size * layer.held(length) for size, layer in zip(stored, layers, strict=True))


def measure(
    model: GPT, rows: int, length: int, int8: bool = False, dtype: torch.dtype | None = None
) -> int:
    """The bytes that `model.new_cache` would allocate."""
    return rows * row_bytes(model, int8, dtype)(length)


def attention_kind(model: GPT) -> str:
    return describe(model).description()


def as_mha(model: GPT) -> Layout:
    """The same model with a key and a value for every query head."""
    config, layout = model.config, describe(model)
    streams = ((config.n_head, config.head_dim),) * 2
    return replace(layout, layers=[Layer(config.n_head, streams)] * config.n_layer)
