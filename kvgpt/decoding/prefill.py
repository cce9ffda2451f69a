"""Read many tokens into a cache, a chunk at a time."""

import math
from collections import deque
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from kvgpt.cache.calibration import calibrate
from kvgpt.cache.describe import longest_that_matters
from kvgpt.cache.precision import Precision
from kvgpt.common import samples
from kvgpt.common.cores import give_way
from kvgpt.fast.eager import good_kernels
from kvgpt.fast.prompts import PromptPath
from kvgpt.model import GPT, KVCache
from kvgpt.tokens.tokenizer import Tokenizer

MASK_BUDGET = 2**29  # bytes, for one chunk in one layer


def chunk_size(model: GPT) -> int:
    """Tokens read at once. Chunks keep memory in proportion to the prompt, not its square."""
    return 512 if model.embed.weight.is_cpu else 2048


def choose_precision(bits: int, model: GPT, tokenizer: Tokenizer) -> Precision:
    """For 4 bits, the model first reads a few hundred tokens of prose and code."""
    if bits != 4:
        return Precision(bits)
    text = tokenizer.encode(samples.prose()[:2000] + samples.code()[-2000:])
    with good_kernels(model):
        return Precision(bits, calibrate(model, text))


class Reader(PromptPath):
    """Reads prompts, a chunk at a time."""

    def chunk_at(self, start: int, rows: int) -> int:
        """How many tokens to read from this position: fewer, if their mask would be too large."""
        usual = chunk_size(self.model)
        if not self.needs_mask:
            return usual
        at_worst = 16 * self.model.config.n_head  # bytes a pair: a few fp32 scores for each head
        if rows * usual * (start + usual) * at_worst <= MASK_BUDGET:
            return usual
        # T new tokens make T * (start + T) pairs.
        pairs = MASK_BUDGET // (rows * self.bytes_per_pair)
        fitting = (math.isqrt(start**2 + 4 * pairs) - start) // 2
        return max(1, min(usual, fitting))

    def chunks(
        self, cache_for: Callable[[int], KVCache], tokens: Tensor, start: int
    ) -> Iterator[Tensor]:
        """Store `tokens` (B, T) from position `start` on, and yield each chunk's features.

        `cache_for(length)` is the cache of those rows, cut to this length.
        """
        self.warm_up()
        while tokens.shape[1]:
            give_way()
            before = longest_that_matters(self.model, start)  # a ring holds fewer
            count = min(tokens.shape[1], self.chunk_at(before, len(tokens)))
            chunk, tokens = tokens[:, :count], tokens[:, count:]
            with self.kernels(chunk.numel()):
                features = self.model.features(chunk, start, cache_for(start + count))
            yield features
            start += count

    def read(self, cache_for: Callable[[int], KVCache], tokens: list[int], start: int) -> Tensor:
        """Store one row's tokens from position `start`. Returns the last logits, (1, vocab)."""
        (last,) = deque(self.chunks(cache_for, self.row(tokens), start), maxlen=1)
        return self.logits(last[:, -1])

    def read_uncached(self, tokens: list[int]) -> Tensor:
        self.warm_up()
        with self.kernels(len(tokens)):
            features = self.model.features(self.row(tokens))
        return self.logits(features[:, -1])

    def row(self, tokens: list[int]) -> Tensor:
        return torch.tensor([tokens], device=self.model.embed.weight.device)

    def logits(self, features: Tensor) -> Tensor:
        with good_kernels(self.model, 1, multiply=self.paths.multiply):
            return self.model.logits(features)
