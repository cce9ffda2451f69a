"""Attention for one decode step on a GPU.

One program takes one KV head of one row over one stretch of its keys, and serves all the
queries of that head's group, so each key is read once. Stretches spread a long context over the
chip, and a second kernel joins them. Slots that the mask hides are never loaded, which is how
rows of different lengths and windows are served.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvgpt.fast.masks import additive

PROGRAMS = 1024  # enough to fill the largest chips several times over


@triton.jit  # type: ignore[untyped-decorator]
def _load(  # type: ignore[no-untyped-def]
    data, scales, table, strides, b, h, s, d, wanted, D: tl.constexpr, dtype: tl.constexpr
):
    """A tile of keys or values. Only this knows about paging and 8-bit storage."""
    if table is not None:
        s = tl.load(table + b * strides[6] + h * strides[7] + s * strides[8], wanted, 0)
    at = data + b * strides[0] + h * strides[1] + s[:, None] * strides[2] + d[None, :]
    x = tl.load(at, wanted[:, None] & (d[None, :] < D), 0)
    if scales is not None:
        scale = tl.load(scales + b * strides[3] + h * strides[4] + s * strides[5], wanted, 0)
        x = x.to(tl.float32) * scale.to(tl.float32)[:, None]
    return x.to(dtype)


@triton.jit  # type: ignore[untyped-decorator]
def attend_stretch(  # type: ignore[no-untyped-def]
    parts, q, mask, mask_strides,
    k, k_scales, k_table, k_strides, v, v_scales, v_table, v_strides, scale, KV, S,
    G: tl.constexpr, D: tl.constexpr, DV: tl.constexpr, ONE_MASK: tl.constexpr,
    BLOCK_G: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_S: tl.constexpr, TILES: tl.constexpr,
):  # fmt: skip
    head, stretch = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    b, h = head // KV, head % KV
    g, d = tl.program_id(2) * BLOCK_G + tl.arange(0, BLOCK_G), tl.arange(0, BLOCK_D)
    real = g[:, None] < G  # the group is padded to a size that tensor cores take
    query = tl.load(q + (head * G + g[:, None]) * D + d[None, :], real & (d[None, :] < D), 0)
    masks = mask + b * mask_strides[0] + h * mask_strides[1] + g[:, None] * mask_strides[2]
    top = tl.full([BLOCK_G], -1e30, tl.float32)
    weight = tl.zeros([BLOCK_G], tl.float32)
    out = tl.zeros([BLOCK_G, BLOCK_D], tl.float32)
    for tile in range(TILES):
        s = (stretch * TILES + tile) * BLOCK_S + tl.arange(0, BLOCK_S)
        if ONE_MASK:  # the usual case: one mask for the whole group
            row = mask + b * mask_strides[0] + h * mask_strides[1]
            shared = tl.load(row + s, s < S, -float("inf"))
            bias, wanted = (
                tl.broadcast_to(shared[None, :], BLOCK_G, BLOCK_S),
                shared > -float("inf"),
            )
        else:
            bias = tl.load(masks + s[None, :], real & (s[None, :] < S), -float("inf"))
            wanted = tl.max(bias, 0) > -float("inf")
        keys = _load(k, k_scales, k_table, k_strides, b, h, s, d, wanted, D, query.dtype)
        scores = tl.dot(query, tl.trans(keys), input_precision="ieee") * scale + bias
        # A running softmax: when the top score rises, shrink what has been added so far.
        new_top = tl.maximum(top, tl.max(scores, 1))
        shrink, p = tl.exp(top - new_top), tl.exp(scores - new_top[:, None])
        values = _load(v, v_scales, v_table, v_strides, b, h, s, d, wanted, DV, query.dtype)
        out = out * shrink[:, None] + tl.dot(p.to(query.dtype), values, input_precision="ieee")
        top, weight = new_top, weight * shrink + tl.sum(p, 1)
    at = parts + ((head * G + g) * tl.num_programs(1) + stretch) * (DV + 2)
    tl.store(at, top, g < G)
    tl.store(at + 1, weight, g < G)
    tl.store(at[:, None] + 2 + d[None, :], out, real & (d[None, :] < DV))


@triton.jit  # type: ignore[untyped-decorator]
def join_stretches(  # type: ignore[no-untyped-def]
    out, parts, stretches, DV: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_N: tl.constexpr
):
    query, n, d = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_D)
    at, real = parts + (query * stretches + n) * (DV + 2), n < stretches
    top = tl.load(at, real, -1e30)
    shrink = tl.exp(top - tl.max(top, 0))
    weight = tl.sum(tl.load(at + 1, real, 0) * shrink, 0)
    values = tl.load(at[:, None] + 2 + d[None, :], real[:, None] & (d[None, :] < DV), 0)
    y = tl.sum(values * shrink[:, None], 0) / tl.maximum(weight, 1e-30)
    tl.store(out + query * DV + d, y, d < DV)


def _stream(data: Tensor, scales: Tensor | None, table: Tensor | None) -> tuple[Any, ...]:
    def strides(x: Tensor | None) -> tuple[int, ...]:  # a paged pool has no row or head axis
        return (0, 0, 0) if x is None else (0, 0, x.stride(0)) if x.ndim == 2 else x.stride()[:3]

    data = data if data.stride(-1) == 1 else data.contiguous()
    return data, scales, table, (*strides(data), *strides(scales), *strides(table))


# Any strides will do. Without that tag, Inductor may copy the cache to give it other ones.
@torch.library.custom_op(
    "kvgpt::decode_attention", mutates_args=(), tags=[torch.Tag.flexible_layout]
)
def _launch(
    q: Tensor, bias: Tensor,
    k: Tensor, k_scales: Tensor | None, k_table: Tensor | None,
    v: Tensor, v_scales: Tensor | None, v_table: Tensor | None, scale: float,
) -> Tensor:  # fmt: skip
    (B, KV, G, D), S, DV = q.shape, bias.shape[-1], v.shape[-1]
    bias = bias.contiguous().expand(B, KV, G, S)
    block_d = max(16, triton.next_power_of_2(max(D, DV)))
    block_s = max(16, min(64, 16_384 // (block_d * q.itemsize)))  # fits in shared memory
    tiles = triton.cdiv(S, block_s)
    wanted = min(64, triton.cdiv(PROGRAMS, B * KV))
    per_stretch = triton.next_power_of_2(triton.cdiv(tiles, wanted))
    stretches = triton.cdiv(tiles, per_stretch)
    block_g = 16 if G <= 16 or block_d > 128 else min(128, triton.next_power_of_2(G))
    parts = q.new_empty(B, KV, G, stretches, DV + 2, dtype=torch.float32)
    attend_stretch[B * KV, stretches, triton.cdiv(G, block_g)](
        parts, q.contiguous(), bias, bias.stride()[:3],
        *_stream(k, k_scales, k_table), *_stream(v, v_scales, v_table), scale, KV, S,
        G, D, DV, G == 1 or bias.stride(2) == 0, block_g, block_d, block_s, per_stretch,
    )  # fmt: skip
    out = q.new_empty(B, KV, G, DV)
    join_stretches[(B * KV * G,)](
        out, parts, stretches, DV, block_d, triton.next_power_of_2(stretches)
    )
    return out


@_launch.register_fake
def _(
    q: Tensor, bias: Tensor, k: Tensor, k_scales: Any, k_table: Any, v: Tensor, *_: Any
) -> Tensor:
    return q.new_empty(*q.shape[:3], v.shape[-1])


def decode_attention(q: Tensor, mask: Tensor, *streams: Any, scale: float | None = None) -> Tensor:
    """scaled_dot_product_attention, with keys and values each given as (data, scales, table)."""
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    out: Tensor = _launch(q, additive(mask), *streams, scale)
    return out
