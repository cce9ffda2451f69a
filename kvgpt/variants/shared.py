"""Cross-layer attention: each pair of layers has one cache. It shows how layers pass tensors on.

GQA shares keys and values among heads. This shares them among layers too, and halves the cache
again. The first layer of a pair makes them. The second has only queries of its own.
"""

from torch import Tensor, nn

from kvgpt.model import GPTConfig, GroupedAttention, LayerCache, Rotary, attend


class SharedAttention(GroupedAttention):
    def __init__(self, config: GPTConfig, layer: int) -> None:
        super().__init__(config, layer)
        self.borrows = layer % 2 == 1
        if self.borrows:
            if (layer in config.full_layers) != (layer - 1 in config.full_layers):
                raise ValueError(
                    f"layers {layer - 1} and {layer} share a cache: list both in full_layers, "
                    "or neither"
                )
            self.streams = {}  # it keeps nothing
            del self.qkv, self.k_norm
            width = config.n_head * config.head_dim
            self.query = nn.Linear(config.n_embd, width, bias=config.bias != "none")

    def forward(self, x: Tensor, pos: Tensor, rope: Rotary, cache: LayerCache | None) -> Tensor:
        if self.borrows:
            heads = self.query(x).unflatten(-1, (self.config.n_head, -1)).transpose(1, 2)
            q = self.q_norm(heads)  # (B, H, T, D)
            (k, v), key_pos = rope.notes.pop("keys and values")
        else:
            q, k, v = self.project(x)
            (k, v), key_pos = self.remember(cache, pos, rope(k), v)
            rope.notes["keys and values"] = (k, v), key_pos  # of all S tokens, and not a copy
        return self.join_heads(attend(rope(q), k, v, self.visible(pos, key_pos)))
