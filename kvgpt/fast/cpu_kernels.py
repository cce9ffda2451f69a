"""The compiled loop that replays a recorded step on the CPU, and the primitives it knows.

A program is an int64 array (instructions, 1 + OPERANDS, 6). An instruction's first row holds
its opcode and sizes; the others describe its operands, the output first. Nothing here knows
about models, so it is compiled once per machine and serves every model and every edit.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

import numba
import torch

from kvgpt.fast.simd import (
    BF16,
    F16,
    F32,
    I8,
    Vec,
    call,
    lane,
    larger,
    load,
    load_one,
    load_two,
    prefetch,
    rint,
    smaller,
    splat,
    sqrt,
    store,
    store_one,
    store_word,
    sums,
    swap_pairs,
    two_to,
    with_lane,
    word,
)  # fmt: skip

COPY, ADD, SUB, MUL, DIV, MAX, MIN, ABS, ROUND, SILU, GELU = range(11)  # number by number
ROW_MAX, RMS_NORM, LAYER_NORM, PUT = range(11, 15)  # row by row
BMM, LINEAR, ATTEND, MERGE = range(15, 19)  # products
OPERANDS = 10
ROW = 6 * 8  # bytes
INSTRUCTION = (1 + OPERANDS) * ROW
TILE = 16  # keys; a stretch is a whole number of tiles
AHEAD = 32  # keys that are prefetched before they are needed
PREFETCH = 512  # bytes ahead, in each stream of weights
INF = float("inf")

Job = tuple[int, int, int, int, int, int]  # the last arguments of `score` and `mix`
# Starting Numba's threads resets the size of the OpenMP pool, which PyTorch shares.
_threads = torch.get_num_threads()
numba.get_num_threads()
torch.set_num_threads(_threads)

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
    return two_to(n) * (
        splat(1.0) + r * (splat(1.0) + r * (splat(0.5) + r * (splat(1 / 6) + r * y)))
    )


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
    if SILU <= op <= GELU:  # both are x * sigmoid(something)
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
                if RMS_NORM <= op <= LAYER_NORM:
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
def bmm(instruction: int, thread: int, threads: int) -> None:
    """Many small products with any strides, such as latent attention's one per head."""
    _, _, batch, M, K, N = operand(instruction, -1)
    out, x, y = operand(instruction, 0), operand(instruction, 1), operand(instruction, 2)
    for b in range(thread, batch, threads):
        for m in range(M):
            for n in range(0, N, 8):
                value = splat(0.0)
                for k in range(K):
                    factor = load_one(row(x, 0, b, m) + k * x.s3, x.kind)
                    value = value + factor * get(y, row(y, 0, b, k), n, N, 0.0)
                put(out, row(out, 0, b, m), n, N, value)


@inline
def dot_8_by_1(w: int, stride: int, kind: int, x: int, n: int) -> Vec:
    """Eight rows of w, `stride` bytes apart, times the fp32 vector x."""
    a = b = c = d = e = f = g = h = splat(0.0)
    size = size_of(kind)
    for i in range(0, n, 8):
        for line in range(size):  # the rows take turns, so that each cache line is asked for once
            prefetch(w + ((i >> 3) * size + line & 7) * stride + i * size + PREFETCH)
        at, y = w + i * size, load(x + 4 * i, F32)
        a, b = a + load(at, kind) * y, b + load(at + stride, kind) * y
        c, d = c + load(at + 2 * stride, kind) * y, d + load(at + 3 * stride, kind) * y
        e, f = e + load(at + 4 * stride, kind) * y, f + load(at + 5 * stride, kind) * y
        g, h = g + load(at + 6 * stride, kind) * y, h + load(at + 7 * stride, kind) * y
    return sums((a, b, c, d, e, f, g, h))


@inline
def dot_2_by_4(
    w: int, stride: int, kind: int, x: int, rows: int, n: int, ahead: int, fourth: bool
) -> Vec:
    """Two rows of w times four of x (the last repeats if `rows` < 4): each load is used more."""
    a = b = c = d = e = f = g = h = splat(0.0)
    size = size_of(kind)
    x1, x2, x3 = (
        x + 4 * n * min(1, rows - 1),
        x + 4 * n * min(2, rows - 1),
        x + 4 * n * min(3, rows - 1),
    )
    for i in range(0, n, 8):
        prefetch(ahead + 2 * i * size)
        u, v = load(w + i * size, kind), load(w + stride + i * size, kind)
        p, q = load(x + 4 * i, F32), load(x1 + 4 * i, F32)
        r, s = load(x2 + 4 * i, F32), load(x3 + 4 * i, F32)
        a, b, c, d, e, f = a + u * p, b + v * p, c + u * q, d + v * q, e + u * r, f + v * r
        if fourth:
            g, h = g + u * s, h + v * s
    return sums((a, b, c, d, e, f, g, h))


@inline
def linear_as(kind: int, instruction: int, thread: int, threads: int) -> None:
    _, _, _, M, N, K = operand(instruction, -1)
    out, x = operand(instruction, 0).address, operand(instruction, 1).address
    weight, blocks = operand(instruction, 2), (N + 7) // 8
    stride = weight.s2
    first, last = blocks * thread // threads, blocks * (thread + 1) // threads
    if M == 1:  # memory is the limit, and it is fastest as several long streams side by side
        start, apart = max(0, min(8 * first, N - 8 * (last - first))), min(last - first, N // 8)
        for n in range(start, start + min(8 * (last - first), N) - 7 * apart):
            y = dot_8_by_1(weight.address + n * stride, apart * stride, kind, x, K)
            for i in range(8):
                store_one(out + 4 * (n + i * apart), F32, splat(lane(y, i)))
        return
    for block in range(first, last):
        n = min(8 * block, N - 8)  # the last block overlaps its neighbour
        w = weight.address + n * stride
        for m in range(0, M, 4):
            to, rows = out + 4 * (m * N + n), min(4, M - m)
            for pair in range(0, 8, 2):
                at = w + pair * stride
                y = dot_2_by_4(at, stride, kind, x + 4 * m * K, rows, K, at + 8 * stride, True)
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


# Attention works on four queries and two keys at a time, so a vector of scores, or of the mask,
# is (query 0 key 0, query 0 key 1, query 1 key 0, ...). Each key is widened once for all four.


@compiled()
def locate(instruction: int, first: int, b: int, h: int, start: int, end: int, to: int) -> None:
    """List the address and scale of each key or value. Only this knows about paging."""
    S, data = operand(instruction, -1).s2, operand(instruction, first)
    scales, table = operand(instruction, first + 1), operand(instruction, first + 2)
    count, base = end + AHEAD - start, row(data, b, h, 0)
    slots, factors = row(table, b, h, 0), row(scales, b, h, 0)
    for i in range(count):
        slot = min(start + i, S - 1)
        store_word(to + 8 * i, base + (word(slots + slot * table.s2) if slots else slot) * data.s2)
    for i in range(0, count if factors else 0, 8):
        if not slots and start + i + 8 <= S and scales.s2 == size_of(scales.kind):
            store(to + 8 * count + 4 * i, F32, load(factors + (start + i) * scales.s2, scales.kind))
            continue
        for j in range(i, i + 8):
            slot = min(start + j, S - 1)
            at = factors + (word(slots + slot * table.s2) if slots else slot) * scales.s2
            store_one(to + 8 * count + 4 * j, F32, load_one(at, scales.kind))


@inline
def score(
    kind: int, fourth: bool, listed: int, n: int, q: int, G: int, D: int, scores: int
) -> None:
    for i in range(0, n, 2):
        key, ahead = word(listed + 8 * i), word(listed + 8 * (i + AHEAD))
        for g in range(0, G if fourth else 1, 4):
            y = dot_2_by_4(
                key, word(listed + 8 * i + 8) - key, kind, q + 4 * g * D, G - g, D, ahead, fourth
            )
            if kind == I8:
                y = y * load_two(listed + 8 * (n + AHEAD) + 4 * i, F32)
            store(scores + 4 * g * n + 16 * i, F32, y)


@inline
def mix(
    kind: int, fourth: bool, listed: int, n: int, out: int, G: int, D: int, scores: int
) -> None:
    """For each query, out += its weights times the values."""
    size, pitch = size_of(kind), 4 * (16 + D)
    for tile in range(0, n, TILE):
        if kind == I8:  # short rows: once each is enough
            for t in range(TILE):
                prefetch(word(listed + 8 * (tile + t + AHEAD)))
        for first in range(0, G if fourth else 1, 4):
            weights = scores + 4 * first * n
            for i in range(0, D, 16):
                j, to = min(i + 8, D - 8), out + first * pitch  # j repeats i if D ends there
                a, b = load(to + 4 * i, F32), load(to + 4 * j, F32)
                c, d = load(to + pitch + 4 * i, F32), load(to + pitch + 4 * j, F32)
                e, f = load(to + 2 * pitch + 4 * i, F32), load(to + 2 * pitch + 4 * j, F32)
                g, h = load(to + 3 * pitch + 4 * i, F32), load(to + 3 * pitch + 4 * j, F32)
                for pair in range(tile, tile + TILE, 2):
                    for t in range(2):
                        value, at = word(listed + 8 * (pair + t)), weights + 16 * pair + 4 * t
                        if kind != I8:
                            prefetch(word(listed + 8 * (pair + t + AHEAD)) + i * size)
                        u, v = load(value + i * size, kind), load(value + j * size, kind)
                        p, q = load_one(at, F32), load_one(at + 8, F32)
                        r, s = load_one(at + 16, F32), load_one(at + 24, F32)
                        a, b, c, d = a + p * u, b + p * v, c + q * u, d + q * v
                        e, f = e + r * u, f + r * v
                        if fourth:
                            g, h = g + s * u, h + s * v
                for low, high in ((a, b), (c, d), (e, f), (g, h)):
                    store(to + 4 * i, F32, low)
                    store(to + 4 * j, F32, high)
                    to += pitch


@inline
def sweep_as(kind: int, fourth: bool, values: bool, job: Job) -> None:
    if values:
        mix(kind, fourth, *job)
    else:
        score(kind, fourth, *job)


@compiled()
def sweep(kind: int, values: bool, job: Job) -> None:
    """Constants give each case its own tight loop. Groups of up to three skip the fourth query."""
    few = job[3] <= 3
    if kind == BF16 and few:
        sweep_as(BF16, False, values, job)
    elif kind == BF16:
        sweep_as(BF16, True, values, job)
    elif kind == I8 and few:
        sweep_as(I8, False, values, job)
    elif kind == I8:
        sweep_as(I8, True, values, job)
    elif kind == F16:
        sweep_as(F16, True, values, job)
    else:
        sweep_as(F32, True, values, job)


@compiled()
def hidden(mask: Operand, b: int, h: int, G: int, start: int) -> bool:
    top = splat(-INF)
    for g in range((G + 3) // 4 if mask.s2 else 1):
        for i in range(start, start + TILE, 2):
            top = larger(top, load(row(mask, b, h, g) + 16 * i, F32))
    return bool(lane(highest(top), 0) == -INF)


@compiled()
def attend_part(instruction: int, b: int, h: int, split: int, part: int, listed: int) -> None:
    """One KV head over one stretch of its keys, read once for all G queries of its group.

    For each query, `part` gets the top score, the softmax's sum, and the weighted values.
    Operands: parts, scaled q, mask, keys (data, scales, table), values (likewise), scratch.
    """
    _, splits, _, G, S, D = operand(instruction, -1)
    q, mask, splits = operand(instruction, 1), operand(instruction, 2), max(1, splits)
    tiles, value_kind = (S + TILE - 1) // TILE, operand(instruction, 6).kind
    while tiles and hidden(mask, b, h, G, TILE * (tiles - 1)):  # find this row's own length
        tiles -= 1
    skip = 0
    while skip < tiles and hidden(mask, b, h, G, TILE * skip):  # and where its window begins
        skip += 1
    start = TILE * (skip + (tiles - skip) * split // splits)
    end = TILE * (skip + (tiles - skip) * (split + 1) // splits)
    n, DV = end - start, operand(instruction, 0).s2 // (16 * ((G + 3) // 4)) - 16  # values' width
    scores = listed + 12 * (n + AHEAD)
    locate(instruction, 3, b, h, start, end, listed)
    sweep(operand(instruction, 3).kind, False, (listed, n, row(q, b, h, 0), G, D, scores))
    locate(instruction, 6, b, h, start, end, listed)
    for g in range(0, G, 4):
        at, bias = scores + 4 * g * n, row(mask, b, h, g // 4) + 16 * start
        top, weight = splat(-1e30), splat(0.0)
        for i in range(0, 16 * n, 32):
            top = larger(top, load(at + i, F32) + load(bias + i, F32))
        top = larger(top, swap_pairs(top))
        for i in range(0, 16 * n, 32):
            y = exp(load(at + i, F32) + load(bias + i, F32) - top)
            weight = weight + y
            if value_kind == I8:
                y = y * load_two(listed + 8 * (n + AHEAD) + (i >> 2), F32)
            store(at + i, F32, y)
        weight = weight + swap_pairs(weight)
        for query in range(4):
            to = part + 4 * (g + query) * (16 + DV)
            store(to, F32, splat(lane(top, 2 * query)))
            store(to + 32, F32, splat(lane(weight, 2 * query)))
            for i in range(0, DV, 8):
                store(to + 64 + 4 * i, F32, splat(0.0))
    sweep(value_kind, True, (listed, n, part + 64, G, DV, scores))


@compiled()
def merge(instruction: int) -> None:
    """Join each head's stretches into its first: that one's values become the result."""
    _, splits, heads, G, _, D = operand(instruction, -1)
    parts, splits = operand(instruction, 0), max(1, splits)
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


@numba.cfunc("void(int64, int64, int64)", cache=True, error_model="numpy")  # type: ignore[untyped-decorator]
def execute(instruction: int, thread: int, threads: int) -> None:
    """One thread's share of one instruction."""
    op, splits, heads, _, _, _ = operand(instruction, -1)
    if op < BMM:
        by_rows(instruction)
    elif op == BMM:
        bmm(instruction, thread, threads)
    elif op == LINEAR:
        linear(instruction, thread, threads)
    elif op == MERGE:
        merge(instruction)
    else:
        parts, scratch = operand(instruction, 0), row(operand(instruction, 9), 0, 0, thread)
        for item in range(thread, heads * max(1, splits), threads):
            head, split = divmod(item, max(1, splits))
            b, h = divmod(head, parts.s0 // parts.s1)
            attend_part(instruction, b, h, split, row(parts, b, h, split), scratch)


@numba.njit("void(int64, int64, int64, int64)", parallel=True, cache=True, nogil=True)  # type: ignore[untyped-decorator]
def run(function: int, program: int, count: int, threads: int) -> None:
    """`function` is the address of `execute`. Called by name, it would be compiled thrice more."""
    for index in range(count):
        instruction = program + index * INSTRUCTION
        if word(instruction + 8) == 0 or word(instruction) == MERGE:  # not worth a second thread
            call(function, (instruction, 0, 1))
        else:
            for thread in numba.prange(threads):
                call(function, (instruction, numba.int64(thread), threads))
