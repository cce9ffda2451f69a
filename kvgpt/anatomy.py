"""What a model's cache is made of, in words and in bytes. Every figure comes from its tensors."""

from collections import Counter

import torch

from kvgpt.kinds import head_kind
from kvgpt.model import GPT, KVCache


def bytes_per_token(cache: KVCache) -> int:
    return sum(buffer[0, :, 0].nbytes for layer in cache.layers for buffer in layer.buffers)


def measure(
    model: GPT, rows: int, length: int, int8: bool = False, dtype: torch.dtype | None = None
) -> int:
    """The bytes that such a cache would take, without allocating it."""
    return model.new_cache(rows, length, int8=int8, dtype=dtype, device="meta").nbytes


def attention_kind(model: GPT) -> str:
    config = model.config
    if config.attention == "grouped":
        heads = f"{config.n_head} query heads, {config.n_kv_head} KV"
        kind = f"{head_kind(config.n_head, config.n_kv_head)} ({heads})"
    else:
        kind = "MLA (latent)" if config.attention == "latent" else config.attention
    if windows := [attn.window for attn in model.attentions() if attn.window]:
        kind += f", window of {max(windows)} in {len(windows)} of {config.n_layer} layers"
    return kind


def formula(model: GPT, cache: KVCache) -> str:
    """Such as "2 (keys, values) x 4 layers x 2 KV heads x 32 wide x 4 bytes = 2,048 bytes"."""
    layers: Counter[tuple[tuple[str, ...], int, int]] = Counter()
    for attn in model.attentions():
        for shape in dict.fromkeys(attn.streams.values()):
            layers[tuple(name for name, s in attn.streams.items() if s == shape), *shape] += 1
    first, last = cache.layers[0].buffers[0], cache.layers[0].buffers[-1]
    terms = []
    for (names, heads, width), count in layers.items():
        vector = f"{width} wide x {first.itemsize} bytes"
        if first.dtype == torch.int8:
            vector = f"({width} wide x 1 byte + {last.itemsize} for the scale)"
        terms.append(
            f"{len(names)} ({', '.join(names)}) x {count} layers x {heads} KV heads x {vector}"
        )
    return f"{' + '.join(terms)} = {bytes_per_token(cache):,} bytes"


def mha_bytes_per_token(model: GPT) -> int:
    """The same model with a key and a value for every query head."""
    config = model.config
    return 2 * config.n_layer * config.n_head * config.head_dim * model.embed.weight.itemsize
