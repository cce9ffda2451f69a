"""Matrix products, which read each weight once however many rows there are."""

from kvgpt.fast.cpu.instructions import Operand, compiled, inline, operand, row, size_of
from kvgpt.fast.cpu.rows import STRIDED, gather, get, highest, put, unzipped
from kvgpt.fast.cpu.simd import (
    BF16,
    F16,
    F32,
    I8,
    MULTIPLIES_PAIRS,
    WIDE,
    Vec,
    add_pairs,
    add_whole_pairs,
    byte_pairs,
    evens,
    fold,
    fold_larger,
    from_whole,
    lane,
    larger,
    load,
    load_one,
    load_wide,
    odds,
    prefetch,
    prefetch_far,
    rint,
    splat,
    splat_wide,
    spread,
    store,
    store_one,
    store_shorts,
    store_three,
    store_upto,
    sums,
    upper_half,
    wide_sums,
)

PREFETCH = 512  # bytes ahead, in each stream of weights
PANEL = 4  # threes of weight rows
ONE_ROW_AHEAD = 16_384  # bytes of weights that are prefetched
# What a lane holds: one number, two of bf16, or two whole numbers.
SINGLE, PAIRS, WHOLE_PAIRS = range(3)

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
def in_streams(rows: int) -> bool:
    """With narrow vectors, one row reads the weights fastest as eight streams side by side."""
    return rows == 1 and WIDE == 8


@inline
def streams_of(N: int, first: int, last: int) -> tuple[int, int, int]:
    """Of N rows, eights `first` to `last`: the first stream's rows, and how far off the next is."""
    count = 8 * (last - first)
    start, apart = max(0, min(8 * first, N - count)), min(count, N) // 8
    return start, start + min(count, N) - 7 * apart, apart


@inline
def fetch_streams(w: int, stride: int, read: int, step: int) -> None:
    """Each stream has had `read` bytes, `step` at a time. They take turns to ask for a line."""
    for turn in range(step // 8):
        prefetch(w + ((read >> 3) + turn & 7) * stride + read + PREFETCH)


@inline
def dot_8_by_1(w: int, stride: int, kind: int, x: int, n: int) -> Vec:
    """Eight rows of w, `stride` bytes apart, times the fp32 vector x."""
    a = b = c = d = e = f = g = h = splat(0.0)
    size = size_of(kind)
    for i in range(0, n, 8):
        fetch_streams(w, stride, i * size, 8 * size)
        at, y = w + i * size, load(x + 4 * i, F32)
        a, b = a + load(at, kind) * y, b + load(at + stride, kind) * y
        c, d = c + load(at + 2 * stride, kind) * y, d + load(at + 3 * stride, kind) * y
        e, f = e + load(at + 4 * stride, kind) * y, f + load(at + 5 * stride, kind) * y
        g, h = g + load(at + 6 * stride, kind) * y, h + load(at + 7 * stride, kind) * y
    return sums((a, b, c, d, e, f, g, h))


@compiled()
def store_apart(out: int, kind: int, n: int, apart: int, y: Vec) -> None:
    """The eight streams' results."""
    for i in range(8):
        store_one(out + size_of(kind) * (n + i * apart), kind, splat(lane(y, i)))


@inline
def four_rows(at: int, width: int, count: int) -> Four:
    """Where four fp32 rows begin. If there are only `count`, the last repeats."""
    pitch, last = 4 * width, count - 1
    return at, at + pitch * min(1, last), at + pitch * min(2, last), at + pitch * min(3, last)


@inline
def add_products(sofar: Three, w: Three, x: Vec) -> Three:
    return sofar[0] + w[0] * x, sofar[1] + w[1] * x, sofar[2] + w[2] * x


@inline
def add_row(sofar: Three, w: Three, at: int, pairs: int) -> Three:
    (a, b, c), x = sofar, load_wide(at, F32)
    if pairs == WHOLE_PAIRS:
        return add_whole_pairs(a, w[0], x), add_whole_pairs(b, w[1], x), add_whole_pairs(c, w[2], x)
    if pairs == PAIRS:
        return add_pairs(a, w[0], x), add_pairs(b, w[1], x), add_pairs(c, w[2], x)
    return add_products(sofar, w, x)


@inline
def add_tile(tile: Tile, w: Three, x: Four, i: int, pairs: int) -> Tile:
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
        prefetch_far(ahead + pace // lines * line)
    return ahead + pace


@inline
def dot_3_by_4(
    w: int, stride: int, kind: int, pairs: int, x: Four, n: int, ahead: int, pace: int
) -> Tile:
    """Three rows of w times four of x: twelve sums, which keep a core's multipliers busy.

    For each wide vector it prefetches `pace` more bytes from `ahead`.
    """
    zeros = splat_wide(0.0), splat_wide(0.0), splat_wide(0.0)
    tile, size = (zeros, zeros, zeros, zeros), size_of(kind)
    paired = unzipped(n) if kind == BF16 else 0
    for i in range(0, paired, 2 * WIDE):
        at, ahead = w + 2 * i, fetch(ahead, 2 * pace, 3 * 4 * WIDE)
        tile = add_tile(tile, (evens(at), evens(at + stride), evens(at + 2 * stride)), x, i, SINGLE)
        tile = add_tile(
            tile, (odds(at), odds(at + stride), odds(at + 2 * stride)), x, i + WIDE, SINGLE
        )
    for i in range(paired, n - WIDE + 1, WIDE):
        at, ahead = w + size * i, fetch(ahead, pace, 3 * size * WIDE)
        if pairs == WHOLE_PAIRS:
            three = byte_pairs(at), byte_pairs(at + stride), byte_pairs(at + 2 * stride)
        else:
            second, third = at + stride, at + 2 * stride
            three = load_wide(at, kind), load_wide(second, kind), load_wide(third, kind)
        tile = add_tile(tile, three, x, i, pairs)
    return tile


@inline
def finish(
    wide: Three, w: int, stride: int, kind: int, pairs: int, x: int, n: int
) -> tuple[Vec, ...]:
    """Fold one row of a tile, and add the last eight numbers if no wide vector held them."""
    if pairs == WHOLE_PAIRS:
        wide = from_whole(wide[0]), from_whole(wide[1]), from_whole(wide[2])
    a, b, c = fold(wide[0]), fold(wide[1]), fold(wide[2])
    if pairs == SINGLE and n % WIDE:
        at, y = w + size_of(kind) * (n - 8), load(x + 4 * (n - 8), F32)
        three = load(at, kind), load(at + stride, kind), load(at + 2 * stride, kind)
        a, b, c = add_products((a, b, c), three, y)
    return a, b, c, c


@inline
def linear_as(kind: int, pairs: int, instruction: int, thread: int, threads: int) -> None:
    _, _, _, M, N, K = operand(instruction, -1)
    (out, out_kind), x = operand(instruction, 0)[:2], operand(instruction, 1).address
    size = size_of(out_kind)
    K //= 2 if pairs else 1  # a pair is loaded as if it were one number
    streams = in_streams(M) and pairs == SINGLE
    weight, unit = operand(instruction, 2), 8 if streams else 3
    weight_scales, x_scales = operand(instruction, 3).address, operand(instruction, 4).address
    stride, units = weight.s2, (N + unit - 1) // unit
    first, last = units * thread // threads, units * (thread + 1) // threads
    if streams:
        start, end, apart = streams_of(N, first, last)
        for n in range(start, end):
            y = dot_8_by_1(weight.address + n * stride, apart * stride, kind, x, K)
            store_apart(out, out_kind, n, apart, y)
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
                a = finish(tile[0], w, stride, kind, pairs, rows[0], K)
                b = finish(tile[1], w, stride, kind, pairs, rows[1], K)
                c = finish(tile[2], w, stride, kind, pairs, rows[2], K)
                d = finish(tile[3], w, stride, kind, pairs, rows[3], K)
                upper, lower = sums(a + b), sums(c + d)
                for r in range(4):
                    y = upper if r < 2 else lower
                    y = upper_half(y) if r & 1 else y
                    at = m + min(r, rest)
                    if pairs == WHOLE_PAIRS:
                        y = y * load(weight_scales + 4 * n, F32) * load_one(x_scales + 4 * at, F32)
                    store_three(out + size * (at * N + n), out_kind, y)


@inline
def add_stored_pairs(whole: bool, total: Vec, w: int, x: Vec) -> Vec:
    if whole:
        return add_whole_pairs(total, byte_pairs(w), x)
    return add_pairs(total, load_wide(w, F32), x)


@inline
def one_row_of_pairs(whole: bool, instruction: int, thread: int, threads: int) -> None:
    """Eight rows of weights at a time: streams, or neighbours, so that memory is read in order."""
    _, _, _, _, N, K = operand(instruction, -1)
    out, x, weight = operand(instruction, 0), operand(instruction, 1), operand(instruction, 2)
    scales, x_scale = operand(instruction, 3).address, operand(instruction, 4).address
    units, size = (N + 7) // 8, 1 if whole else 2
    first, last = units * thread // threads, units * (thread + 1) // threads
    streams = in_streams(1)
    start, end, apart = streams_of(N, first, last) if streams else (8 * first, 8 * last, 1)
    pitch = apart * size * K
    for place in range(start, end, 1 if streams else 8):
        n = min(place, N - 8)
        w = weight.address + n * size * K
        a = b = c = d = e = f = g = h = splat_wide(0.0)
        for i in range(0, K, 2 * WIDE):
            if streams:
                fetch_streams(w, pitch, size * i, 2 * WIDE * size)
            else:
                for line in range(0, 16 * WIDE * size, 64):
                    prefetch_far(w + max(ONE_ROW_AHEAD, 8 * pitch) + 8 * size * i + line)
            at, y = w + size * i, load_wide(x.address + 2 * i, F32)
            a = add_stored_pairs(whole, a, at, y)
            b = add_stored_pairs(whole, b, at + pitch, y)
            c = add_stored_pairs(whole, c, at + 2 * pitch, y)
            d = add_stored_pairs(whole, d, at + 3 * pitch, y)
            e = add_stored_pairs(whole, e, at + 4 * pitch, y)
            f = add_stored_pairs(whole, f, at + 5 * pitch, y)
            g = add_stored_pairs(whole, g, at + 6 * pitch, y)
            h = add_stored_pairs(whole, h, at + 7 * pitch, y)
        if whole:
            a, b, c, d = from_whole(a), from_whole(b), from_whole(c), from_whole(d)
            e, f, g, h = from_whole(e), from_whole(f), from_whole(g), from_whole(h)
        total = wide_sums((a, b, c, d, e, f, g, h))
        if whole:
            at = scales + 4 * n
            factors = gather(at, F32, 4 * apart, 8, 0.0) if streams else load(at, F32)
            total = total * factors * load_one(x_scale, F32)
        if streams:
            store_apart(out.address, out.kind, n, apart, total)
        else:
            store(out.address + n * size_of(out.kind), out.kind, total)


@compiled()
def round_row(to: int, at: int, kind: int, n: int, largest: int) -> Vec:
    """Write n numbers as 16-bit whole ones, up to `largest`. Their scale is in the first lane."""
    top, spoiled, size = splat_wide(1e-30), splat_wide(0.0), size_of(kind)
    for i in range(0, n, WIDE):
        value = load_wide(at + i * size, kind)
        top, spoiled = larger(top, larger(value, 0.0 - value)), spoiled + value * 0.0
    scale = highest(fold_larger(top)) / splat(largest)
    inverse = lane(1.0 / scale, 0)
    for i in range(0, n, WIDE):
        store_shorts(to + 2 * i, rint(load_wide(at + i * size, kind) * inverse))
    # A NaN or an infinity must reach the result, as it would through any other product.
    return scale + sums((fold(spoiled), scale, scale, scale, scale, scale, scale, scale))


@compiled()
def to_shorts(instruction: int, thread: int, threads: int) -> None:
    """Each row as 16-bit whole numbers and a scale, to be multiplied by 8-bit weights.

    That is finer than bf16, unless a row's numbers differ a hundredfold in size.
    Operands: the whole numbers, x, the scales. The header has the largest number allowed.
    """
    _, _, _, largest, M, K = operand(instruction, -1)
    out, x, scales = operand(instruction, 0), operand(instruction, 1), operand(instruction, 2)
    for m in range(M * thread // threads, M * (thread + 1) // threads):
        scale = round_row(row(out, 0, 0, m), row(x, 0, 0, m), x.kind, K, largest)
        store_one(scales.address + 4 * m, F32, scale)


@compiled()
def linear(instruction: int, thread: int, threads: int) -> None:
    """out (M, N) = x (M, K) weight (N, K)^T.

    x is bf16 if its pairs can be multiplied as they are. Otherwise it is fp32, and for bf16
    weights it has been through UNZIP, unless they are read `in_streams`. For 8-bit weights it has
    been through TO_SHORTS, and two more operands are the scales of the weights and of x.
    """
    kind = operand(instruction, 2).kind
    one_row = operand(instruction, -1).s1 == 1
    in_pairs = MULTIPLIES_PAIRS and operand(instruction, 1).kind == BF16
    if kind == I8 and one_row:
        one_row_of_pairs(True, instruction, thread, threads)
    elif in_pairs and one_row:
        one_row_of_pairs(False, instruction, thread, threads)
    elif kind == I8:
        linear_as(F16, WHOLE_PAIRS, instruction, thread, threads)  # two of them take two bytes
    elif in_pairs:
        linear_as(F32, PAIRS, instruction, thread, threads)
    elif kind == BF16:  # a constant kind gives each its own tight loop
        linear_as(BF16, SINGLE, instruction, thread, threads)
    elif kind == F16:
        linear_as(F16, SINGLE, instruction, thread, threads)
    else:
        linear_as(F32, SINGLE, instruction, thread, threads)
