"""A built model's cache as a Layout, from the streams that its attention declares."""

from dataclasses import replace

import torch

from kvgpt.cache.layout import Layer, Layout
from kvgpt.model import GPT


def describe(model: GPT) -> Layout:
    config = model.config
    latent = config.attention == "latent"
    layers = [
        Layer(config.n_head, tuple(attn.streams.values()), attn.window, latent, tuple(attn.streams))
        for attn in model.attentions()
    ]
    return Layout.of_run(layers, config.attention)


def number_bytes(
    model: GPT, int8: bool = False, dtype: torch.dtype | None = None
) -> tuple[int, int]:
    """Bytes for each number, and for each vector's scale."""
    itemsize = (dtype or model.embed.weight.dtype).itemsize
    return (1, itemsize) if int8 else (itemsize, 0)


def measure(
    model: GPT, rows: int, length: int, int8: bool = False, dtype: torch.dtype | None = None
) -> int:
    """The bytes that `model.new_cache` would allocate."""
    return rows * describe(model).sequence_bytes(length, *number_bytes(model, int8, dtype))


def attention_kind(model: GPT) -> str:
    return describe(model).description()


def as_mha(model: GPT) -> Layout:
    """The same model with a key and a value for every query head."""
    config, layout = model.config, describe(model)
    streams = ((config.n_head, config.head_dim),) * 2
    return replace(layout, layers=[Layer(config.n_head, streams)] * config.n_layer)
