"""Read many tokens into a cache, and decide which to keep when there are too many."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from kvgpt.fast.eager import good_kernels
from kvgpt.fast.prompts import PromptPath
from kvgpt.model import GPT, KVCache

MASK_BUDGET = 2**29  # bytes, for one chunk in one layer


def context_limit(model: GPT, asked: int | None) -> int:
    """The most tokens that a row may hold."""
    config = model.config
    windowed = all(0 < attn.window <= config.context for attn in model.attentions())
    if windowed and config.positions == "rope" and not asked:
        return 2**62  # no token looks past its window, so the text need never be cut
    return min(asked or config.context, config.context)


def newer_half(tokens: list[int], context: int) -> list[int]:
    """When the context is full, its older half is dropped and the rest is read again."""
    return tokens[(context + 1) // 2 :]


def chunk_size(model: GPT) -> int:
    """Tokens read at once. Chunks keep memory in proportion to the prompt, not its square."""
    return 512 if model.embed.weight.is_cpu else 2048


class Reader(PromptPath):
    """Reads prompts, a chunk at a time."""

    def chunk_at(self, start: int) -> int:
        """How many tokens to read from this position: fewer, if their mask would be too large."""
        usual = chunk_size(self.model)
        if not self.needs_mask:
            return usual
        at_worst = 16 * self.model.config.n_head  # bytes a pair: a few fp32 scores for each head
        if usual * (start + usual) * at_worst <= MASK_BUDGET:
            return usual
        # T new tokens make T * (start + T) pairs.
        pairs = MASK_BUDGET // self.bytes_per_pair
        fitting = (math.isqrt(start**2 + 4 * pairs) - start) // 2
        return max(1, min(usual, fitting))

    def read(self, cache_for: Callable[[int], KVCache], tokens: list[int], start: int) -> Tensor:
        """Store one row's tokens[start:]. Returns the last one's logits, (1, vocab).

        `cache_for(length)` is that row of the cache, cut to this length.
        """
        self.warm_up()
        while start < len(tokens):
            before = max(layer.length for layer in cache_for(start).layers)  # a ring holds fewer
            chunk = tokens[start : start + self.chunk_at(before)]
            features = self.features(cache_for(start + len(chunk)), chunk, start)
            start += len(chunk)
        return self.logits(features)

    def read_uncached(self, tokens: list[int]) -> Tensor:
        self.warm_up()
        return self.logits(self.features(None, tokens, 0))

    def features(self, cache: KVCache | None, tokens: list[int], start: int) -> Tensor:
        row = torch.tensor([tokens], device=self.model.embed.weight.device)
        with self.kernels(len(tokens)):
            return self.model.features(row, start, cache)[:, -1].clone()

    def logits(self, features: Tensor) -> Tensor:
        with good_kernels(self.model, 1):
            return self.model.logits(features)
