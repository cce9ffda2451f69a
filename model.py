"""A GPT in one file, built around one question: what does attention have to remember?

To choose its next token, a model compares a *query* for the newest token with a *key* for
every token so far, and averages their *values* by how well they match. Old keys and values
never change, so generation stores them: that is the KV cache. It costs

    2 (a key and a value) x layers x KV heads x head size x bytes per number

for each token of each conversation, and every step reads all of it. Queries are used once
and dropped, so they are not in that formula. Hence the trick: keep all the query heads, and
let them share fewer KV heads.

    query heads    0 1 2 3        0 1 2 3        0 1 2 3
                   | | | |        |/  |/          \\ | |/
    KV heads       0 1 2 3        0   1              0
                   multi-head     grouped-query  multi-query
                   (MHA)          (GQA)          (MQA)

Shapes:
    B  rows in the batch        H   query heads (n_head)
    T  new tokens per row       KV  key/value heads (n_kv_head)
    S  keys a row can look at   G   query heads per KV head, H // KV
    C  model width (n_embd)     D   head size (head_dim)
"""

import math
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn


@dataclass(frozen=True)
class GPTConfig:
    vocab_size: int = 257
    context: int = 256  # the longest text the model reads at once, in tokens
    n_layer: int = 4
    n_embd: int = 128
    n_head: int = 4
    n_kv_head: int = 0  # n_head (or 0) is MHA, 1 is MQA, a divisor in between is GQA
    head_dim: int = 0  # 0: n_embd // n_head
    attention: str = "grouped"  # a name in VARIANTS, below
    window: int = 0  # a token sees only the last `window` tokens; 0: all of them
    full_layers: tuple[int, ...] = ()  # layers that ignore the window
    latent_dim: int = 0  # for latent attention; 0: head_dim
    qk_norm: bool = False
    dropout: float = 0.0
    # The rest is where published models differ. None of it changes the cache.
    mlp: Literal["relu2", "swiglu", "gelu"] = "relu2"
    mlp_dim: int = 0  # 0: 4 * n_embd
    norm: Literal["rms", "layer"] = "rms"
    norm_eps: float = 1e-5
    positions: Literal["rope", "learned"] = "rope"
    rope_theta: float = 10_000.0
    rope_scaling: tuple[float, float, float, int] | None = None  # Llama 3's: see Rotary
    bias: Literal["none", "qkv", "all"] = "none"
    tie_embeddings: bool = False

    def __post_init__(self) -> None:
        for name in ("vocab_size", "context", "n_layer", "n_embd", "n_head", "rope_theta"):
            if not 0 < getattr(self, name) <= 1e15:
                raise ValueError(f"{name} must be positive, up to 1e15, not {getattr(self, name)}")
        for name in ("n_kv_head", "head_dim", "window", "latent_dim", "mlp_dim", "norm_eps"):
            if not 0 <= getattr(self, name) <= 1e15:
                raise ValueError(f"{name} must be from 0 to 1e15, not {getattr(self, name)}")
        if not self.head_dim and self.n_embd % self.n_head:
            raise ValueError(f"n_head ({self.n_head}) must divide n_embd ({self.n_embd})")
        head_dim = self.head_dim or self.n_embd // self.n_head
        derived = {"n_kv_head": self.n_head, "mlp_dim": 4 * self.n_embd}
        for name, value in (derived | {"head_dim": head_dim, "latent_dim": head_dim}).items():
            object.__setattr__(self, name, getattr(self, name) or value)  # past `frozen`
        if self.n_head % self.n_kv_head:
            fits = [n for n in range(1, min(self.n_head, 1024) + 1) if self.n_head % n == 0]
            raise ValueError(
                f"n_kv_head ({self.n_kv_head}) must divide n_head ({self.n_head}), so that "
                f"the groups are equal: choose from {fits}"
            )
        if self.positions == "rope" and self.head_dim % 2:
            raise ValueError(f"RoPE turns pairs of numbers: head_dim ({head_dim}) must be even")
        if (x := self.rope_scaling) and not (min(x) > 0 and x[1] < x[2]):
            raise ValueError("rope_scaling must be 4 positive numbers, the second below the third")
        if not 0 <= self.dropout < 1:
            raise ValueError(f"dropout must be at least 0 and below 1, not {self.dropout}")
        if not all(0 <= layer < self.n_layer for layer in self.full_layers):
            raise ValueError(f"full_layers must be layer numbers below {self.n_layer}")
        if self.attention not in VARIANTS:
            raise ValueError(f"no attention {self.attention!r} in {__file__}: use {[*VARIANTS]}")


# ---------------------------------------------------------------------------- the KV cache


class Stream(NamedTuple):
    """One thing that a layer stores for each token: `heads` vectors of `width` numbers."""

    heads: int
    width: int


@dataclass(frozen=True)
class LayerCache:
    """One layer's memory. Position p lives in slot p; in a ring, in slot p % S.

    There is no cursor: the caller's positions say where to write and what is filled.
    """

    buffers: list[Tensor]  # one (B, heads, S, width) per stream; if 8-bit, then their scales
    ring: bool = False

    @property
    def length(self) -> int:
        return self.buffers[0].shape[2]

    def update(self, pos: Tensor, *new: Tensor) -> tuple[list[Tensor], Tensor]:
        """Store the streams `new`, each (B, heads, T, width), at consecutive positions (B, T).

        Returns the stored streams, and the position that each slot holds (negative: empty).
        """
        T, S = pos.shape[1], self.length
        packed = self.pack(new)
        rows = torch.arange(len(pos), device=pos.device)[:, None]
        if self.ring and T > 1:
            # A chunk overwrites keys that its own first tokens still need, so read first.
            seen = [torch.cat(pair, dim=2) for pair in zip(self.buffers, packed, strict=True)]
            key_pos = torch.cat([self.positions(pos[:, :1] - 1), pos], dim=1)
            self.write(rows, pos[:, -S:] % S, [x[:, :, -S:] for x in packed])
            return self.unpack(seen), key_pos
        self.write(rows, pos % S if self.ring else pos, packed)
        return self.unpack(self.buffers), self.positions(pos[:, -1:])

    def write(self, rows: Tensor, slots: Tensor, packed: list[Tensor]) -> None:
        for buffer, x in zip(self.buffers, packed, strict=True):
            buffer[rows, :, slots] = x.transpose(1, 2).to(buffer.dtype)  # in place: nothing grows

    def positions(self, last: Tensor) -> Tensor:
        """What each slot holds, (B, S), once the positions up to `last` (B, 1) are written."""
        return last - (last - torch.arange(self.length, device=last.device)) % self.length

    def pack(self, streams: tuple[Tensor, ...]) -> list[Tensor]:
        """An 8-bit cache keeps each vector as whole numbers up to 127, times one scale."""
        if self.buffers[0].dtype != torch.int8:
            return list(streams)
        scales = [(x.abs().amax(-1, keepdim=True) / 127).clamp(min=1e-6) for x in streams]
        whole = [x.float() / scale for x, scale in zip(streams, scales, strict=True)]
        return [x.round().clamp(-127, 127).to(torch.int8) for x in whole] + scales

    def unpack(self, stored: list[Tensor]) -> list[Tensor]:
        if self.buffers[0].dtype != torch.int8:
            return stored
        n = len(stored) // 2
        return [x * scale for x, scale in zip(stored[:n], stored[n:], strict=True)]


@dataclass(frozen=True)
class KVCache:
    """Every layer's memory. `GPT.new_cache` allocates it once; the caller owns it."""

    layers: list[LayerCache]

    def view(self, length: int, rows: slice = slice(None)) -> "KVCache":
        """The same memory, cut to `length` tokens, so that a step reads only what is filled."""
        layers = []
        for layer in self.layers:
            buffers = [buffer[rows, :, :length] for buffer in layer.buffers]
            layers.append(
                replace(layer, buffers=buffers, ring=layer.ring and length > layer.length)
            )
        return KVCache(layers)

    @property
    def nbytes(self) -> int:
        return sum(buffer.nbytes for layer in self.layers for buffer in layer.buffers)


# ------------------------------------------------------------------------------- attention


class Rotary:
    """RoPE: turn each pair of numbers in a query or key by an angle that grows with position.

    A query-key product then depends only on how far apart the two tokens are. A key is turned
    once, before it is cached, and never needs touching again.
    """

    def __init__(self, config: GPTConfig, pos: Tensor) -> None:
        self.enabled, D = config.positions == "rope", config.head_dim
        # Angles stay in fp32: 16 bits cannot tell position 1,000 from 1,001.
        speed = 1 / config.rope_theta ** (torch.arange(0, D, 2, device=pos.device).float() / D)
        if config.rope_scaling:  # slow the slowest pairs down, to stretch the trained context
            factor, low, high, trained_context = config.rope_scaling
            keep = ((trained_context * speed / (2 * math.pi) - low) / (high - low)).clamp(0, 1)
            speed = speed * (keep + (1 - keep) / factor)
        angle = pos[:, None, :, None] * speed  # (B, 1, T, D/2)
        cos, sin = angle.cos(), angle.sin()
        self.cos, self.sin = torch.cat([cos, cos], dim=-1), torch.cat([-sin, sin], dim=-1)

    def __call__(self, x: Tensor) -> Tensor:
        """Turn x, (B, heads, T, width). Number i is paired with number i + width / 2."""
        if not self.enabled:
            return x
        width = x.shape[-1]
        every = self.cos.shape[-1] // width  # a half-width vector takes every other speed
        cos, sin = self.cos[..., ::every], self.sin[..., ::every]
        return (x * cos + x.roll(width // 2, dims=-1) * sin).to(x.dtype)


def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float | None = None) -> Tensor:
    """softmax(q k^T / sqrt(D) + mask) v, where query head h reads KV head h // G.

    q is (B, H, T, D); k and v are (B, KV, S, D). The mask is (B, 1 or H, T, S): either True
    where a key is visible, or numbers to add to the scores.
    """
    (B, H, T, D), KV = q.shape, k.shape[1]
    G = H // KV
    # This line is GQA. A KV head cannot tell G heads asking one question each from one head
    # asking G questions. So stack each group's queries: the keys and values are then read
    # once for the whole group, and never copied out to H heads.
    q = q.reshape(B, KV, G * T, D)
    mask = mask.unflatten(1, (KV, G) if mask.shape[1] == H else (1, 1))  # stack it to match
    mask = mask.expand(-1, -1, G, -1, -1).flatten(2, 3)
    y = F.scaled_dot_product_attention(q, k, v, mask, scale=scale)  # (B, KV, G * T, D)
    return y.reshape(B, H, T, -1)


class Attention(nn.Module):
    """What all variants share: the rule of who sees whom, and the way to the cache.

    A variant sets `streams`, which is all it takes to allocate and measure its cache, and
    writes `forward(x, pos, rope, cache)`, from (B, T, C) to (B, T, C).
    """

    streams: dict[str, Stream]

    def __init__(self, config: GPTConfig, layer: int) -> None:
        super().__init__()
        self.config = config
        self.window = 0 if layer in config.full_layers else config.window

    def remember(
        self, cache: LayerCache | None, pos: Tensor, *new: Tensor
    ) -> tuple[list[Tensor], Tensor]:
        """Add the new tokens' streams to the past. Training has no cache, and so no past."""
        return (list(new), pos) if cache is None else cache.update(pos, *new)

    def visible(self, pos: Tensor, key_pos: Tensor) -> Tensor:
        """(B, 1, T, S): a key is visible if it exists, is not ahead, and is in the window."""
        query, key = pos[:, None, :, None], key_pos[:, None, None, :]
        mask = (key >= 0) & (key <= query)
        return mask & (key > query - self.window) if self.window else mask


class GroupedAttention(Attention):
    """MHA, GQA and MQA. They differ in one number, n_kv_head."""

    def __init__(self, config: GPTConfig, layer: int) -> None:
        super().__init__(config, layer)
        C, H, KV, D = config.n_embd, config.n_head, config.n_kv_head, config.head_dim
        self.streams = {"keys": Stream(KV, D), "values": Stream(KV, D)}
        self.qkv = nn.Linear(C, (H + 2 * KV) * D, bias=config.bias != "none")
        self.out = nn.Linear(H * D, C, bias=config.bias == "all")
        self.q_norm = nn.RMSNorm(D, config.norm_eps) if config.qk_norm else nn.Identity()
        self.k_norm = nn.RMSNorm(D, config.norm_eps) if config.qk_norm else nn.Identity()

    def forward(self, x: Tensor, pos: Tensor, rope: Rotary, cache: LayerCache | None) -> Tensor:
        H, KV, D = self.config.n_head, self.config.n_kv_head, self.config.head_dim
        heads = self.qkv(x).unflatten(-1, (-1, D)).transpose(1, 2)  # (B, H + 2 KV, T, D)
        q, k, v = heads.split([H, KV, KV], dim=1)  # many queries; few keys and values
        q, k = rope(self.q_norm(q)), rope(self.k_norm(k))
        (k, v), key_pos = self.remember(cache, pos, k, v)  # T tokens in, all S out
        y = attend(q, k, v, self.visible(pos, key_pos))  # (B, H, T, D)
        out: Tensor = self.out(y.transpose(1, 2).flatten(2))  # mix the heads: (B, T, C)
        return out


class LatentAttention(Attention):
    """MLA: cache one short vector per token, from which each head could make a key and a value.

    They are never made. As q . (W c) = (W^T q) . c, a head's key matrix W can be applied to its
    query instead, and its value matrix after the averaging. What is left is MQA over the latent
    c. RoPE would sit between q and W and spoil this, so positions get a small key of their own.
    """

    def __init__(self, config: GPTConfig, layer: int) -> None:
        super().__init__(config, layer)
        C, H, D, L = config.n_embd, config.n_head, config.head_dim, config.latent_dim
        if D % 4 or config.qk_norm:  # keys that are never made cannot be normalised
            raise ValueError("latent attention needs qk_norm=false and a head_dim divisible by 4")
        R = D // 2  # the width of the rotary key
        self.streams = {"latent and rotary key": Stream(1, L + R)}
        self.query = nn.Linear(C, H * (D + R), bias=False)
        self.compress = nn.Linear(C, L + R, bias=False)
        self.latent_norm = nn.RMSNorm(L, config.norm_eps)
        self.to_key = nn.Parameter(torch.randn(H, D, L) / math.sqrt(L))
        self.to_value = nn.Parameter(torch.randn(H, L, D) / math.sqrt(L))
        self.out = nn.Linear(H * D, C, bias=False)

    def forward(self, x: Tensor, pos: Tensor, rope: Rotary, cache: LayerCache | None) -> Tensor:
        H, D, L = self.to_key.shape
        q = self.query(x).unflatten(-1, (H, -1)).transpose(1, 2)  # (B, H, T, D + R)
        q_latent = torch.einsum("bhtd,hdl->bhtl", q[..., :D], self.to_key)
        q = torch.cat([q_latent, rope(q[..., D:])], dim=-1)  # (B, H, T, L + R)
        c = self.compress(x)[:, None]  # (B, 1, T, L + R)
        c = torch.cat([self.latent_norm(c[..., :L]), rope(c[..., L:])], dim=-1)
        (c,), key_pos = self.remember(cache, pos, c)
        y = attend(q, c, c, self.visible(pos, key_pos), scale=(D + D // 2) ** -0.5)
        y = torch.einsum("bhtl,hld->bthd", y[..., :L], self.to_value)
        out: Tensor = self.out(y.flatten(2))
        return out


# Add your own class here: `--attention NAME` trains it and `kvgpt check` tests it.
VARIANTS: dict[str, type[Attention]] = {
    "grouped": GroupedAttention,
    "latent": LatentAttention,
}


# ------------------------------------------------------------------------- the transformer


def make_norm(config: GPTConfig) -> nn.Module:
    return (nn.RMSNorm if config.norm == "rms" else nn.LayerNorm)(config.n_embd, config.norm_eps)


class MLP(nn.Module):
    """Attention moves information between tokens; this works on each token alone."""

    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.kind, bias = config.mlp, config.bias == "all"
        self.up = nn.Linear(config.n_embd, config.mlp_dim * (1 + (self.kind == "swiglu")), bias)
        self.out = nn.Linear(config.mlp_dim, config.n_embd, bias)

    def forward(self, x: Tensor) -> Tensor:
        x = self.up(x)
        if self.kind == "swiglu":  # Llama
            gate, x = x.chunk(2, dim=-1)
            x = F.silu(gate) * x
        elif self.kind == "gelu":  # GPT-2
            x = F.gelu(x, approximate="tanh")
        else:  # squared ReLU
            x = x * F.relu(x)
        out: Tensor = self.out(x)
        return out


class Block(nn.Module):
    def __init__(self, config: GPTConfig, layer: int) -> None:
        super().__init__()
        self.attn_norm, self.attn = make_norm(config), VARIANTS[config.attention](config, layer)
        self.mlp_norm, self.mlp = make_norm(config), MLP(config)
        self.drop = nn.Dropout(config.dropout)

    def forward(self, x: Tensor, pos: Tensor, rope: Rotary, cache: LayerCache | None) -> Tensor:
        x = x + self.drop(self.attn(self.attn_norm(x), pos, rope, cache))
        out: Tensor = x + self.drop(self.mlp(self.mlp_norm(x)))
        return out


def every_position(tokens: Tensor, pos: Tensor | int) -> Tensor:
    """Each token's position, (B or 1, T), given those or only where the rows start."""
    T = tokens.shape[1]
    if not isinstance(pos, Tensor):
        return pos + torch.arange(T, device=tokens.device)[None]
    given: Tensor = torch.atleast_2d(pos.to(tokens.device))
    if given.ndim > 2 or given.shape[1] not in (1, T):
        raise ValueError(f"pos must be a number, or have the shape (B, 1) or (B, {T})")
    return given if given.shape[1] == T else given + torch.arange(T, device=tokens.device)


class GPT(nn.Module):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.config, C = config, config.n_embd
        self.embed = nn.Embedding(config.vocab_size, C)
        self.pos_embed = nn.Embedding(config.context, C) if config.positions == "learned" else None
        self.drop = nn.Dropout(config.dropout)
        self.blocks = nn.ModuleList(Block(config, layer) for layer in range(config.n_layer))
        self.norm = make_norm(config)
        self.head = None if config.tie_embeddings else nn.Linear(C, config.vocab_size, bias=False)
        for name, module in self.named_modules():
            if isinstance(module, nn.Linear):
                if name.rpartition(".")[2] in ("out", "head"):
                    nn.init.zeros_(module.weight)  # blocks start by changing nothing
                if module.bias is not None:
                    nn.init.zeros_(module.bias)
            elif isinstance(module, nn.Embedding):  # smaller if it makes the logits too
                nn.init.normal_(module.weight, std=0.02 if config.tie_embeddings else 0.3)

    def forward(
        self, tokens: Tensor, pos: Tensor | int | None = None, cache: KVCache | None = None
    ) -> Tensor:
        """Scores for the token after each of `tokens` (B, T): (B, T, vocab_size).

        With a cache, pass only the new tokens, and the position at which they start:

            cache = model.new_cache(batch=1, length=100)
            logits = model(prompt, 0, cache)               # prefill: many tokens at once
            logits = model(token, prompt.shape[1], cache)  # decode: one more

        For rows of different lengths, `pos` is a tensor: (B, 1) of where each row starts, or
        (B, T) of every token's position.
        """
        return self.logits(self.features(tokens, pos, cache))

    def features(
        self, tokens: Tensor, pos: Tensor | int | None = None, cache: KVCache | None = None
    ) -> Tensor:
        if pos is None and cache is not None:
            raise ValueError("a cache has no cursor: say at which position the tokens start")
        pos = every_position(tokens, 0 if pos is None else pos)
        if cache is not None:
            pos = pos.expand_as(tokens)
        x = self.embed(tokens)  # (B, T, C)
        x = self.drop(x if self.pos_embed is None else x + self.pos_embed(pos))
        rope = Rotary(self.config, pos)
        for layer, block in enumerate(self.blocks):
            x = block(x, pos, rope, None if cache is None else cache.layers[layer])
        out: Tensor = self.norm(x)
        return out

    def logits(self, features: Tensor) -> Tensor:
        """Apart from `features`, so that prefill can score its last token alone."""
        return F.linear(features, (self.embed if self.head is None else self.head).weight)

    def attentions(self) -> list[Attention]:
        return [module for module in self.modules() if isinstance(module, Attention)]

    def new_cache(
        self,
        batch: int,
        length: int,
        *,
        int8: bool = False,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
    ) -> KVCache:
        """Room for `batch` rows of `length` tokens. On the device "meta" it only measures."""
        dtype, device = dtype or self.embed.weight.dtype, device or self.embed.weight.device
        layers = []
        for attn in self.attentions():
            S = min(length, attn.window or length)  # what leaves the window need not be kept
            stored = [(s, torch.int8 if int8 else dtype) for s in attn.streams.values()]
            stored += [(Stream(s.heads, 1), dtype) for s in attn.streams.values() if int8]
            # Zeros, not empty: a masked slot has weight 0, and 0 x NaN is still NaN.
            buffers = [
                torch.zeros(batch, heads, S, width, dtype=kind, device=device)
                for (heads, width), kind in stored
            ]
            layers.append(LayerCache(buffers, ring=length > S))
        return KVCache(layers)
