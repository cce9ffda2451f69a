"""Read many tokens into a cache."""

import torch
from torch import Tensor

from kvgpt.fast.widen import widened
from kvgpt.model import GPT, KVCache


def chunk_size(model: GPT) -> int:
    """Tokens read at once. Chunks keep memory in proportion to the prompt, not its square."""
    return 512 if model.embed.weight.is_cpu else 2048


def read_chunk(model: GPT, cache: KVCache | None, tokens: list[int], start: int) -> Tensor:
    """Run one row's `tokens` from position `start`. Returns the last one's logits, (1, vocab)."""
    device = model.embed.weight.device
    pos = torch.arange(start, start + len(tokens), device=device)[None]
    with widened(model):
        features = model.features(torch.tensor([tokens], device=device), pos, cache)
        return model.logits(features[:, -1])
