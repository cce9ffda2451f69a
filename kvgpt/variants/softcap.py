"""A soft cap on the scores, as in Gemma 2. It shows how to change the scores before the softmax.

A score can grow without limit in training, until one key takes all the weight and the gradients
vanish. tanh leaves small scores as they are, and keeps large ones below the cap.
"""

import torch
from torch import Tensor

from kvgpt.model import GPTConfig, GroupedAttention, LayerCache, Rotary, average, score


class SoftcapAttention(GroupedAttention):
    def __init__(self, config: GPTConfig, layer: int, cap: float = 50.0) -> None:
        super().__init__(config, layer)
        if not 0 < cap <= 1e4:
            raise ValueError(f"cap must be above 0, and at most 10,000, not {cap}")
        self.cap = cap

    def forward(self, x: Tensor, pos: Tensor, rope: Rotary, cache: LayerCache | None) -> Tensor:
        q, k, v = self.project(x)
        (k, v), key_pos = self.remember(cache, pos, rope(k), v)

        # `score` and `average` are the two halves of `attend`.
        scores = score(rope(q), k)  # (B, H, T, S)
        scores = self.cap * torch.tanh(scores / self.cap)
        return self.join_heads(average(scores, v, self.visible(pos, key_pos)))
