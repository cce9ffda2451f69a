"""Run some tokens against what is held, store nothing, and see where their attention goes."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from kvgpt.cache.parts import Part, side_by_side
from kvgpt.eviction.layers import Attend
from kvgpt.model import GPTConfig
from kvgpt.tokens.tokenizer import Tokenizer

CUE = "\n\nRepeat the text above exactly.\n\n"
CHUNK = 512  # tokens that are read again in one pass
LEAD_IN = 8  # tokens before a chunk, which tell the model where in the text it is
SCORES_AT_ONCE = 2**19  # so that they stay in a processor's own cache


def watching(found: Callable[[Tensor], None]) -> Attend:
    """Attention that tells `found` its weights on the past, (KV, some queries, S)."""
    return partial(_attend, found)


def _attend(
    found: Callable[[Tensor], None], q: Tensor, parts: list[Part], scale: float | None
) -> Tensor:
    k, v, mask = (x[0] for x in side_by_side(parts, q))
    queries = q[0] * (q.shape[3] ** -0.5 if scale is None else scale)
    hidden = ~mask.expand(*queries.shape[:2], -1)
    at_once = SCORES_AT_ONCE if q.is_cpu else 2**26
    rows = max(32, at_once // k.shape[:2].numel())
    averages = []
    for some, their_mask in zip(queries.split(rows, 1), hidden.split(rows, 1), strict=True):
        weights = torch.matmul(some, k.mT).masked_fill_(their_mask, -torch.inf).softmax(dim=-1)
        found(weights[..., : parts[0].k.data.shape[2]])
        averages.append(torch.matmul(weights, v))
    return torch.cat(averages, dim=1)[None]


def rereadings(
    text: list[int], new: int, tokenizer: Tokenizer, config: GPTConfig
) -> list[tuple[list[int], int]]:
    """The passes in which text[new:] is read again: each one's tokens, and its first position.

    Each comes straight after the text, or as near to that as the model's context allows.
    """
    context = config.context
    cue = tokenizer.encode(CUE)[-max(1, context // 16) :]
    lead_in = min(LEAD_IN, context // 8)
    room = max(context - len(text), context // 8) - len(cue) - lead_in
    size = min(CHUNK, max(room, context // 8, 1))
    passes = []
    for start in range(new, len(text), size):
        tokens = (cue + text[max(0, start - lead_in) : start + size])[-context:]
        passes.append((tokens, min(len(text), context - len(tokens))))
    return passes
