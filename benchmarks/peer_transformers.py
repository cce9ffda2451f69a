"""transformers on our model's own weights, in a bare greedy loop."""

import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers

from kvgpt.common.device import clock
from kvgpt.model import GPT, KVCache
from kvgpt.storage.huggingface import export
from kvgpt.tokens.tokenizer import Tokenizer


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


def static_batches(peer: Any, chats: list[tuple[list[int], int]], room: int) -> None:
    """At its best: it is told each answer's length, so it sorts them and fills `room` tokens."""
    waiting = sorted(chats, key=lambda chat: chat[1])
    while waiting:
        sizes = range(1, len(waiting) + 1)
        longest = [max(len(p) for p, _ in waiting[:n]) + waiting[n - 1][1] for n in sizes]
        count = max(n for n in sizes if n * longest[n - 1] <= room)
        group, waiting = waiting[:count], waiting[count:]
        width, new = max(len(p) for p, _ in group), group[-1][1]
        tokens = torch.tensor([[-1] * (width - len(p)) + p for p, _ in group], device=peer.device)
        peer.generate(
            tokens.clamp(min=0),
            attention_mask=tokens >= 0,
            max_new_tokens=new,
            eos_token_id=None,
            pad_token_id=0,
        )


def continuous_batches(peer: Any, chats: list[tuple[list[int], int]], room: int) -> None:
    settings = transformers.ContinuousBatchingConfig(
        page_size=16, num_blocks=room // 16, max_batch_tokens=512
    )
    generation = transformers.GenerationConfig(do_sample=False, eos_token_id=-1)
    with peer.continuous_batching_context_manager(
        generation, continuous_batching_config=settings
    ) as manager:
        for prompt, new in chats:
            manager.add_request(prompt, max_new_tokens=new)
        tokens = sum(len(manager.get_result(timeout=600).generated_tokens) for _ in chats)
    if tokens != sum(new for _, new in chats):
        raise RuntimeError("transformers did not finish the requests")
