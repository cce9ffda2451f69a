"""Matrix products, which read each weight once however many rows there are."""

from kvgpt.fast.cpu.instructions import Operand, compiled, inline, operand, row, size_of
from kvgpt.fast.cpu.rows import STRIDED, get, put, unzipped
from kvgpt.fast.cpu.simd import (
    BF16,
    F16,
    F32,
    MULTIPLIES_PAIRS,
    WIDE,
    Vec,
    add_pairs,
    evens,
    fold,
    lane,
    load,
    load_one,
    load_wide,
    odds,
    prefetch,
    splat,
    splat_wide,
    spread,
    store_one,
    store_three,
    store_upto,
    sums,
    upper_half,
)

PREFETCH = 512  # bytes ahead, in each stream of weights
PANEL = 4  # threes of weight rows

Three = tuple[Vec, Vec, Vec]
Tile = tuple[Three, Three, Three, Three]
Four = tuple[int, int, int, int]  # addresses


@inline
def bmm_in_wide_rows(out: Operand, x: Operand, y: Operand, b: int, M: int, K: int, N: int) -> None:
    """For fp32. Four rows of x go together, so each vector of y is loaded once for them all."""
    for m in range(0, M, 4):
        p, q = row(x, 0, b, m), row(x, 0, b, min(m + 1, M - 1))
        r, s = row(x, 0, b, min(m + 2, M - 1)), row(x, 0, b, min(m + 3, M - 1))
        for n in range(0, 4 * N, 4 * WIDE):
            e = f = g = h = splat_wide(0.0)
            for k in range(K):
                at, vector = k * x.s3, load_wide(row(y, 0, b, k) + n, F32)
                e, f = e + spread(p + at) * vector, f + spread(q + at) * vector
                g, h = g + spread(r + at) * vector, h + spread(s + at) * vector
            for i, total in enumerate((e, f, g, h)):
                store_upto(row(out, 0, b, min(m + i, M - 1)) + n, total, WIDE)


@compiled()
def bmm(instruction: int, thread: int, threads: int) -> None:
    """Many small products with any strides, such as latent attention's one per head."""
    _, _, batch, M, K, N = operand(instruction, -1)
    out, x, y = operand(instruction, 0), operand(instruction, 1), operand(instruction, 2)
    wide = out.kind == x.kind == y.kind == F32 and out.s3 == y.s3 == 4 and N % WIDE == 0
    for b in range(batch * thread // threads, batch * (thread + 1) // threads):
        if wide:
            bmm_in_wide_rows(out, x, y, b, M, K, N)
            continue
        for m in range(M):
            for n in range(0, N, 8):
                value = splat(0.0)
                for k in range(K):
                    factor = load_one(row(x, 0, b, m) + k * x.s3, x.kind)
                    value = value + factor * get(y, row(y, 0, b, k), n, N, 0.0, STRIDED)
                put(out, row(out, 0, b, m), n, N, value, STRIDED)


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
def four_rows(at: int, width: int, count: int) -> Four:
    """Where four fp32 rows begin. If there are only `count`, the last repeats."""
    pitch, last = 4 * width, count - 1
    return at, at + pitch * min(1, last), at + pitch * min(2, last), at + pitch * min(3, last)


@inline
def add_products(sofar: Three, w: Three, x: Vec) -> Three:
    return sofar[0] + w[0] * x, sofar[1] + w[1] * x, sofar[2] + w[2] * x


@inline
def add_row(sofar: Three, w: Three, at: int, pairs: bool) -> Three:
    (a, b, c), x = sofar, load_wide(at, F32)
    if pairs:
        return add_pairs(a, w[0], x), add_pairs(b, w[1], x), add_pairs(c, w[2], x)
    return add_products(sofar, w, x)


@inline
def add_tile(tile: Tile, w: Three, x: Four, i: int, pairs: bool) -> Tile:
    return (
        add_row(tile[0], w, x[0] + 4 * i, pairs),
        add_row(tile[1], w, x[1] + 4 * i, pairs),
        add_row(tile[2], w, x[2] + 4 * i, pairs),
        add_row(tile[3], w, x[3] + 4 * i, pairs),
    )


@inline
def fetch(ahead: int, pace: int, most: int) -> int:
    """Prefetch `pace` bytes, which are `most` or fewer, and return where they end."""
    lines = (most + 63) // 64
    for line in range(lines):
        prefetch(ahead + pace // lines * line)
    return ahead + pace


@inline
def dot_3_by_4(
    w: int, stride: int, kind: int, pairs: bool, x: Four, n: int, ahead: int, pace: int
) -> Tile:
    """Three rows of w times four of x: twelve sums, which keep a core's multipliers busy.

    For each wide vector it prefetches `pace` more bytes from `ahead`.
    """
    zeros = splat_wide(0.0), splat_wide(0.0), splat_wide(0.0)
    tile, size = (zeros, zeros, zeros, zeros), size_of(kind)
    paired = unzipped(n) if kind == BF16 else 0
    for i in range(0, paired, 2 * WIDE):
        at, ahead = w + 2 * i, fetch(ahead, 2 * pace, 3 * 4 * WIDE)
        tile = add_tile(tile, (evens(at), evens(at + stride), evens(at + 2 * stride)), x, i, False)
        tile = add_tile(
            tile, (odds(at), odds(at + stride), odds(at + 2 * stride)), x, i + WIDE, False
        )
    for i in range(paired, n - WIDE + 1, WIDE):
        at, ahead = w + size * i, fetch(ahead, pace, 3 * size * WIDE)
        three = load_wide(at, kind), load_wide(at + stride, kind), load_wide(at + 2 * stride, kind)
        tile = add_tile(tile, three, x, i, pairs)
    return tile


@inline
def finish(wide: Three, w: int, stride: int, kind: int, x: int, n: int) -> tuple[Vec, ...]:
    """Fold one row of a tile, and add the last eight numbers if no wide vector held them."""
    a, b, c = fold(wide[0]), fold(wide[1]), fold(wide[2])
    if n % WIDE:
        at, y = w + size_of(kind) * (n - 8), load(x + 4 * (n - 8), F32)
        three = load(at, kind), load(at + stride, kind), load(at + 2 * stride, kind)
        a, b, c = add_products((a, b, c), three, y)
    return a, b, c, c


@inline
def in_streams(rows: int) -> bool:
    """With narrow vectors, one row reads the weights fastest as eight streams side by side."""
    return rows == 1 and WIDE == 8


@inline
def linear_as(kind: int, pairs: bool, instruction: int, thread: int, threads: int) -> None:
    _, _, _, M, N, K = operand(instruction, -1)
    (out, out_kind), x = operand(instruction, 0)[:2], operand(instruction, 1).address
    size = size_of(out_kind)
    K //= 2 if pairs else 1  # a pair is loaded as if it were one fp32
    weight, unit = operand(instruction, 2), 8 if in_streams(M) else 3
    stride, units = weight.s2, (N + unit - 1) // unit
    first, last = units * thread // threads, units * (thread + 1) // threads
    if in_streams(M):
        start, apart = max(0, min(8 * first, N - 8 * (last - first))), min(last - first, N // 8)
        for n in range(start, start + min(8 * (last - first), N) - 7 * apart):
            y = dot_8_by_1(weight.address + n * stride, apart * stride, kind, x, K)
            for i in range(8):
                store_one(out + size * (n + i * apart), out_kind, splat(lane(y, i)))
        return
    # A panel of weights meets all of x, while the next panel arrives from memory at an even pace.
    pace = 3 * WIDE * size_of(kind) // ((M + 3) // 4) + 1
    for panel in range(first, last, PANEL):
        ahead = weight.address + 3 * (panel + PANEL) * stride
        for m in range(0, M, 4):
            rows, rest = four_rows(x + 4 * m * K, K, M - m), M - m - 1
            for three in range(panel, min(panel + PANEL, last)):
                n = min(3 * three, N - 3)  # the last three overlap their neighbours
                w = weight.address + n * stride
                tile = dot_3_by_4(w, stride, kind, pairs, rows, K, ahead, pace)
                ahead += pace * K // WIDE
                a = finish(tile[0], w, stride, kind, rows[0], K)
                b = finish(tile[1], w, stride, kind, rows[1], K)
                c = finish(tile[2], w, stride, kind, rows[2], K)
                d = finish(tile[3], w, stride, kind, rows[3], K)
                upper, lower = sums(a + b), sums(c + d)
                for r in range(4):
                    y = upper if r < 2 else lower
                    y = upper_half(y) if r & 1 else y
                    store_three(out + size * ((m + min(r, rest)) * N + n), out_kind, y)


@compiled()
def linear(instruction: int, thread: int, threads: int) -> None:
    """out (M, N) = x (M, K) weight (N, K)^T.

    x is bf16 if its pairs can be multiplied as they are. Otherwise it is fp32, and for bf16
    weights it has been through UNZIP, unless they are read `in_streams`.
    """
    kind = operand(instruction, 2).kind
    if MULTIPLIES_PAIRS and operand(instruction, 1).kind == BF16:
        linear_as(F32, True, instruction, thread, threads)
    elif kind == BF16:  # a constant kind gives each its own tight loop
        linear_as(BF16, False, instruction, thread, threads)
    elif kind == F16:
        linear_as(F16, False, instruction, thread, threads)
    else:
        linear_as(F32, False, instruction, thread, threads)
