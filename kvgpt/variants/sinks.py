"""Attention sinks, as in StreamingLLM. It shows how to choose which tokens a cache keeps.

Weights must add up to 1, so a head with nothing to look for gives its weight to the first few
tokens, the sinks. A plain window loses them. This keeps them beside the window, and so can go on
for ever in constant memory.

    slot       0 1 | 2 3 4      two sinks and a window of three,
    position   0 1 | 8 9 7      after token 9
"""

import torch
from torch import Tensor

from kvgpt.model import GPTConfig, GroupedAttention, LayerCache, Rotary, attend, score


class SinkAttention(GroupedAttention):
    def __init__(self, config: GPTConfig, layer: int, sinks: int = 4) -> None:
        super().__init__(config, layer)
        if not 0 < sinks < config.context:
            raise ValueError(f"sinks must be from 1 to {config.context - 1}, not {sinks}")
        self.sinks = sinks
        self.recent = config.window or config.context - sinks
        if layer not in config.full_layers:
            self.window = self.sinks + self.recent  # the slots that the cache needs

    def slot(self, pos: Tensor) -> Tensor:
        in_ring = self.sinks + (pos - self.sinks) % self.recent
        return torch.where(pos < self.sinks, pos, in_ring)

    def occupant(self, slot: Tensor, last: Tensor) -> Tensor:
        in_ring = last - (last - slot) % self.recent
        return torch.where(slot < self.sinks, slot, in_ring)

    def visible(self, pos: Tensor, key_pos: Tensor) -> Tensor:
        if not self.window:  # it is one of the full layers
            return super().visible(pos, key_pos)
        query = pos[:, None, :, None]
        key = key_pos[:, None, None, :]
        kept = (key < self.sinks) | (key > query - self.recent)
        return (key >= 0) & (key <= query) & kept

    def forward(self, x: Tensor, pos: Tensor, rope: Rotary, cache: LayerCache | None) -> Tensor:
        if not self.window:
            return super().forward(x, pos, rope, cache)
        q, k, v = self.project(x)
        (k, v), key_pos = self.remember(cache, pos, rope(k), v)

        # The sinks must not drift further away than the model has ever seen. So distances are
        # counted as if the dropped tokens had never been there. Within the window, that changes
        # none. But the sinks see the query at its place in the cache, and not in the text.
        in_text = rope(q)
        in_cache = Rotary(self.config, pos.clamp(max=self.window - 1))(q)

        # A bias on the sinks' scores makes up the difference. They are in the first slots.
        n = self.sinks
        is_sink = key_pos[:, None, None, :n] < n
        bias = score(in_cache - in_text, k[:, :, :n]) * is_sink.float()  # (B, H, T, n)

        hidden = torch.where(self.visible(pos, key_pos), 0.0, -torch.inf).to(q.dtype)
        for_sinks = (hidden[..., :n] + bias).to(q.dtype)
        for_window = hidden[..., n:].expand(*q.shape[:3], -1)
        mask = torch.cat([for_sinks, for_window], dim=-1)  # (B, H, T, S)
        return self.join_heads(attend(in_text, k, v, mask))
