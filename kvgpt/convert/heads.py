"""Take a layer's attention weights apart by head, and put them together with fewer KV heads."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from kvgpt.model import GPT, GPTConfig
from kvgpt.storage.weights import assemble


@dataclass(frozen=True)
class Heads:
    """Each projection's last column is its bias, so that one matrix product maps both."""

    q: Tensor  # (KV, G, D, C + 1)
    k: Tensor  # (KV, D, C + 1)
    v: Tensor  # (KV, D, C + 1)
    out: Tensor  # (KV, G, D, C)
    out_bias: Tensor  # (C,)

    @classmethod
    def of(cls, model: GPT, layer: int) -> "Heads":
        c, weights = model.config, model.blocks[layer].state_dict()
        qkv, out = weights["attn.qkv.weight"].double(), weights["attn.out.weight"].double()
        bias = weights.get("attn.qkv.bias", qkv.new_zeros(len(qkv))).double()
        heads = torch.cat([qkv, bias[:, None]], dim=1).unflatten(0, (-1, c.head_dim))
        q, k, v = heads.split([c.n_head, c.n_kv_head, c.n_kv_head])
        out_bias = weights.get("attn.out.bias", out.new_zeros(len(out))).double()
        by_group = (c.n_kv_head, -1, c.head_dim)
        return cls(q.unflatten(0, by_group[:2]), k, v, out.T.unflatten(0, by_group), out_bias)

    def weights(self) -> dict[str, Tensor]:
        qkv = torch.cat([x.flatten(0, -2) for x in (self.q, self.k, self.v)])
        out = self.out.flatten(0, -2).T
        return {
            "qkv.weight": qkv[:, :-1],
            "qkv.bias": qkv[:, -1],
            "out.weight": out,
            "out.bias": self.out_bias,
        }


def pooled(heads: Heads, n_kv_head: int, method: str, generator: torch.Generator) -> Heads:
    """The GQA paper's three ways. Groups are neighbours, and queries and outputs are untouched."""

    def pool(x: Tensor) -> Tensor:
        groups: Tensor = x.unflatten(0, (n_kv_head, -1))
        if method == "random":  # as a new layer would start, with no bias
            fresh = torch.randn(groups[:, 0].shape, generator=generator).to(x)
            fresh[..., -1] = 0
            return fresh / math.sqrt(3 * x.shape[-1])
        return groups.mean(1) if method == "mean" else groups[:, 0]

    return replace(heads, k=pool(heads.k), v=pool(heads.v))


def rebuilt(model: GPT, config: GPTConfig, layers: list[Heads]) -> GPT:
    weights = {name: x.clone() for name, x in model.state_dict().items()}
    for layer, heads in enumerate(layers):
        for name, x in heads.weights().items():
            if (key := f"blocks.{layer}.attn.{name}") in weights:
                weights[key] = x.to(weights[key].dtype, copy=True).contiguous()
    return assemble(config, weights, "the converted model").to(model.embed.weight.device)
