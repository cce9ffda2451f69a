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

Read from the top: attention, the cache, and then the transformer that is built around them. The
last part holds details that a first reading can skip.

Shapes:
    B  rows in the batch        H   query heads (n_head)
    T  new tokens per row       KV  key/value heads (n_kv_head)
    S  keys a row can look at   G   query heads per KV head, H // KV
    C  model width (n_embd)     D   head size (head_dim)
"""

import math
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import wrap_torch_function

# ------------------------------------------------------------------------------- attention

# PyTorch has one fused call for the four steps of `attend_by_steps`, and it is much faster. To
# experiment with those steps, set this to False. Then training and generation run them too.
FUSED_ATTENTION = True

# While `GPT.attention_weights` is running, each layer's weights are added to this list.
wanted_weights: list[Tensor] | None = None


def attend_by_steps(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float | None = None
) -> tuple[Tensor, Tensor]:
    """Each query takes an average of the values, weighted by how well it matches their keys.

    q is (..., queries, D), k and v are (..., S, D), and the mask is (..., queries, S).
    Returns the averages, and the weights.
    """
    # 1. Score every key against every query. The scale keeps wide heads from giving huge scores.
    if scale is None:
        scale = 1 / math.sqrt(q.shape[-1])
    scores = q @ k.transpose(-2, -1) * scale  # (..., queries, S)

    # 2. Hide the keys that a query must not see, such as those of later tokens.
    if mask.dtype == torch.bool:
        mask = torch.where(mask, 0.0, -torch.inf)
    scores = scores + mask

    # 3. Turn each query's scores into weights that add up to 1. A hidden key gets 0.
    weights = scores.softmax(dim=-1).to(v.dtype)

    # 4. Average the values.
    return weights @ v, weights


def attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float | None = None) -> Tensor:
    """Attention for H query heads that share KV heads: query head h reads KV head h // G.

    q is (B, H, T, D), and k and v are (B, KV, S, D). The mask is (B, 1 or H, T, S): either True
    where a key is visible, or numbers to add to the scores.
    """
    B, H, T, D = q.shape
    KV = k.shape[1]
    G = H // KV

    # This line is GQA. A KV head cannot tell G heads asking one question each from one head
    # asking G questions. So we stack each group's queries. The keys and values are then read
    # once for the whole group, and are never copied out to H heads.
    q = q.reshape(B, KV, G * T, D)

    # Stack the mask's rows in the same way.
    mask = mask.unflatten(1, (KV, G) if mask.shape[1] == H else (1, 1))
    mask = mask.expand(-1, -1, G, -1, -1).flatten(2, 3)  # (B, 1 or KV, G * T, S)

    if FUSED_ATTENTION and wanted_weights is None:
        y = F.scaled_dot_product_attention(q, k, v, mask, scale=scale)
    else:
        y, weights = attend_by_steps(q, k, v, mask, scale)
        if wanted_weights is not None:
            wanted_weights.append(weights.reshape(B, H, T, -1))
    return y.reshape(B, H, T, -1)


# ---------------------------------------------------------------------------- the KV cache


class Stream(NamedTuple):
    """The shape of one thing that a layer stores for each token, such as its keys."""

    heads: int
    width: int


class LayerCache:
    """One layer's memory. The token at position p is stored in slot p.

    There is no cursor. The caller's positions say where to write, and so what is filled.
    """

    def __init__(self, buffers: list[Tensor]) -> None:
        self.buffers = buffers  # one (B, heads, S, width) for each stream

    @property
    def length(self) -> int:
        return self.buffers[0].shape[2]

    def update(self, pos: Tensor, *new: Tensor) -> tuple[list[Tensor], Tensor]:
        """Store the streams `new`, each (B, heads, T, width), at the positions `pos` (B, T).

        Returns all that is stored, and the position that each slot holds.
        """
        self.write(pos, new)
        return self.read(), self.positions(last=pos[:, -1:])

    def read(self) -> list[Tensor]:
        return list(self.buffers)

    def write(self, slots: Tensor, new: tuple[Tensor, ...]) -> None:
        rows = torch.arange(len(slots), device=slots.device)[:, None]
        for buffer, x in zip(self.buffers, new, strict=True):
            buffer[rows, :, slots] = x.transpose(1, 2).to(buffer.dtype)  # in place: nothing grows

    def positions(self, last: Tensor) -> Tensor:
        """The position in each slot, (B, S), once a row is written to `last`. Negative is empty."""
        slots = torch.arange(self.length, device=last.device)
        return torch.where(slots <= last, slots, -1)

    def view(self, length: int, rows: slice) -> "LayerCache":
        return LayerCache([buffer[rows, :, :length] for buffer in self.buffers])


@dataclass(frozen=True)
class KVCache:
    """Every layer's memory. `GPT.new_cache` allocates it once, and the caller owns it."""

    layers: list[LayerCache]

    def view(self, length: int, rows: slice = slice(None)) -> "KVCache":
        """The same memory, cut to `length` tokens, so that a step reads only what is filled."""
        return KVCache([layer.view(length, rows) for layer in self.layers])

    @property
    def nbytes(self) -> int:
        return sum(buffer.nbytes for layer in self.layers for buffer in layer.buffers)


# ---------------------------------------------------------------------- the attention layer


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
    # The rest is where published models differ. None of it changes the cache's size.
    mlp: Literal["relu2", "swiglu", "gelu"] = "relu2"
    mlp_dim: int = 0  # 0: 4 * n_embd
    norm: Literal["rms", "layer"] = "rms"
    norm_eps: float = 1e-5
    positions: Literal["rope", "learned"] = "rope"
    rope_theta: float = 10_000.0
    rope_scaling: tuple[float, float, float, int] | None = None  # Llama 3's; see the details
    bias: Literal["none", "qkv", "all"] = "none"
    tie_embeddings: bool = False
    variant: dict[str, Any] = field(default_factory=dict, hash=False)  # its class's own arguments

    def __post_init__(self) -> None:
        complete_config(self)


class Rotary:
    """RoPE tells attention where tokens are, by rotating their queries and keys.

    Each pair of numbers is rotated by an angle that grows with the token's position. The product
    of a query and a key then depends only on how far apart their tokens are. A key is rotated
    once, before it is cached, and never needs touching again.
    """

    def __init__(self, config: GPTConfig, pos: Tensor) -> None:
        self.enabled = config.positions == "rope"
        D = config.head_dim
        # Angles stay in fp32, because 16 bits cannot tell position 1,000 from 1,001.
        exponent = torch.arange(0, D, 2, device=pos.device).float() / D
        inverse_frequency = 1 / config.rope_theta**exponent  # each pair's angle for one position
        if config.rope_scaling:
            inverse_frequency = stretch_frequencies(inverse_frequency, *config.rope_scaling)
        angle = pos[:, None, :, None] * inverse_frequency  # (B, 1, T, D / 2)
        cos, sin = angle.cos(), angle.sin()
        self.cos = torch.cat([cos, cos], dim=-1)
        self.sin = torch.cat([-sin, sin], dim=-1)
        # Each pass has its own Rotary, so here a variant can leave tensors for a later layer.
        self.notes: dict[str, Any] = {}

    def __call__(self, x: Tensor) -> Tensor:
        """Rotate x, which is (B, heads, T, width). Number i is paired with number i + width / 2."""
        if not self.enabled:
            return x
        width = x.shape[-1]
        stride = self.cos.shape[-1] // width  # a half-width vector takes every other frequency
        cos, sin = self.cos[..., ::stride], self.sin[..., ::stride]
        partner = x.roll(width // 2, dims=-1)
        return (x * cos + partner * sin).to(x.dtype)


class Attention(nn.Module):
    """What all kinds of attention share: the way to the cache, and the rule of who sees whom.

    A variant sets `streams`, which is all it takes to allocate and measure its cache. It also
    writes `forward(x, pos, rope, cache)`, from (B, T, C) to (B, T, C).
    """

    streams: dict[str, Stream] = {}  # noqa: RUF012

    def __init__(self, config: GPTConfig, layer: int) -> None:
        super().__init__()
        self.config = config
        self.window = 0 if layer in config.full_layers else config.window

    def remember(
        self, cache: LayerCache | None, pos: Tensor, *new: Tensor
    ) -> tuple[list[Tensor], Tensor]:
        """Add the new tokens' streams to the past ones. Returns them all, and their positions."""
        if cache is None:  # training reads a whole text at once, so it has no past
            return list(new), pos
        return own_part(cache, self).update(pos, *new)

    def visible(self, pos: Tensor, key_pos: Tensor) -> Tensor:
        """The mask, (B, 1, T, S). A query sees the keys that exist and are not ahead of it."""
        query = pos[:, None, :, None]
        key = key_pos[:, None, None, :]
        mask = (key >= 0) & (key <= query)
        if self.window:
            mask = mask & (key > query - self.window)
        return mask

    def slot(self, pos: Tensor) -> Tensor:
        """Where a layer with a window stores each token: over the one that has just left it."""
        return pos % self.window

    def occupant(self, slot: Tensor, last: Tensor) -> Tensor:
        """The other way round: the position that a filled slot holds, once `last` is stored."""
        age = (last - slot) % self.window
        return last - age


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
        q, k, v = self.project(x)

        # The keys and values of T tokens go into the cache, and those of all S come out.
        # Empty slots come out too, and the mask hides them.
        (k, v), key_pos = self.remember(cache, pos, rope(k), v)
        y = attend(rope(q), k, v, self.visible(pos, key_pos))  # (B, H, T, D)
        return self.join_heads(y)

    def project(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """One matrix product makes every head's query, key and value for the T new tokens."""
        H, KV, D = self.config.n_head, self.config.n_kv_head, self.config.head_dim
        heads = self.qkv(x).unflatten(-1, (-1, D)).transpose(1, 2)  # (B, H + 2 KV, T, D)
        q, k, v = heads.split([H, KV, KV], dim=1)  # many queries, but few keys and values
        return self.q_norm(q), self.k_norm(k), v

    def join_heads(self, y: Tensor) -> Tensor:
        """Put the heads side by side, and mix them."""
        out: Tensor = self.out(y.transpose(1, 2).flatten(2))  # (B, T, C)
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
        R = D // 2

        # Each query has a part for content and a part for position.
        q = self.query(x).unflatten(-1, (H, -1)).transpose(1, 2)  # (B, H, T, D + R)
        q_content = torch.einsum("bhtd,hdl->bhtl", q[..., :D], self.to_key)
        q = torch.cat([q_content, rope(q[..., D:])], dim=-1)  # (B, H, T, L + R)

        # So has the one vector that is cached. It serves as both key and value.
        c = self.compress(x)[:, None]  # (B, 1, T, L + R)
        c = torch.cat([self.latent_norm(c[..., :L]), rope(c[..., L:])], dim=-1)
        (c,), key_pos = self.remember(cache, pos, c)
        y = attend(q, c, c, self.visible(pos, key_pos), scale=(D + R) ** -0.5)

        # Each head turns its average of the latents into a value.
        y = torch.einsum("bhtl,hld->bthd", y[..., :L], self.to_value)
        out: Tensor = self.out(y.flatten(2))
        return out


# Add your own class here: `--attention NAME` trains it and `kvgpt check` tests it.
# kvgpt/variants/ adds four more, which change what the cache keeps.
VARIANTS: dict[str, type[Attention]] = {
    "grouped": GroupedAttention,
    "latent": LatentAttention,
}


# ------------------------------------------------------------------------- the transformer


def make_norm(config: GPTConfig) -> nn.Module:
    kind = nn.RMSNorm if config.norm == "rms" else nn.LayerNorm
    return kind(config.n_embd, config.norm_eps)


class MLP(nn.Module):
    """Attention moves information between tokens. This works on each token alone."""

    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.kind = config.mlp
        bias = config.bias == "all"
        width = 2 * config.mlp_dim if self.kind == "swiglu" else config.mlp_dim
        self.up = nn.Linear(config.n_embd, width, bias)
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
    """Attention, and then an MLP. Each adds its result to x, the residual stream."""

    def __init__(self, config: GPTConfig, layer: int) -> None:
        super().__init__()
        self.attn_norm = make_norm(config)
        self.attn = VARIANTS[config.attention](config, layer, **config.variant)
        self.mlp_norm = make_norm(config)
        self.mlp = MLP(config)
        self.drop = nn.Dropout(config.dropout)

    def forward(self, x: Tensor, pos: Tensor, rope: Rotary, cache: LayerCache | None) -> Tensor:
        x = x + self.drop(self.attn(self.attn_norm(x), pos, rope, cache))
        out: Tensor = x + self.drop(self.mlp(self.mlp_norm(x)))
        return out


class GPT(nn.Module):
    def __init__(self, config: GPTConfig) -> None:
        super().__init__()
        self.config = config
        C = config.n_embd
        self.embed = nn.Embedding(config.vocab_size, C)
        self.pos_embed = nn.Embedding(config.context, C) if config.positions == "learned" else None
        self.drop = nn.Dropout(config.dropout)
        self.blocks = nn.ModuleList(Block(config, layer) for layer in range(config.n_layer))
        self.norm = make_norm(config)
        self.head = None if config.tie_embeddings else nn.Linear(C, config.vocab_size, bias=False)
        initialise_weights(self)

    def forward(
        self, tokens: Tensor, pos: Tensor | int | None = None, cache: KVCache | None = None
    ) -> Tensor:
        """The logits, (B, T, vocab_size): a score for every token that could follow each token.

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
        """One vector for each token, (B, T, C), after it has been through every block."""
        pos = every_position(tokens, pos, cache)
        x = self.embed(tokens)
        if self.pos_embed is not None:
            x = x + self.pos_embed(pos)
        x = self.drop(x)
        rope = Rotary(self.config, pos)
        for block, layer_cache in zip(self.blocks, by_block(cache, self.blocks), strict=True):
            x = block(x, pos, rope, layer_cache)
        out: Tensor = self.norm(x)
        return out

    def logits(self, features: Tensor) -> Tensor:
        """This is apart from `features`, so that prefill can score its last token alone."""
        head = self.embed if self.head is None else self.head
        return F.linear(features, head.weight)

    def attentions(self) -> list[Attention]:
        return [module for module in keepers(self) if isinstance(module, Attention)]

    def attention_weights(self, tokens: Tensor) -> list[Tensor]:
        """How much each token attends to each other one: for every layer, (B, H, T, T)."""
        global wanted_weights
        weights: list[Tensor] = []
        wanted_weights = weights
        try:
            self.features(tokens)
        finally:
            wanted_weights = None
        return weights

    def new_cache(
        self,
        batch: int,
        length: int,
        *,
        int8: bool = False,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
    ) -> KVCache:
        """Room for `batch` rows of `length` tokens."""
        dtype = dtype or self.embed.weight.dtype
        device = device or self.embed.weight.device
        layers: list[LayerCache] = []
        for attn in keepers(self):
            if isinstance(attn, State):
                layers.append(StateCache.zeros(attn, batch, device))
                continue
            # A layer with a window need not keep what has left it.
            S = min(length, attn.window) if attn.window and attn.streams else length
            stored = [(stream, dtype) for stream in attn.streams.values()]
            if int8:
                stored = Int8Cache.stored_as(list(attn.streams.values()), dtype)
            # Not torch.empty: a hidden slot has the weight 0, but 0 times NaN is still NaN.
            buffers = [
                torch.zeros(batch, heads, S, width, dtype=kind, device=device)
                for (heads, width), kind in stored
            ]
            layer = RingCache(buffers, attn) if length > S else LayerCache(buffers)
            layers.append(Int8Cache(layer) if int8 else layer)
        return KVCache(layers)


# ----------------------------------------------------- details that a first reading can skip


class RingCache(LayerCache):
    """For a layer with a window, whose `slot` and `occupant` say where each token is."""

    def __init__(self, buffers: list[Tensor], rule: Attention) -> None:
        self.buffers = buffers
        self.rule = rule

    def update(self, pos: Tensor, *new: Tensor) -> tuple[list[Tensor], Tensor]:
        if pos.shape[1] == 1:
            return super().update(pos, *new)

        # Many new tokens overwrite keys that the first of them still need. So attention gets the
        # slots as they will be, and after them the token that each new one pushes out.
        S, first = self.length, pos[:, :1]
        slots = self.rule.slot(pos)
        pushed_out = torch.where(slots < pos, self.rule.occupant(slots, pos - 1), -1)
        key_pos = torch.cat([self.positions(last=pos[:, -1:]), pushed_out], dim=1)

        # Each of those is among the S old slots, or among the new tokens after them.
        old_slot = self.rule.slot(key_pos.clamp(min=0))
        source = torch.where(key_pos < first, old_slot, S + key_pos - first)
        rows = torch.arange(len(pos), device=pos.device)[:, None]
        joined = [torch.cat(pair, dim=2) for pair in zip(self.read(), new, strict=True)]
        streams = [x[rows, :, source].transpose(1, 2) for x in joined]

        every_slot = torch.arange(S, device=pos.device).expand(len(pos), S)
        super().write(every_slot, tuple(x[:, :, :S] for x in streams))
        return streams, key_pos

    def write(self, slots: Tensor, new: tuple[Tensor, ...]) -> None:
        super().write(self.rule.slot(slots), new)

    def positions(self, last: Tensor) -> Tensor:
        slots = torch.arange(self.length, device=last.device)
        return torch.where(slots <= last, self.rule.occupant(slots, last), -1)

    def view(self, length: int, rows: slice) -> LayerCache:
        plain = super().view(length, rows)
        return RingCache(plain.buffers, self.rule) if length > self.length else plain


class Int8Cache(LayerCache):
    """Keeps each vector as whole numbers up to 127 and one scale, inside another cache."""

    def __init__(self, inner: LayerCache) -> None:
        super().__init__(inner.buffers)  # every stream's whole numbers, and then their scales
        self.inner = inner

    @staticmethod
    def stored_as(streams: list[Stream], dtype: torch.dtype) -> list[tuple[Stream, torch.dtype]]:
        numbers = [(stream, torch.int8) for stream in streams]
        scales = [(Stream(stream.heads, 1), dtype) for stream in streams]
        return numbers + scales

    @property
    def length(self) -> int:
        return self.inner.length

    def update(self, pos: Tensor, *new: Tensor) -> tuple[list[Tensor], Tensor]:
        scales = [(x.abs().amax(-1, keepdim=True) / 127).clamp(min=1e-6) for x in new]
        scaled = [x.float() / scale for x, scale in zip(new, scales, strict=True)]
        numbers = [x.round().clamp(-127, 127).to(torch.int8) for x in scaled]
        stored, key_pos = self.inner.update(pos, *numbers, *scales)
        count = len(new)
        return [read_stream(stored[i], scales=stored[count + i]) for i in range(count)], key_pos

    def positions(self, last: Tensor) -> Tensor:
        return self.inner.positions(last)

    def view(self, length: int, rows: slice) -> LayerCache:
        return Int8Cache(self.inner.view(length, rows))


@wrap_torch_function(lambda data, scales=None, table=None: (data,))
def read_stream(data: Tensor, scales: Tensor | None = None, table: Tensor | None = None) -> Tensor:
    """Keys or values as attention needs them, from a cache that stores them in another form.

    An 8-bit cache has `scales`. A paged cache (kvgpt/cache/paged.py) has a `table` of where each
    token is in a shared pool. As written, this copies the whole stream. The decorator lets the
    kernels in kvgpt/fast/ intercept the call, and read the stream where it is.
    """
    if table is not None:
        data = F.embedding(table, data)
    if scales is not None:
        data = data * scales
    return data


@wrap_torch_function(lambda q, k, scale=None: (q, k))
def score(q: Tensor, k: Tensor, scale: float | None = None) -> Tensor:
    """The first half of `attend`, for a variant that changes the scores: (B, H, T, S), in fp32."""
    B, H, T, D = q.shape
    products = q.reshape(B, k.shape[1], -1, D) @ k.transpose(-2, -1)
    return products.reshape(B, H, T, -1).float() * (D**-0.5 if scale is None else scale)


@wrap_torch_function(lambda scores, v, mask: (scores, v))
def average(scores: Tensor, v: Tensor, mask: Tensor) -> Tensor:
    """The second half. Scores beyond the S keys' take their share of the weight, for no value."""
    B, H, T, columns = scores.shape
    KV, S = v.shape[1:3]
    if mask.dtype == torch.bool:
        mask = torch.where(mask, 0.0, -torch.inf)
    scores = scores + F.pad(mask, (0, columns - S))
    weights = scores.softmax(dim=-1)[..., :S].to(v.dtype)
    if wanted_weights is not None:
        wanted_weights.append(weights)
    return (weights.reshape(B, KV, -1, S) @ v).reshape(B, H, T, -1)


class State(nn.Module):
    """A tensor that a layer carries from each token to the next, in fp32. It never grows."""

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.shape = shape

    def read(self, cache: LayerCache | None, pos: Tensor) -> Tensor:
        """As it was before the tokens at `pos`: (B or 1, *shape). A text starts with zeros."""
        if cache is None:
            return torch.zeros(1, *self.shape, dtype=torch.float32, device=pos.device)
        first = pos[:, :1]
        stored = cast(StateCache, own_part(cache, self)).after(first - 1)
        return (stored * (first > 0).float()).view(-1, *self.shape)

    def write(self, cache: LayerCache | None, pos: Tensor, value: Tensor) -> None:
        """Keep `value`, (B, *shape), as the state after the tokens at `pos`."""
        if cache is not None:
            own_part(cache, self).write(pos[:, -1:], (value.flatten(1),))


class StateCache(LayerCache):
    """A State has two slots, for even positions and for odd ones.

    So a step never writes over what it has read. It can be run again, as it is during warm-up.
    """

    @classmethod
    def zeros(cls, state: State, batch: int, device: torch.device | str) -> "StateCache":
        size = math.prod(state.shape)
        return cls([torch.zeros(batch, 1, 2, size, dtype=torch.float32, device=device)])

    def rows(self, pos: Tensor) -> Tensor:
        return torch.arange(len(pos), device=pos.device)[:, None]

    def after(self, pos: Tensor) -> Tensor:
        slots = self.buffers[0].flatten(0, 2)
        return F.embedding(2 * self.rows(pos) + pos % 2, slots)[:, 0]

    def write(self, slots: Tensor, new: tuple[Tensor, ...]) -> None:
        self.buffers[0][self.rows(slots), :, slots % 2] = new[0][:, None, None].float()

    def view(self, length: int, rows: slice) -> LayerCache:
        return StateCache([self.buffers[0][rows]])


class NestedCache(LayerCache):
    """For a block whose attention has a State, or another Attention, inside it."""

    def __init__(self, parts: dict[nn.Module, LayerCache]) -> None:
        super().__init__([buffer for part in parts.values() for buffer in part.buffers])
        self.parts = parts


def keepers(module: nn.Module) -> list[Attention | State]:
    """All that can keep something between steps. A KVCache has a layer for each, in this order."""
    return [x for x in module.modules() if isinstance(x, Attention | State)]


def by_block(cache: KVCache | None, blocks: nn.ModuleList) -> list[LayerCache | None]:
    if cache is None:
        return [None] * len(blocks)
    if len(cache.layers) == len(blocks):
        return list(cache.layers)
    layers = iter(cache.layers)
    return [NestedCache({keeper: next(layers) for keeper in keepers(block)}) for block in blocks]


def own_part(cache: LayerCache, keeper: Attention | State) -> LayerCache:
    return cache.parts[keeper] if isinstance(cache, NestedCache) else cache


def stretch_frequencies(
    inverse_frequency: Tensor, factor: float, low: float, high: float, trained_context: int
) -> Tensor:
    """Llama 3 reaches past its trained context by slowing its slowest pairs down by `factor`."""
    turns = trained_context * inverse_frequency / (2 * math.pi)
    unchanged_share = ((turns - low) / (high - low)).clamp(0, 1)
    return inverse_frequency * (unchanged_share + (1 - unchanged_share) / factor)


def every_position(tokens: Tensor, pos: Tensor | int | None, cache: KVCache | None) -> Tensor:
    """Each token's position, (B or 1, T), from any of the forms that `GPT.forward` takes."""
    T = tokens.shape[1]
    if pos is None and cache is not None:
        raise ValueError("a cache has no cursor: say at which position the tokens start")
    positions: Tensor
    if isinstance(pos, Tensor):
        positions = torch.atleast_2d(pos.to(tokens.device))
        # A flat list of B numbers could be each row's start, or each token's position.
        ambiguous = pos.ndim == 1 and len(pos) == len(tokens) > 1
        if ambiguous or positions.ndim > 2 or positions.shape[1] not in (1, T):
            raise ValueError("pos must be a number, or have the shape (B, 1) or (B, T)")
        if positions.shape[1] != T:
            positions = positions + torch.arange(T, device=tokens.device)
    else:
        positions = torch.arange(T, device=tokens.device)[None] + (pos or 0)
    return positions if cache is None else positions.expand_as(tokens)


def initialise_weights(model: GPT) -> None:
    """Any Linear named `out` starts at zero, so that a new block starts by changing nothing."""
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear):
            if name.endswith(".out") or module is model.head:
                nn.init.zeros_(module.weight)
            if module.bias is not None:
                nn.init.zeros_(module.bias)
        elif isinstance(module, nn.Embedding):
            # It must be small if it makes the logits too.
            nn.init.normal_(module.weight, std=0.02 if model.config.tie_embeddings else 0.3)


def complete_config(config: GPTConfig) -> None:
    """Replace the zeros that mean "the usual", and refuse a shape that cannot work."""
    for name in ("vocab_size", "context", "n_layer", "n_embd", "n_head", "rope_theta"):
        if not 0 < getattr(config, name) <= 1e15:
            raise ValueError(f"{name} must be positive, up to 1e15, not {getattr(config, name)}")
    for name in ("n_kv_head", "head_dim", "window", "latent_dim", "mlp_dim", "norm_eps"):
        if not 0 <= getattr(config, name) <= 1e15:
            raise ValueError(f"{name} must be from 0 to 1e15, not {getattr(config, name)}")
    if not config.head_dim and config.n_embd % config.n_head:
        raise ValueError(f"n_head ({config.n_head}) must divide n_embd ({config.n_embd})")

    head_dim = config.head_dim or config.n_embd // config.n_head
    usual = {
        "n_kv_head": config.n_head,
        "head_dim": head_dim,
        "latent_dim": head_dim,
        "mlp_dim": 4 * config.n_embd,
    }
    for name, value in usual.items():
        if not getattr(config, name):
            object.__setattr__(config, name, value)  # the config is frozen from here on

    if config.n_head % config.n_kv_head:
        fits = [n for n in range(1, min(config.n_head, 1024) + 1) if config.n_head % n == 0]
        raise ValueError(
            f"n_kv_head ({config.n_kv_head}) must divide n_head ({config.n_head}), so that "
            f"the groups are equal: choose from {fits}"
        )
    if config.positions == "rope" and head_dim % 2:
        raise ValueError(f"RoPE rotates pairs of numbers: head_dim ({head_dim}) must be even")
    if config.rope_scaling:
        _, low, high, _ = config.rope_scaling
        if not (min(config.rope_scaling) > 0 and low < high):
            raise ValueError("rope_scaling must be 4 positive numbers, the second below the third")
    if not 0 <= config.dropout < 1:
        raise ValueError(f"dropout must be at least 0 and below 1, not {config.dropout}")
    if not all(0 <= layer < config.n_layer for layer in config.full_layers):
        raise ValueError(f"full_layers must be layer numbers below {config.n_layer}")
    if config.attention not in VARIANTS:
        raise ValueError(
            f"no attention {config.attention!r} in {__file__}: use {[*VARIANTS]}, or first import "
            "the file that adds it, such as kvgpt.variants"
        )
