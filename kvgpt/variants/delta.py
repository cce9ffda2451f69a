"""Gated DeltaNet in three layers of four, as in Qwen3-Next. It shows how to keep a fixed state.

In place of a list of keys and values, each KV head has one D x D matrix, its memory, and a key
times that matrix recalls a value. Its size does not depend on the text's length, so it cannot hold
everything. Every fourth layer is ordinary attention, which can.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kvgpt.model import GPTConfig, GroupedAttention, LayerCache, Rotary, State

TAPS = 4  # the tokens that a short convolution mixes into each query, key and value
CHUNK = 64  # tokens that training and prefill take at once


class DeltaAttention(GroupedAttention):
    def __init__(self, config: GPTConfig, layer: int) -> None:
        super().__init__(config, layer)
        self.recurrent = layer % 4 != 3
        if not self.recurrent:
            return
        C, H, KV, D = config.n_embd, config.n_head, config.n_kv_head, config.head_dim
        width = (H + 2 * KV) * D
        self.streams = {}  # nothing is kept for each token
        self.memory = State(KV, D, D)
        self.last_inputs = State(TAPS - 1, width)

        del self.q_norm, self.k_norm
        self.taps = nn.Parameter(torch.randn(TAPS * width) / TAPS)
        self.gates = nn.Linear(C, 2 * KV, bias=False)
        self.forgetting = nn.Parameter(torch.linspace(-6, -2, KV))  # some heads start out slower
        self.norm = nn.RMSNorm(D, config.norm_eps)
        self.out_gate = nn.Linear(C, H * D, bias=False)

    def forward(self, x: Tensor, pos: Tensor, rope: Rotary, cache: LayerCache | None) -> Tensor:
        if not self.recurrent:
            return super().forward(x, pos, rope, cache)
        H, KV, D = self.config.n_head, self.config.n_kv_head, self.config.head_dim

        heads = F.silu(self.convolve(self.qkv(x).float(), pos, cache))
        q, k, v = heads.unflatten(-1, (-1, D)).transpose(1, 2).split([H, KV, KV], dim=1)
        q = unit_length(q) / math.sqrt(D)
        k = unit_length(k)

        # Each token chooses how much of the memory fades, and how strongly it is itself written.
        fade, strength = self.gates(x).float().chunk(2, dim=-1)  # (B, T, KV)
        log_decay = -F.softplus(fade + self.forgetting).transpose(1, 2)  # (B, KV, T)
        beta = strength.sigmoid().transpose(1, 2)

        rule = one_token if x.shape[1] == 1 else in_chunks
        with torch.autocast(x.device.type, enabled=False):  # errors in a memory add up
            y, memory = rule(q, k, v, log_decay, beta, self.memory.read(cache, pos))
        self.memory.write(cache, pos, memory)

        gate = self.out_gate(x).unflatten(-1, (H, D)).transpose(1, 2)
        return self.join_heads(self.norm(y.to(x.dtype)) * F.silu(gate))

    def convolve(self, new: Tensor, pos: Tensor, cache: LayerCache | None) -> Tensor:
        """Each number becomes a weighted sum of itself over the last few tokens."""
        B, T, width = new.shape
        inputs = torch.cat([self.last_inputs.read(cache, pos).expand(B, -1, -1), new], dim=1)
        self.last_inputs.write(cache, pos, inputs[:, T:])
        taps = self.taps.view(TAPS, width)
        total = inputs[:, :T] * taps[0]
        for i in range(1, TAPS):
            total = total + inputs[:, i : i + T] * taps[i]
        return total


def unit_length(x: Tensor) -> Tensor:
    D = x.shape[-1]
    return F.rms_norm(x, (D,), eps=1e-6 / D) / math.sqrt(D)


def one_token(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, memory: Tensor
) -> tuple[Tensor, Tensor]:
    """The gated delta rule. Returns what the queries recall, (B, H, 1, D), and the new memory."""
    B, KV, _, D = k.shape
    memory = memory * log_decay.exp()[..., None]  # forget a little of everything
    error = v - k @ memory  # what this key should recall, less what it does
    memory = memory + k.mT * (beta[..., None] * error)  # correct that
    y = q.reshape(B, KV, -1, D) @ memory  # a group's queries all read one memory
    return y.reshape(q.shape), memory


def in_chunks(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, memory: Tensor
) -> tuple[Tensor, Tensor]:
    """The same rule for T tokens, by matrix products. Only N chunks of L tokens go in turn."""
    B, KV, T, D = k.shape
    L = min(CHUNK, T)

    def cut(x: Tensor) -> Tensor:
        """(..., T, width) to (N, ..., L, width). The padding's zeros leave the memory alone."""
        padded = F.pad(x, (0, 0, 0, -T % L))
        return torch.unflatten(padded, -2, (-1, L)).movedim(-3, 0)

    q = cut(q.unflatten(1, (KV, -1)))  # (N, B, KV, G, L, D)
    k, v, beta = cut(k), cut(v), cut(beta[..., None])

    # What is left at token i: of the memory that its chunk began with, and of what token j wrote.
    faded = cut(log_decay[..., None]).cumsum(dim=-2)  # (N, B, KV, L, 1)
    from_start = faded.exp()
    from_j = (faded - faded.mT).tril().exp().tril()  # (N, B, KV, L, L)

    # A token's correction depends on the earlier ones in its chunk. That is a triangular system,
    # and its solution is: corrections = wanted - recalling @ memory.
    overlap = beta * (k @ k.mT) * from_j
    both = beta * torch.cat([v, from_start * k], dim=-1)
    solved = torch.linalg.solve_triangular(overlap, both, upper=False, unitriangular=True)
    wanted, recalling = solved.chunk(2, dim=-1)

    at_end = (k * from_j[..., -1:, :].mT).mT  # each key, as it is left at the end of its chunk
    memory = memory.expand(B, -1, -1, -1)
    memories, corrections = [], []
    for chunk in zip(wanted, recalling, at_end, from_start[..., -1:, :], strict=True):
        its_wanted, its_recalling, its_keys, decay = chunk
        memories.append(memory)
        corrections.append(its_wanted - its_recalling @ memory)
        memory = decay * memory + its_keys @ corrections[-1]

    # A query recalls from the memory that its chunk began with, and from the corrections since.
    before = (q * from_start[:, :, :, None]).flatten(3, 4) @ torch.stack(memories)
    weights = (q.flatten(3, 4) @ k.mT).unflatten(3, (-1, L)) * from_j[:, :, :, None]
    y = before + weights.flatten(3, 4) @ torch.stack(corrections)  # (N, B, KV, G * L, D)
    y = y.reshape(len(y), B, -1, L, D).movedim(0, 2).flatten(2, 3)
    return y[:, :, :T], memory
