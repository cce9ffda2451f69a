"""An estimate of generation's peak memory, so that what cannot fit is refused.

It counts the tensors that model.py's own blocks make. A variant is counted as if it were MHA.
"""

import torch

from kvgpt.cache.describe import measure
from kvgpt.common.device import scratch_budget
from kvgpt.decoding.logits import LOGITS_AT_ONCE
from kvgpt.decoding.prefill import chunk_size
from kvgpt.eviction.evictor import Budget
from kvgpt.fast.gpu.fused import has_fused_kernels
from kvgpt.model import GPT, GPTConfig
from kvgpt.options import Generating

MLP_TENSORS = {"gelu": 2, "relu2": 3, "swiglu": 4}  # how many of width mlp_dim each kind makes


def workspace_bytes(device: torch.device) -> int:
    """What cuBLAS keeps: a workspace for the main stream, and one for graphs or gradients."""
    if device.type != "cuda":
        return 0
    return 2 * (2**25 if torch.cuda.get_device_capability(device) >= (9, 0) else 2**23)


def head_widths(config: GPTConfig) -> tuple[int, int]:
    """The numbers in one token's queries, and in its keys."""
    kv_heads = config.n_kv_head if config.attention == "grouped" else config.n_head
    return config.n_head * config.head_dim, kv_heads * config.head_dim


def forward_bytes(config: GPTConfig, itemsize: int, tokens: int, in_attention: int = 0) -> int:
    """The fullest moment of a pass that keeps nothing for a backward one."""
    queries, keys = head_widths(config)
    mlp = itemsize * MLP_TENSORS[config.mlp] * config.mlp_dim
    attention = itemsize * (queries + 2 * keys) + 12 * queries  # RoPE works in fp32
    throughout = 3 * itemsize * config.n_embd + 8 * config.head_dim
    return tokens * throughout + max(tokens * mlp, tokens * attention + in_attention)


def generation_bytes(model: GPT, rows: int, chunk: int, length: int, copied: bool) -> int:
    """What it takes, beside weights and cache, to read `chunk` tokens at once and decode `rows`.

    A paged or 8-bit cache is `copied`, a part at a time, for PyTorch's attention to read.
    """
    config, weight = model.config, model.embed.weight
    budget = scratch_budget(weight.device)
    copy = min(measure(model, 1, length) // config.n_layer, budget) if copied else 0
    prefill = forward_bytes(config, weight.itemsize, chunk, copy)
    logits = rows * config.vocab_size
    step = forward_bytes(config, weight.itemsize, rows, min(rows * copy, budget))
    sampling = 24 * min(logits, LOGITS_AT_ONCE)
    decode = 2 * weight.itemsize * logits + max(step, sampling)
    return workspace_bytes(weight.device) + weight.itemsize * logits + max(prefill, decode)


def request_bytes(
    model: GPT, options: Generating, rows: int, length: int, budget: Budget | None
) -> int:
    """All that `generate` takes beside the weights, for texts of up to `length` tokens."""
    if not options.cache:  # the whole text is read at once
        has_mask = options.compile is False or not has_fused_kernels(model.embed.weight)
        return generation_bytes(model, rows, length, length, False) + 8 * length**2 * has_mask
    chunk = min(max(1, length - options.max_new_tokens), chunk_size(model))
    bits = options.cache_bits
    cache = measure(model, rows, length, bits)
    if budget:
        cache = budget.bytes_needed(model, rows, bits, length)
    return cache + generation_bytes(model, rows, chunk, length, bool(bits or budget))
