"""Checks and shortcuts on logits. The sampling itself is `sample`, in generate.py."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from kvgpt.model import GPT
from kvgpt.options import Sampling
from kvgpt.tokens.tokenizer import Tokenizer

Sample = Callable[[Tensor, Tensor, Sampling], Tensor]
LOGITS_AT_ONCE = 2**22  # sampling makes several copies of them, and top-p sorts them


def checking_logits(sample: Sample) -> Sample:
    """Sample in fp32, a few rows at a time, and give -1 for a row whose logits are not finite.

    To raise an error for such a row at once would mean waiting for the GPU at every step.
    """

    @functools.wraps(sample)
    def safely(logits: Tensor, draws: Tensor, settings: Sampling) -> Tensor:
        rows = max(1, LOGITS_AT_ONCE // logits.shape[1])
        if len(logits) > rows:
            parts = zip(logits.split(rows), draws.split(rows), strict=True)
            return torch.cat([safely(some, their_draws, settings) for some, their_draws in parts])
        logits = logits.float()
        finite = logits.amax(dim=-1, keepdim=True).abs_() < torch.inf
        return sample(logits, draws, settings).where(finite, -1)

    return safely


def likeliest_first(probabilities: Tensor, ids: Tensor, top_p: float) -> tuple[Tensor, Tensor]:
    """Both, sorted by probability. It may leave out tokens that are too rare for top-p to keep."""
    count = probabilities.shape[-1]
    if probabilities.is_cpu:  # sorting is slow here, and a GPU would have to wait for the count
        could_be_kept = probabilities >= (1 - top_p) / count
        count = max(1, int(could_be_kept.sum(dim=-1).max()))
    probabilities, order = probabilities.topk(count)
    return probabilities, ids.gather(-1, order)


def ids_with_no_text(model: GPT, tokenizer: Tokenizer) -> Tensor | None:
    """A mask over the vocabulary, which is often padded past the tokenizer's. None if it is not."""
    unusable = torch.ones(model.config.vocab_size, dtype=torch.bool)
    unusable[torch.from_numpy(tokenizer.valid_ids)] = False
    return unusable.to(model.embed.weight.device) if unusable.any() else None
