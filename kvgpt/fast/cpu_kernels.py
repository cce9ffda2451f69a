"""The compiled loop that replays a recorded step on the CPU, and the primitives it knows.

A program is an int64 array (instructions, 1 + OPERANDS, 6). An instruction's first row holds
its opcode and sizes; the others describe its operands, the output first. Nothing here knows
about models, so it is compiled once per machine and serves every model and every edit.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

import numba

from kvgpt.fast.simd import (
    BF16, F16, F32, I8, Vec, lane, larger, load, load_one, prefetch, rint, smaller, splat, sqrt,
    store, store_one, sums, two_to, with_lane, word,
)  # fmt: skip

COPY, ADD, SUB, MUL, DIV, MAX, MIN, ABS, ROUND, SILU, GELU = range(11)  # number by number
ROW_MAX, RMS_NORM, LAYER_NORM, PUT = range(11, 15)  # row by row
BMM, LINEAR, ATTEND = range(15, 18)  # products; the last two are shared among the threads
OPERANDS = 10
ROW = 6 * 8  # bytes
INSTRUCTION = (1 + OPERANDS) * ROW
TILE = 16  # keys or values widened to fp32 at a time
INF = float("inf")

Function = TypeVar("Function", bound=Callable[..., Any])


def compiled(**options: bool) -> Callable[[Function], Function]:
    plain = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False}
    return cast(Any, numba.extending.register_jitable(error_model="numpy", **plain, **options))  # type: ignore[no-any-return]


inline = compiled(forceinline=True)


class Operand(NamedTuple):
    address: int  # 0: absent
    kind: int
    s0: int  # strides, in bytes
    s1: int
    s2: int
    s3: int


@inline
def operand(instruction: int, index: int) -> Operand:
    """Operand -1 is the header: (opcode, splits, n0, n1, n2, n3)."""
    at = instruction + (index + 1) * ROW
    return Operand(
        word(at), word(at + 8), word(at + 16), word(at + 24), word(at + 32), word(at + 40)
    )


@inline
def row(x: Operand, i: int, j: int, k: int) -> int:
    return x.address + i * x.s0 + j * x.s1 + k * x.s2


@inline
def size_of(kind: int) -> int:
    return 4 if kind == F32 else 1 if kind == I8 else 2


@compiled()
def gather(at: int, kind: int, stride: int, count: int, fill: float) -> Vec:
    x = splat(fill)
    for i in range(min(count, 8)):
        x = with_lane(x, i, lane(load_one(at + i * stride, kind), 0))
    return x


@inline
def get(x: Operand, start: int, i: int, n: int, fill: float) -> Vec:
    """Numbers i to i + 8 of the row of n at `start`, padded with `fill`."""
    if x.s3 == size_of(x.kind) and i + 8 <= n:
        return load(start + i * x.s3, x.kind)
    if x.s3 == 0 and i + 8 <= n:
        return load_one(start, x.kind)
    return gather(start + i * x.s3, x.kind, x.s3, n - i, fill)


@inline
def put(x: Operand, start: int, i: int, n: int, value: Vec) -> None:
    if x.s3 == size_of(x.kind) and i + 8 <= n:
        store(start + i * x.s3, x.kind, value)
    else:
        for j in range(min(n - i, 8)):
            store_one(start + (i + j) * x.s3, x.kind, splat(lane(value, j)))


@inline
def total(x: Vec) -> Vec:
    return sums((x, x, x, x, x, x, x, x))


@inline
def highest(x: Vec) -> Vec:
    top = x
    for i in range(8):
        top = larger(top, splat(lane(x, i)))
    return splat(lane(top, 0))


@inline
def exp(x: Vec) -> Vec:
    """e^x = 2^n e^r, with a Taylor series for the small remainder r. Exactly 0 for -inf."""
    x = smaller(larger(x, splat(-88.0)), splat(88.0))
    n = rint(x * splat(1.4426950408889634))
    r = x - n * splat(0.693359375) + n * splat(2.12194440e-4)  # ln 2, in two parts
    y = splat(1 / 24) + r * (splat(1 / 120) + r * splat(1 / 720))
    return two_to(n) * (splat(1.0) + r * (splat(1.0) + r * (splat(0.5) + r * (splat(1 / 6) + r * y))))  # noqa: E501 # fmt: skip


@inline
def apply(op: int, x: Vec, y: Vec) -> Vec:
    if op == ADD:
        return x + y
    if op == MUL:
        return x * y
    if op == SUB:
        return x - y
    if op == DIV:
        return x / y
    if op == MAX:
        return larger(x, y)
    if op == MIN:
        return smaller(x, y)
    if op == ABS:
        return larger(x, splat(0.0) - x)
    if op == ROUND:
        return rint(x)
    if op == SILU or op == GELU:  # both are x * sigmoid(something)
        z = x if op == SILU else splat(1.5957691216) * (x + splat(0.044715) * x * x * x)
        return x / (splat(1.0) + exp(splat(0.0) - z))
    return x


@compiled()
def normalize(instruction: int, centred: bool, to: int, start: int, n: int) -> None:
    """Operands: out, x, weight, bias, epsilon."""
    out, x = operand(instruction, 0), operand(instruction, 1)
    weight, bias = operand(instruction, 2), operand(instruction, 3)
    mean = square = splat(0.0)
    if centred:
        for i in range(0, n, 8):
            mean = mean + get(x, start, i, n, 0.0)
        mean = total(mean) / splat(n)
    for i in range(0, n, 8):
        value = get(x, start, i, n, float(lane(mean, 0))) - mean
        square = square + value * value
    epsilon = load_one(operand(instruction, 4).address, F32)
    scale = splat(1.0) / sqrt(total(square) / splat(n) + epsilon)
    for i in range(0, n, 8):
        value = (get(x, start, i, n, 0.0) - mean) * scale * get(weight, weight.address, i, n, 0.0)
        put(out, to, i, n, value + get(bias, bias.address, i, n, 0.0))


@compiled()
def by_rows(instruction: int) -> None:
    op, _, n0, n1, n2, n = operand(instruction, -1)
    out, x, y = operand(instruction, 0), operand(instruction, 1), operand(instruction, 2)
    for a in range(n0):
        for b in range(n1):
            for c in range(n2):
                to, left, right = row(out, a, b, c), row(x, a, b, c), row(y, a, b, c)
                if op == PUT:  # out[rows[a, b], c, slots[a, b]] = x[a, b, c]
                    rows, slots = operand(instruction, 3), operand(instruction, 4)
                    to = row(out, word(row(rows, a, b, c)), c, word(row(slots, a, b, c)))
                if op == RMS_NORM or op == LAYER_NORM:
                    normalize(instruction, op == LAYER_NORM, to, left, n)
                elif op == ROW_MAX:
                    top = splat(-INF)
                    for i in range(0, n, 8):
                        top = larger(top, get(x, left, i, n, -INF))
                    store_one(to, out.kind, highest(top))
                else:
                    for i in range(0, n, 8):
                        other = get(y, right, i, n, 1.0) if ADD <= op <= MIN else splat(0.0)
                        put(out, to, i, n, apply(op, get(x, left, i, n, 0.0), other))


@compiled()
def bmm(instruction: int) -> None:
    """Many small products with any strides, such as latent attention's one per head."""
    _, _, batch, M, K, N = operand(instruction, -1)
    out, x, y = operand(instruction, 0), operand(instruction, 1), operand(instruction, 2)
    for b in range(batch):
        for m in range(M):
            for n in range(0, N, 8):
                value = splat(0.0)
                for k in range(K):
                    factor = load_one(row(x, 0, b, m) + k * x.s3, x.kind)
                    value = value + factor * get(y, row(y, 0, b, k), n, N, 0.0)
                put(out, row(out, 0, b, m), n, N, value)


@inline
def dot_8_by_1(w: int, stride: int, kind: int, x: int, n: int, ahead: int) -> Vec:
    """Eight rows of w times the fp32 vector x, while prefetching as many bytes from `ahead`."""
    a = b = c = d = e = f = g = h = splat(0.0)
    size = size_of(kind)
    for i in range(0, n, 8):
        if ahead:
            for line in range(size):
                prefetch(ahead + 8 * i * size + 64 * line)
        at, y = w + i * size, load(x + 4 * i, F32)
        a, b = a + load(at, kind) * y, b + load(at + stride, kind) * y
        c, d = c + load(at + 2 * stride, kind) * y, d + load(at + 3 * stride, kind) * y
        e, f = e + load(at + 4 * stride, kind) * y, f + load(at + 5 * stride, kind) * y
        g, h = g + load(at + 6 * stride, kind) * y, h + load(at + 7 * stride, kind) * y
    return sums((a, b, c, d, e, f, g, h))


@inline
def dot_2_by_4(w: int, stride: int, kind: int, x: int, rows: int, n: int, ahead: int) -> Vec:
    """Two rows of w times four of x (the last repeats if `rows` < 4): each load is used more."""
    a = b = c = d = e = f = g = h = splat(0.0)
    size = size_of(kind)
    x1, x2, x3 = x + 4 * n, x + 4 * n * min(2, rows - 1), x + 4 * n * min(3, rows - 1)
    for i in range(0, n, 8):
        prefetch(ahead + 2 * i * size)
        u, v = load(w + i * size, kind), load(w + stride + i * size, kind)
        p, q = load(x + 4 * i, F32), load(x1 + 4 * i, F32)
        r, s = load(x2 + 4 * i, F32), load(x3 + 4 * i, F32)
        a, b, c, d = a + u * p, b + v * p, c + u * q, d + v * q
        e, f, g, h = e + u * r, f + v * r, g + u * s, h + v * s
    return sums((a, b, c, d, e, f, g, h))


@inline
def linear_as(kind: int, instruction: int, thread: int, threads: int) -> None:
    _, _, _, M, N, K = operand(instruction, -1)
    out, x = operand(instruction, 0).address, operand(instruction, 1).address
    weight, blocks = operand(instruction, 2), (N + 7) // 8
    stride = weight.s2
    for block in range(blocks * thread // threads, blocks * (thread + 1) // threads):
        n = min(8 * block, N - 8)  # the last block overlaps its neighbour
        w = weight.address + n * stride
        for m in range(0, M, 4):
            to, rows = out + 4 * (m * N + n), min(4, M - m)
            if rows == 1:
                store(to, F32, dot_8_by_1(w, stride, kind, x + 4 * m * K, K, w + 8 * stride))
                continue
            for pair in range(0, 8, 2):
                at = w + pair * stride
                y = dot_2_by_4(at, stride, kind, x + 4 * m * K, rows, K, at + 8 * stride)
                for i in range(2 * rows):
                    store_one(to + 4 * ((i >> 1) * N + pair + (i & 1)), F32, splat(lane(y, i)))


@compiled()
def linear(instruction: int, thread: int, threads: int) -> None:
    """out (M, N) = x (M, K) weight (N, K)^T. x and out are fp32; each weight is read once."""
    kind = operand(instruction, 2).kind
    if kind == BF16:  # a constant kind gives each its own tight loop
        linear_as(BF16, instruction, thread, threads)
    elif kind == F16:
        linear_as(F16, instruction, thread, threads)
    else:
        linear_as(F32, instruction, thread, threads)


@inline
def widen_row(to: int, at: int, kind: int, D: int, scale: Vec) -> None:
    for i in range(0, D, 8):
        x = load(at + i * size_of(kind), kind)
        store(to + 4 * i, F32, x * scale if kind == I8 else x)


@compiled()
def widen(to: int, instruction: int, first: int, b: int, h: int, start: int, count: int) -> None:
    """Copy `count` keys or values to fp32. Only this knows about 16 bits, 8 bits and paging."""
    _, _, _, _, S, D = operand(instruction, -1)
    data, scales = operand(instruction, first), operand(instruction, first + 1)
    table = operand(instruction, first + 2)
    for i in range(count):
        slot, later = min(start + i, S - 1), min(start + i + 2 * TILE, S - 1)
        if table.address:
            slot, later = word(row(table, b, h, slot)), word(row(table, b, h, later))
        for line in range(0, D * data.s3, 64):
            prefetch(row(data, b, h, later) + line)
        at, target = row(data, b, h, slot), to + 4 * D * i
        if data.kind == BF16:
            widen_row(target, at, BF16, D, splat(1.0))
        elif data.kind == I8:
            widen_row(target, at, I8, D, load_one(row(scales, b, h, slot), scales.kind))
        elif data.kind == F16:
            widen_row(target, at, F16, D, splat(1.0))
        else:
            widen_row(target, at, F32, D, splat(1.0))


@inline
def add_weighted(out: int, tile: int, weights: int, D: int) -> None:
    """out (D) += weights (TILE) times tile (TILE, D)."""
    for i in range(0, D - 31, 32):  # eight independent sums keep the multipliers busy
        to = out + 4 * i
        a, b, c, d = load(to, F32), load(to + 32, F32), load(to + 64, F32), load(to + 96, F32)
        e = f = g = h = splat(0.0)
        for j in range(0, TILE, 2):
            p, q = load_one(weights + 4 * j, F32), load_one(weights + 4 * j + 4, F32)
            u, v = tile + 4 * (j * D + i), tile + 4 * (j * D + D + i)
            a, b = a + p * load(u, F32), b + p * load(u + 32, F32)
            c, d = c + p * load(u + 64, F32), d + p * load(u + 96, F32)
            e, f = e + q * load(v, F32), f + q * load(v + 32, F32)
            g, h = g + q * load(v + 64, F32), h + q * load(v + 96, F32)
        store(to, F32, a + e)
        store(to + 32, F32, b + f)
        store(to + 64, F32, c + g)
        store(to + 96, F32, d + h)
    for i in range(D - D % 32, D, 8):
        a = load(out + 4 * i, F32)
        for j in range(TILE):
            a = a + load_one(weights + 4 * j, F32) * load(tile + 4 * (j * D + i), F32)
        store(out + 4 * i, F32, a)


@compiled()
def hidden(mask: Operand, b: int, h: int, G: int, start: int) -> bool:
    top = splat(-INF)
    for g in range(G):
        at = row(mask, b, h, g) + 4 * start
        top = larger(top, larger(load(at, F32), load(at + 32, F32)))
    return bool(lane(highest(top), 0) == -INF)


@compiled()
def attend_part(instruction: int, b: int, h: int, split: int, part: int, scratch: int) -> None:
    """One KV head over one stretch of its keys, read once for all G queries of its group.

    For each query, `part` gets the top score, the softmax's sum, and the weighted values.
    """
    _, splits, _, G, S, D = operand(instruction, -1)
    q, mask = operand(instruction, 1), operand(instruction, 2)
    tiles = (S + TILE - 1) // TILE
    scores, pitch = scratch + 4 * TILE * D, 4 * TILE * tiles
    while tiles and hidden(mask, b, h, G, TILE * (tiles - 1)):  # find this row's own length
        tiles -= 1
    start, end = TILE * (tiles * split // splits), TILE * (tiles * (split + 1) // splits)
    for s in range(start, end, 8):
        widen(scratch, instruction, 3, b, h, s, 8)
        for g in range(G):
            y = dot_8_by_1(scratch, 4 * D, F32, row(q, b, h, g), D, 0)
            store(scores + g * pitch + 4 * s, F32, y + load(row(mask, b, h, g) + 4 * s, F32))
    for g in range(G):
        at, to = scores + g * pitch, part + 4 * g * (D + 16)
        top, weight = splat(-1e30), splat(0.0)
        for s in range(start, end, 8):
            top = larger(top, load(at + 4 * s, F32))
        top = highest(top)
        for s in range(start, end, 8):
            y = exp(load(at + 4 * s, F32) - top)
            store(at + 4 * s, F32, y)
            weight = weight + y
        store(to, F32, top)
        store(to + 32, F32, total(weight))
        for i in range(0, D, 8):
            store(to + 64 + 4 * i, F32, splat(0.0))
    for s in range(start, end, TILE):
        widen(scratch, instruction, 6, b, h, s, TILE)
        for g in range(G):
            add_weighted(part + 4 * g * (D + 16) + 64, scratch, scores + g * pitch + 4 * s, D)


@compiled()
def attend(instruction: int, thread: int, threads: int) -> None:
    """Operands: parts, q, mask, keys (data, scales, table), values (likewise), scratch.

    q is fp32 and scaled. The mask is fp32, is added, and is padded with -inf to whole tiles.
    """
    _, splits, heads, _, _, _ = operand(instruction, -1)
    parts, scratch = operand(instruction, 0), operand(instruction, 9)
    KV = parts.s0 // parts.s1
    for item in range(thread, heads * splits, threads):
        head, split = divmod(item, splits)
        b, h = divmod(head, KV)
        attend_part(instruction, b, h, split, row(parts, b, h, split), row(scratch, 0, 0, thread))


@compiled()
def merge(instruction: int) -> None:
    """Join each head's stretches into its first: that one's values become the result."""
    _, splits, heads, G, _, D = operand(instruction, -1)
    parts = operand(instruction, 0)
    for head in range(heads):
        for g in range(G):
            first = parts.address + head * parts.s1 + 4 * g * (D + 16)
            end, top, weight = first + splits * parts.s2, splat(-1e30), splat(1e-30)
            for at in range(first, end, parts.s2):
                top = larger(top, load(at, F32))
            for at in range(first, end, parts.s2):
                store(at, F32, exp(load(at, F32) - top))
                weight = weight + load(at, F32) * load(at + 32, F32)
            for i in range(64, 64 + 4 * D, 32):
                y = splat(0.0)
                for at in range(first, end, parts.s2):
                    y = y + load(at, F32) * load(at + i, F32)
                store(first + i, F32, y / weight)


@compiled()
def share(instruction: int, thread: int, threads: int) -> None:
    if word(instruction) == LINEAR:
        linear(instruction, thread, threads)
    else:
        attend(instruction, thread, threads)


@numba.njit("void(int64, int64, int64)", parallel=True, cache=True, nogil=True)  # type: ignore[untyped-decorator]
def run(program: int, count: int, threads: int) -> None:
    for index in range(count):
        instruction = program + index * INSTRUCTION
        op, splits = word(instruction), word(instruction + 8)
        if op < BMM:
            by_rows(instruction)
        elif op == BMM:
            bmm(instruction)
        elif splits == 0:  # too small to be worth waking the other threads
            share(instruction, 0, 1)
        else:
            for thread in numba.prange(threads):
                share(instruction, numba.int64(thread), threads)
        if op == ATTEND:
            merge(instruction)
