"""Infini-attention (Munkhdalai et al., 2024), with the linear update.

A token attends within its own segment, and recalls all earlier segments from a fixed memory. The
segment that is under way gathers in a second state, which joins the memory when the segment ends.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kvgpt.model import VARIANTS, GPTConfig, GroupedAttention, LayerCache, Rotary, State, attend


class InfiniAttention(GroupedAttention):
    def __init__(self, config: GPTConfig, layer: int, segment: int = 8) -> None:
        super().__init__(config, layer)
        KV, D = config.n_kv_head, config.head_dim
        self.window = segment
        # The extra column adds up the keys, to divide by.
        self.finished = State(KV, D, D + 1)  # whole segments
        self.everything = State(KV, D, D + 1)  # those, and the one under way
        self.mix = nn.Parameter(torch.zeros(config.n_head))

    def visible(self, pos: Tensor, key_pos: Tensor) -> Tensor:
        start = (pos - pos % self.window)[:, None, :, None]
        return super().visible(pos, key_pos) & (key_pos[:, None, None, :] >= start)

    def forward(self, x: Tensor, pos: Tensor, rope: Rotary, cache: LayerCache | None) -> Tensor:
        q, k, v = self.project(x)
        recalled = self.recall(q, k, v, pos, cache).to(q.dtype)
        (k, v), key_pos = self.remember(cache, pos, rope(k), v)
        local = attend(rope(q), k, v, self.visible(pos, key_pos))
        share = self.mix.sigmoid()[:, None, None]
        return self.join_heads(share * recalled + (1 - share) * local)

    def recall(
        self, q: Tensor, k: Tensor, v: Tensor, pos: Tensor, cache: LayerCache | None
    ) -> Tensor:
        """What each query finds in the segments before its own, (B, H, T, D)."""
        q = (F.elu(q.float()) + 1).unflatten(1, (k.shape[1], -1))  # (B, KV, G, T, D)
        k, v = F.elu(k.float()) + 1, F.pad(v.float(), (0, 1), value=1.0)
        finished, everything = self.finished.read(cache, pos), self.everything.read(cache, pos)

        # A query in a later segment than the last stored token's recalls all that was stored.
        start = pos - pos % self.window  # (B, T)
        moved_on = start >= pos[:, :1]
        old = torch.where(
            moved_on[:, None, None, :, None], q @ everything[:, :, None], q @ finished[:, :, None]
        )
        earlier = pos[:, None, :] < start[:, :, None]  # (B, T, T), among the new tokens
        found = old + (q @ k[:, :, None].mT * earlier[:, None, None]) @ v[:, :, None]

        base = torch.where(moved_on[:, -1, None, None, None], everything, finished)
        self.finished.write(cache, pos, base + (k * earlier[:, None, -1, :, None]).mT @ v)
        self.everything.write(cache, pos, everything + k.mT @ v)
        return (found[..., :-1] / (found[..., -1:] + 1e-6)).flatten(1, 2)


VARIANTS["infini"] = InfiniAttention
