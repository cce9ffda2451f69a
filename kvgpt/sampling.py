"""Choose the next token from the logits, on their device."""

import torch
from torch import Tensor

from kvgpt.model import GPT
from kvgpt.options import Sampling
from kvgpt.tokenizer import Tokenizer

LOGITS_AT_ONCE = 2**22  # sampling makes several copies of them, and top-p sorts them


class Sampler:
    def __init__(self, model: GPT, tokenizer: Tokenizer) -> None:
        # A model's vocabulary is often padded past its tokenizer's. Those ids have no text.
        unusable = torch.ones(model.config.vocab_size, dtype=torch.bool)
        unusable[torch.from_numpy(tokenizer.valid_ids)] = False
        self.unusable = unusable.to(model.embed.weight.device) if unusable.any() else None

    def usable(self, logits: Tensor) -> Tensor:
        logits = logits.float()
        return logits if self.unusable is None else logits.masked_fill(self.unusable, -torch.inf)

    def __call__(self, logits: Tensor, draws: Tensor, settings: Sampling) -> Tensor:
        """(B, 1) tokens from (B, vocab) logits and (B, 1) random numbers in (0, 1].

        Each row brings its own random number, so its text does not depend on its neighbours.
        A row whose logits are not finite gets -1: to raise here would mean waiting for the GPU.
        """
        rows = max(1, LOGITS_AT_ONCE // logits.shape[1])
        if len(logits) > rows:
            parts = zip(logits.split(rows), draws.split(rows), strict=True)
            return torch.cat([self(some, their_draws, settings) for some, their_draws in parts])
        logits = self.usable(logits)
        if settings.temperature < 1e-6:
            top, picked = logits.max(-1, keepdim=True)
            return picked.where(top < torch.inf, -1)
        logits, ids = logits / settings.temperature, None
        if settings.top_k:
            logits, ids = logits.topk(min(settings.top_k, logits.shape[-1]))
        chances = logits.softmax(-1)
        if settings.top_p < 1:
            if ids is None:
                k = chances.shape[-1]
                if chances.is_cpu:  # sorting is slow here, and tokens this rare cannot make the cut
                    k = max(1, int((chances >= (1 - settings.top_p) / k).sum(-1).max()))
                chances, ids = chances.topk(k)
            chances = chances * (chances.cumsum(-1) - chances < max(settings.top_p, 1e-30))
        running = chances.cumsum(-1)
        picked = torch.searchsorted(running, draws * running[:, -1:]).clamp(
            max=running.shape[1] - 1
        )
        picked = picked if ids is None else ids.gather(-1, picked)
        return picked.where(running[:, -1:] > 0, -1)
