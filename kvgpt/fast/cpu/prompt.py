"""Attention for a prompt. It skips what the mask hides, and never widens the mask to floats.

A strip of queries meets one block of keys at a time, and its softmax is kept up as they come.
Every scratch matrix has a column for each query, so a vector is some queries, and sums run down.
"""

from kvgpt.fast.cpu.instructions import Operand, compiled, inline, operand, row, size_of
from kvgpt.fast.cpu.rows import INF, STRIDED, exp, get, highest, put, tanh
from kvgpt.fast.cpu.simd import (
    F32,
    I8,
    WIDE,
    Vec,
    lane,
    larger,
    load_one,
    load_wide,
    smaller,
    splat,
    splat_wide,
    spread,
    store,
    store_one,
    store_upto,
    word,
)

QUERIES, KEYS = 64, 48
PITCH = 4 * QUERIES  # bytes
HIDDEN, PLAIN, MIXED = range(3)  # what the mask does to a block

Pair = tuple[Vec, Vec]


def scratch_size(key_width: int, value_width: int) -> int:
    """In fp32 numbers, for each thread: the matrices that `attend_strip` lays out."""
    return QUERIES * (2 + 2 * KEYS + key_width + value_width + 6 + max(key_width, value_width) + 16)


@inline
def pair(at: int) -> Pair:
    return load_wide(at, F32), load_wide(at + 4 * WIDE, F32)


@inline
def add_scaled(sofar: Pair, factor_at: int, x: Pair) -> Pair:
    factor = spread(factor_at)
    return sofar[0] + factor * x[0], sofar[1] + factor * x[1]


@compiled()
def multiply(out: int, rows: int, left: int, down: int, along: int, right: int, depth: int) -> None:
    """out (rows, QUERIES) += left (rows, depth) right (depth, QUERIES), six rows at a time."""
    for first in range(0, rows, 6):
        for column in range(0, PITCH, 8 * WIDE):
            to = out + first * PITCH + column
            a, b, c = pair(to), pair(to + PITCH), pair(to + 2 * PITCH)
            d, e, f = pair(to + 3 * PITCH), pair(to + 4 * PITCH), pair(to + 5 * PITCH)
            for i in range(depth):
                x, at = pair(right + i * PITCH + column), left + first * down + i * along
                a, b = add_scaled(a, at, x), add_scaled(b, at + down, x)
                c, d = add_scaled(c, at + 2 * down, x), add_scaled(d, at + 3 * down, x)
                e, f = add_scaled(e, at + 4 * down, x), add_scaled(f, at + 5 * down, x)
            for low, high in (a, b, c, d, e, f):
                store_upto(to, low, WIDE)
                store_upto(to + 4 * WIDE, high, WIDE)
                to += PITCH


@inline
def fill(at: int, rows: int, value: float) -> None:
    for i in range(0, rows * PITCH, 4 * WIDE):
        store_upto(at + i, splat_wide(value), WIDE)


@compiled()
def widen(
    to: int, x: Operand, scales: Operand, where: tuple[int, int, int], count: int, width: int
) -> int:
    """Copy a block of keys or values to fp32 rows. Past the last, it repeats. Returns the pitch."""
    pitch, (b, h, start) = 4 * ((width + 15) & -16), where
    whole = width & -WIDE if x.s3 == size_of(x.kind) else 0
    for key in range(KEYS):
        slot = start + min(key, count - 1)
        at = row(x, b, h, slot)
        scale = load_one(row(scales, b, h, slot), scales.kind) if scales.address else splat(1.0)
        for i in range(0, whole, WIDE):
            store_upto(
                to + key * pitch + 4 * i, load_wide(at + i * x.s3, x.kind) * lane(scale, 0), WIDE
            )
        for i in range(whole, width, 8):
            store(to + key * pitch + 4 * i, F32, get(x, at, i, width, 0.0, STRIDED) * scale)
    return pitch


@compiled()
def survey(mask: Operand, start: int, rows: int, count: int) -> int:
    shown, gone = (1.0, 0.0) if mask.kind == I8 else (0.0, -INF)
    if mask.kind == I8 and mask.s3 == 1 and count == KEYS:  # the usual case, 8 booleans at a time
        every, some = -1, 0
        for query in range(rows):
            for i in range(0, KEYS, 8):
                eight = word(start + query * mask.s2 + i)
                every, some = every & eight, some | eight
        return HIDDEN if not some else PLAIN if every == 0x0101010101010101 else MIXED
    low, high = splat(INF), splat(-INF)
    for query in range(rows):
        for i in range(0, KEYS, 8):
            x = get(mask, start + query * mask.s2, i, count, gone, STRIDED)
            low, high = smaller(low, x), larger(high, x)
    top, bottom = lane(highest(high), 0), -lane(highest(0.0 - low), 0)
    return HIDDEN if top == gone else PLAIN if top == bottom == shown else MIXED


@inline
def transpose(to: int, x: Operand, kind: int, start: int, rows: int, count: int) -> None:
    """Each row of x becomes a column. A boolean becomes what the scores need added."""
    for query in range(rows):
        for i in range(count):
            value = load_one(start + query * x.s2 + i * x.s3, kind)
            store_one(
                to + i * PITCH + 4 * query, F32, (value - 1.0) * 3e38 if kind == I8 else value
            )


@compiled()
def soften(scores: int, tops: int, totals: int, out: int, width: int) -> None:
    """Turn scores into weights. What was summed under a lower top score is scaled down."""
    for column in range(0, PITCH, 4 * WIDE):
        top = before = load_wide(tops + column, F32)
        for at in range(scores + column, scores + KEYS * PITCH, PITCH):
            top = larger(top, load_wide(at, F32))
        shrink = exp(before - top)
        total = load_wide(totals + column, F32) * shrink
        for at in range(scores + column, scores + KEYS * PITCH, PITCH):
            weight = exp(load_wide(at, F32) - top)
            total = total + weight
            store_upto(at, weight, WIDE)
        for at in range(out + column, out + width * PITCH, PITCH):
            store_upto(at, load_wide(at, F32) * shrink, WIDE)
        store_upto(tops + column, top, WIDE)
        store_upto(totals + column, total, WIDE)


@compiled()
def attend_strip(instruction: int, b: int, h: int, first: int, tops: int) -> None:
    """Operands: out, scaled q, k, v, mask, scratch, k's scales, v's, the cap, the sink.

    This thread's scratch is at `tops`.
    """
    _, _, _, R, S, widths = operand(instruction, -1)
    D, DV = divmod(widths, 2**32)
    result, q, k = operand(instruction, 0), operand(instruction, 1), operand(instruction, 2)
    v, mask, rows = operand(instruction, 3), operand(instruction, 4), min(QUERIES, R - first)
    totals, scores = tops + PITCH, tops + 2 * PITCH
    queries = scores + KEYS * PITCH
    out = queries + D * PITCH
    uncapped = out + (DV + 6) * PITCH
    block = uncapped + KEYS * PITCH
    cap, sink = operand(instruction, 8).address, operand(instruction, 9)
    fill(tops, 1, -1e30)
    fill(totals, 1 + KEYS + D + DV + 6, 0.0)
    transpose(queries, q, F32, row(q, b, h, first), rows, D)
    if sink.address:  # it is the first score that each query meets
        transpose(tops, sink, F32, row(sink, b, h, first), rows, 1)
        fill(totals, 1, 1.0)
    for start in range(0, S, KEYS):
        count, bias = min(KEYS, S - start), row(mask, b, h, first) + start * mask.s3
        seen = survey(mask, bias, rows if mask.s2 else 1, count)
        if seen == HIDDEN:
            continue
        fill(scores, KEYS, 0.0 if seen == PLAIN else -INF)
        if seen == MIXED and mask.kind == I8:
            transpose(scores, mask, I8, bias, rows, count)
        elif seen == MIXED:
            transpose(scores, mask, mask.kind, bias, rows, count)
        pitch = widen(block, k, operand(instruction, 6), (b, h, start), count, D)
        if cap:
            fill(uncapped, KEYS, 0.0)
        multiply(uncapped if cap else scores, KEYS, block, pitch, 4, queries, D)
        for i in range(0, KEYS * PITCH if cap else 0, 4 * WIDE):
            capped = spread(cap) * tanh(load_wide(uncapped + i, F32))
            store_upto(scores + i, load_wide(scores + i, F32) + capped, WIDE)
        soften(scores, tops, totals, out, DV)
        pitch = widen(block, v, operand(instruction, 7), (b, h, start), count, DV)
        multiply(out, DV, block, 4, pitch, scores, KEYS)
    columns = Operand(out, F32, 0, 0, 4, PITCH)
    for query in range(rows):
        total = larger(load_one(totals + 4 * query, F32), 1e-30)
        for i in range(0, DV, 8):
            y = get(columns, row(columns, 0, 0, query), i, DV, 0.0, STRIDED) / total
            put(result, row(result, b, h, first + query), i, DV, y, STRIDED)


@compiled()
def attend_prompt(instruction: int, thread: int, threads: int) -> None:
    _, _, heads, R, _, _ = operand(instruction, -1)
    out, scratch = operand(instruction, 0), row(operand(instruction, 5), 0, 0, thread)
    strips = (R + QUERIES - 1) // QUERIES
    for item in range(thread, heads * strips, threads):
        head, strip = divmod(item, strips)
        b, h = divmod(head, out.s0 // out.s1)
        attend_strip(instruction, b, h, strip * QUERIES, scratch)
