"""transformers on our model's own weights, in a bare greedy loop."""

import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers

from kvgpt.device import clock
from kvgpt.huggingface import export
from kvgpt.model import GPT, KVCache
from kvgpt.tokenizer import Tokenizer


def twin(model: GPT, dtype: torch.dtype) -> Any:
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        export(model, Tokenizer(), Path(folder) / "model")
        peer = transformers.AutoModelForCausalLM.from_pretrained(f"{folder}/model", dtype=dtype)
        return peer.to(model.embed.weight.device)


@torch.no_grad()
def prefill_rate(peer: Any, prompt: list[int]) -> float:
    tokens = torch.tensor([prompt], device=peer.device)
    peer(tokens[:, :8])
    start = clock(peer.device)
    peer(tokens, logits_to_keep=1)
    return len(prompt) / (clock(peer.device) - start)


@torch.no_grad()
def decode_rate(peer: Any, filled: KVCache, new: int, static: bool, seconds: float = 4) -> float:
    """It starts from a copy of our cache, as its own 16-bit prefill can take many minutes."""
    rows, _, length, _ = filled.layers[0].buffers[0].shape
    cache, forward = transformers.DynamicCache(config=peer.config), peer.forward
    if static:
        cache = transformers.StaticCache(config=peer.config, max_cache_len=length + new + 4)
        mode = "reduce-overhead" if peer.device.type == "cuda" else None
        forward = torch.compile(peer.forward, mode=mode, dynamic=False)
    for index, layer in enumerate(filled.layers):
        cache.update(*(x.to(peer.dtype, copy=True) for x in layer.buffers), index)
    tokens, start, warm = (
        torch.ones(rows, 1, dtype=torch.long, device=peer.device),
        0.0,
        1 + 2 * static,
    )
    for step in range(1, warm + new + 1):
        pos = torch.full_like(tokens, length + step - 1)
        tokens = forward(tokens, position_ids=pos, past_key_values=cache).logits.argmax(-1)
        if step == warm:
            start = clock(peer.device)
        elif step > warm and peer.device.type == "cpu" and clock(peer.device) - start > seconds:
            break
    return rows * (step - warm) / (clock(peer.device) - start)
