"""Beam search: keep the likeliest few continuations, and return the best that has ended."""

import math
from collections.abc import Collection
from dataclasses import dataclass, field

from torch import Tensor

from kvgpt.common.errors import UserError
from kvgpt.decoding.completion import NOT_FINITE


@dataclass
class Beams:
    width: int
    max_new_tokens: int
    eos_ids: Collection[int]
    live: list[tuple[float, list[int]]] = field(default_factory=lambda: [(0.0, [])])
    ended: list[tuple[float, list[int]]] = field(default_factory=list)  # by score per token

    def step(self, logits: Tensor) -> list[tuple[int, int]]:
        """From a row of logits for each beam, each next beam's (parent, token). Empty: over."""
        totals = logits.log_softmax(-1) + logits.new_tensor([[score] for score, _ in self.live])
        # Enough candidates that `width` go on even if every end-of-text token is among them.
        best = totals.flatten().topk(min(totals.numel(), self.width * (1 + len(self.eos_ids))))
        live: list[tuple[float, list[int]]] = []
        length, moves = len(self.live[0][1]) + 1, []
        for rank, (score, index) in enumerate(zip(*(x.tolist() for x in best), strict=True)):
            if math.isnan(score):  # which topk ranks first
                raise UserError(NOT_FINITE)
            parent, token = divmod(index, logits.shape[1])
            tokens = [*self.live[parent][1], token]
            if token in self.eos_ids or length == self.max_new_tokens:
                if rank < self.width:
                    self.ended.append((score / length, tokens))
            elif len(live) < self.width and score > -float("inf"):
                live.append((score, tokens))
                moves.append((parent, token))
        self.live, self.ended = live, sorted(self.ended, reverse=True)[: self.width]
        if live and len(self.ended) == self.width and live[0][0] / length <= self.ended[-1][0]:
            return []
        return moves
