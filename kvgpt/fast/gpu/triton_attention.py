"""Attention for one decode step on a GPU, by split-K.

One program takes one KV head of one row over one split of its keys, and serves all the queries
of that head's group, so each key is read once. The splits spread a long context over the chip,
and a second kernel joins them. Tiles of keys are dealt to the splits in turn, so that they share
the work evenly however much of the cache is filled.

Lengths are run-time arguments: a model's kernels are compiled once, and serve every request.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvgpt.cache.parts import Spans
from kvgpt.fast.coverage import count_kernel_call
from kvgpt.fast.gpu import multiprocessors
from kvgpt.fast.masks import without_repeats
from kvgpt.fast.packed import Packed

PROGRAMS_PER_MULTIPROCESSOR = 8
TILE_BYTES = 16_384  # of keys. A few such tiles of keys and of values fit in shared memory.
LENGTHS = [
    "mask_b",
    "mask_h",
    "mask_g",
    "k_b",
    "k_h",
    "v_b",
    "v_h",
    "S",
    "all_splits",
    "first_split",
]


@triton.jit  # type: ignore[untyped-decorator]
def _load(  # type: ignore[no-untyped-def]
    data, scales, table, slot, wanted, d, STRIDE: tl.constexpr, D: tl.constexpr, dtype: tl.constexpr
):
    """A tile of keys or values. Only this knows about paging, and 8-bit and 4-bit storage."""
    if table is not None:
        slot = tl.load(table + slot, wanted, 0)
    inside = wanted[:, None] & (d[None, :] < D)
    if data.dtype.element_ty == tl.uint8:  # as kvgpt/cache/nibbles.py packs them
        byte = tl.load(data + slot[:, None] * STRIDE + d[None, :] % (D // 2), inside, 0).to(
            tl.int32
        )
        level = tl.where(d[None, :] < D // 2, byte & 15, (byte >> 4) ^ 8)
        x = level.to(tl.float32) - 7.5
    else:
        x = tl.load(data + slot[:, None] * STRIDE + d[None, :], inside, 0)
    if scales is not None:
        x = x.to(tl.float32) * tl.load(scales + slot, wanted, 0).to(tl.float32)[:, None]
    return x.to(dtype)


@triton.jit  # type: ignore[untyped-decorator]
def _bias(at, inside, BOOLEAN: tl.constexpr):  # type: ignore[no-untyped-def]
    """Part of the mask, as numbers to add to the scores."""
    if BOOLEAN:
        bias = tl.where(tl.load(at, inside, 0) != 0, 0.0, -float("inf"))
    else:
        bias = tl.where(inside, tl.load(at, inside, 0).to(tl.float32), -float("inf"))
    return bias


@triton.jit  # type: ignore[untyped-decorator]
def _visible_turns(  # type: ignore[no-untyped-def]
    mask, split, splits, turns, S, BOOLEAN: tl.constexpr, BLOCK_S: tl.constexpr
):
    """From which of its turns to which this split is dealt a key that the mask shows."""
    first, end = turns, turns * 0
    for start in range(0, turns, 16):
        turn = start + tl.arange(0, 16)
        s = (split + turn[:, None] * splits) * BLOCK_S + tl.arange(0, BLOCK_S)[None, :]
        shown = tl.max(_bias(mask + s, s < S, BOOLEAN), 1) > -float("inf")
        first = tl.minimum(first, tl.min(tl.where(shown, turn, turns), 0))
        end = tl.maximum(end, tl.max(tl.where(shown, turn + 1, 0), 0))
    return first, end


@triton.jit(do_not_specialize=LENGTHS)  # type: ignore[untyped-decorator]
def attend_split(  # type: ignore[no-untyped-def]
    parts, q, mask, mask_b, mask_h, mask_g, spans, all_splits, first_split,
    k, k_scales, k_table, k_b, k_h, K_STRIDE: tl.constexpr,
    v, v_scales, v_table, v_b, v_h, V_STRIDE: tl.constexpr,
    scale, cap, S, KV: tl.constexpr, G: tl.constexpr, D: tl.constexpr, DV: tl.constexpr,
    BOOLEAN: tl.constexpr, ONE_MASK: tl.constexpr,
    BLOCK_G: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_S: tl.constexpr,
):  # fmt: skip
    head, split, splits = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    b, h = head // KV, head % KV
    g, d = tl.program_id(2) * BLOCK_G + tl.arange(0, BLOCK_G), tl.arange(0, BLOCK_D)
    real = g[:, None] < G  # the group is padded to a size that tensor cores take
    query = tl.load(q + (head * G + g[:, None]) * D + d[None, :], real & (d[None, :] < D), 0)
    first_key, first_value = b * k_b + h * k_h, b * v_b + h * v_h
    if spans is not None:  # in place of a mask, each head has a start and a length
        first_key = tl.load(spans + 2 * head)
        first_value = first_key
        S = tl.load(spans + 2 * head + 1).to(tl.int32)
    else:
        mask += b * mask_b + h * mask_h

    end = tl.cdiv(tl.cdiv(S, BLOCK_S) - split, splits)
    first = end * 0
    if ONE_MASK and spans is None:  # the usual case: one mask for the whole group
        first, end = _visible_turns(mask, split, splits, end, S, BOOLEAN, BLOCK_S)

    top = tl.full([BLOCK_G], -1e30, tl.float32)
    weight = tl.zeros([BLOCK_G], tl.float32)
    out = tl.zeros([BLOCK_G, BLOCK_D], tl.float32)
    for turn in range(first, end):
        s = (split + turn * splits) * BLOCK_S + tl.arange(0, BLOCK_S)
        if spans is not None:
            wanted = s < S
            bias = tl.where(wanted, 0.0, -float("inf"))[None, :]
        elif ONE_MASK:
            wanted = s < S
            bias = _bias(mask + s, wanted, BOOLEAN)[None, :]
        else:
            bias = _bias(mask + g[:, None] * mask_g + s[None, :], real & (s[None, :] < S), BOOLEAN)
            wanted = tl.max(bias, 0) > -float("inf")
        keys = _load(k, k_scales, k_table, first_key + s, wanted, d, K_STRIDE, D, query.dtype)
        scores = tl.dot(query, tl.trans(keys), input_precision="ieee") * scale
        if cap is not None:
            scores = cap * (2 * tl.sigmoid(2 * scores) - 1)  # which is tanh
        scores += bias
        # A running softmax: when the top score rises, shrink what has been added so far.
        new_top = tl.maximum(top, tl.max(scores, 1))
        shrink, p = tl.exp(top - new_top), tl.exp(scores - new_top[:, None])
        values = _load(v, v_scales, v_table, first_value + s, wanted, d, V_STRIDE, DV, query.dtype)
        out = out * shrink[:, None] + tl.dot(p.to(query.dtype), values, input_precision="ieee")
        top, weight = new_top, weight * shrink + tl.sum(p, 1)
    at = parts + ((head * G + g) * all_splits + first_split + split) * (DV + 2)
    tl.store(at, top, g < G)
    tl.store(at + 1, weight, g < G)
    tl.store(at[:, None] + 2 + d[None, :], out, real & (d[None, :] < DV))


@triton.jit(do_not_specialize=["splits"])  # type: ignore[untyped-decorator]
def join_splits(  # type: ignore[no-untyped-def]
    out, parts, sink, splits, DV: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_N: tl.constexpr
):
    """One query's splits, averaged by the same running softmax."""
    query, d = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_D)
    top = tl.full([], -1e30, tl.float32)
    weight = tl.full([], 0, tl.float32)
    total = tl.zeros([BLOCK_D], tl.float32)
    if sink is not None:  # one more score, with no value
        sunk = tl.load(sink + query)
        top = tl.maximum(top, sunk)
        weight = tl.exp(sunk - top)
    for start in range(0, splits, BLOCK_N):
        n = start + tl.arange(0, BLOCK_N)
        at, real = parts + (query * splits + n) * (DV + 2), n < splits
        tops = tl.load(at, real, -1e30)
        sums = tl.load(at[:, None] + 2 + d[None, :], real[:, None] & (d[None, :] < DV), 0)
        new_top = tl.maximum(top, tl.max(tops, 0))
        shrink, shares = tl.exp(top - new_top), tl.exp(tops - new_top)
        weight = weight * shrink + tl.sum(tl.load(at + 1, real, 0) * shares, 0)
        total = total * shrink + tl.sum(sums * shares[:, None], 0)
        top = new_top
    tl.store(out + query * DV + d, total / tl.maximum(weight, 1e-30), d < DV)


def _slot_strides(x: Tensor) -> tuple[float, float]:
    """How many slots apart its rows are, and its heads. An axis of length 1 has no stride."""
    row, head = (x.stride(axis) / max(1, x.stride(2)) * (x.shape[axis] > 1) for axis in (0, 1))
    return row, head


def _stream(data: Tensor, scales: Tensor | None, table: Tensor | None) -> tuple[Any, ...]:
    """The kernel's arguments for keys or values. It finds a vector and its scale by one slot."""
    if table is not None:
        scales = None if scales is None else scales.contiguous()
        table = table.contiguous()
        return data.contiguous(), scales, table, *table.stride()[:2], data.shape[-1]
    if data.ndim == 2:  # one list, into which spans point
        return data, scales, None, 0, 0, data.stride(0)
    strides = _slot_strides(data)
    in_slots = data.stride(3) == 1 and data.stride(2) > 0 and all(x.is_integer() for x in strides)
    if not in_slots or not (scales is None or _scales_match(scales, strides)):  # an edit's doing
        data = data.clone(memory_format=torch.contiguous_format)
        scales = None if scales is None else scales.clone(memory_format=torch.contiguous_format)
        strides = _slot_strides(data)
    return data, scales, None, *map(int, strides), data.stride(2)


def _scales_match(scales: Tensor, strides: tuple[float, float]) -> bool:
    return scales.stride(2) == 1 and _slot_strides(scales) == strides


class Keys(NamedTuple):
    """One part of a cache, as it is stored."""

    k: Packed
    v: Packed
    mask: Tensor | None
    spans: Spans | None = None


def decode_attention(
    q: Tensor, mask: Tensor,
    k: Tensor, k_scales: Tensor | None, k_table: Tensor | None,
    v: Tensor, v_scales: Tensor | None, v_table: Tensor | None, scale: float | None = None,
    cap: float | None = None, sink: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """`plain_attention`, with keys and values each given as (data, scales, table)."""
    keys = Keys(Packed(k, k_scales, k_table), Packed(v, v_scales, v_table), mask)
    return decode_attention_to(q, [keys], scale, cap, sink)


def decode_attention_to(
    q: Tensor, parts: list[Keys], scale: float | None,
    cap: float | None = None, sink: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """Each part of the cache gets splits of its own, and all of them are joined at once."""
    count_kernel_call(*(x.data for part in parts for x in (part.k, part.v)))
    (B, KV, G, D), DV = q.shape, parts[0].v.width
    scale = D**-0.5 if scale is None else scale

    block_d = max(16, triton.next_power_of_2(max(D, DV)))
    vectors_per_tile = TILE_BYTES // (block_d * q.itemsize)
    block_s = max(16, min(64, vectors_per_tile))
    block_g = max(16, min(32, vectors_per_tile, triton.next_power_of_2(G)))
    stages = 3 if vectors_per_tile >= 16 else 1  # how many tiles are in flight at once
    group_blocks, chip = triton.cdiv(G, block_g), multiprocessors(q.device)
    to_fill_chip = triton.cdiv(PROGRAMS_PER_MULTIPROCESSOR * chip, B * KV * group_blocks)
    lengths = [part.spans.longest if part.spans else part.k.shape[2] for part in parts]
    splits = [min(to_fill_chip, chip, triton.cdiv(S, block_s)) for S in lengths]

    results = q.new_empty(B, KV, G, sum(splits), DV + 2, dtype=torch.float32)
    for number, ((k, v, mask, spans), S) in enumerate(zip(parts, lengths, strict=True)):
        strides: tuple[int, ...] = (0, 0, 0)
        if mask is not None:
            mask = without_repeats(mask.expand(B, KV, G, S)).contiguous().expand(B, KV, G, S)
            strides = mask.stride()[:3]
        boolean, one_mask = mask is None or mask.dtype == torch.bool, G == 1 or strides[2] == 0
        bounds = spans.bounds.contiguous() if spans else None
        attend_split[B * KV, splits[number], group_blocks](
            results, q.contiguous(), mask, *strides, bounds, sum(splits), sum(splits[:number]),
            *_stream(*k), *_stream(*v),
            scale, cap, S, KV, G, D, DV, boolean, one_mask, block_g, block_d, block_s,
            num_stages=stages,
        )  # fmt: skip
    out = q.new_empty(B, KV, G, DV)
    sink = None if sink is None else sink.contiguous()
    join_splits[(B * KV * G,)](out, results, sink, sum(splits), DV, block_d, 32)
    return out
