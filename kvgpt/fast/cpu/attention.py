"""Attention for a decode step, through block tables and 8-bit scales.

It works on four queries and two keys at a time, so a vector of scores, or of the mask, is
(query 0 key 0, query 0 key 1, query 1 key 0, ...). Each key is widened once for all four.
"""

from kvgpt.fast.cpu.instructions import Operand, compiled, inline, operand, row, size_of
from kvgpt.fast.cpu.products import Four, four_rows, round_row
from kvgpt.fast.cpu.rows import INF, exp, highest, tanh
from kvgpt.fast.cpu.simd import (
    BF16,
    F16,
    F32,
    I4,
    I8,
    WIDE,
    X86,
    Vec,
    add_whole_pairs,
    fold,
    fold_larger,
    for_four_queries,
    high_levels,
    lane,
    larger,
    load,
    load_one,
    load_two,
    load_upto,
    load_wide,
    low_levels,
    opaque,
    prefetch,
    splat,
    splat_wide,
    spread,
    store,
    store_one,
    store_two,
    store_upto,
    store_word,
    swap_pairs,
    twice_high_levels,
    twice_low_levels,
    unfold,
    whole_bytes,
    whole_sums,
    wide_sums,
    word,
)

TILE = 16  # keys; a stretch is a whole number of tiles
AHEAD = 48  # keys that are prefetched before they are needed

Eight = tuple[Vec, Vec, Vec, Vec, Vec, Vec, Vec, Vec]
Job = tuple[int, int, int, int, int, int, int]  # the last arguments of `score` and `mix`


@inline
def items(numbers: int, kind: int) -> int:
    """A vector's width as it is stored, W."""
    return numbers >> 1 if kind == I4 else numbers


@inline
def in_whole_numbers(kind: int) -> bool:
    """With AVX2, 8-bit and 4-bit keys are scored fastest by queries of 16-bit whole numbers."""
    return X86 and WIDE == 8 and kind >= I8


@compiled()
def round_queries(to: int, q: int, kind: int, G: int, D: int) -> None:
    """Write the queries as whole numbers. Their scales follow, laid out as scores are."""
    largest = min(32_767, (2**31 - 1) // (128 * D))  # so that no score overflows
    scales = to + 2 * G * D
    for g in range(G):
        scale = round_row(to + 2 * g * D, q + 4 * g * D, F32, D, largest)
        factor = lane(scale, 0) / 2 if kind == I4 else lane(scale, 0)  # for the doubled levels
        store_two(scales + 8 * g, F32, splat(factor))
    for spare in range(G, G + -G % 4):  # the rest of the last four, whose scores are not used
        store_two(scales + 8 * spare, F32, splat(0.0))


@inline
def add_product(whole: bool, total: Vec, x: Vec, y: Vec) -> Vec:
    return add_whole_pairs(total, x, y) if whole else total + x * y


@inline
def add_scores(
    whole: bool, sofar: Eight, u: Vec, v: Vec, q: Four, i: int, count: int, fourth: bool
) -> Eight:
    """Two keys' numbers, u and v, times `count` numbers of four queries from the i-th."""
    a, b, c, d, e, f, g, h = sofar
    at = 2 * i if whole else 4 * i
    w, x = load_upto(q[0] + at, F32, count), load_upto(q[1] + at, F32, count)
    y, z = load_upto(q[2] + at, F32, count), load_upto(q[3] + at, F32, count)
    a, b = add_product(whole, a, u, w), add_product(whole, b, v, w)
    c, d = add_product(whole, c, u, x), add_product(whole, d, v, x)
    e, f = add_product(whole, e, u, y), add_product(whole, f, v, y)
    if fourth:
        g, h = add_product(whole, g, u, z), add_product(whole, h, v, z)
    return a, b, c, d, e, f, g, h


@inline
def key_numbers(at: int, kind: int, count: int) -> tuple[Vec, Vec]:
    """`count` items of a key. Only 4-bit ones have a second number."""
    if kind == I4 and in_whole_numbers(kind):
        return twice_low_levels(at, count), twice_high_levels(at, count)
    if kind == I4:
        return low_levels(at, count), high_levels(at, count)
    x = whole_bytes(at, count) if in_whole_numbers(kind) else load_upto(at, kind, count)
    return x, x


@inline
def add_stored(
    sofar: Eight,
    keys: tuple[int, int],
    kind: int,
    q: Four,
    i: int,
    count: int,
    n: int,
    fourth: bool,
) -> Eight:
    """For `count` of the n items of two keys. A 4-bit item has a number of each half of its key."""
    whole, at = in_whole_numbers(kind), i * size_of(kind)
    u, v = key_numbers(keys[0] + at, kind, count), key_numbers(keys[1] + at, kind, count)
    sofar = add_scores(whole, sofar, u[0], v[0], q, i, count, fourth)
    if kind == I4:
        sofar = add_scores(whole, sofar, u[1], v[1], q, n + i, count, fourth)
    return sofar


@inline
def dot_2_by_4(keys: tuple[int, int], kind: int, q: Four, n: int, ahead: int, fourth: bool) -> Vec:
    zero, size, whole = splat_wide(0.0), size_of(kind), in_whole_numbers(kind)
    sofar = zero, zero, zero, zero, zero, zero, zero, zero
    i, step = 0, 2 * WIDE if whole else WIDE
    while i + step <= n:
        for line in range(0, 2 * step * size, 64):
            prefetch(ahead + 2 * i * size + line)
        sofar = add_stored(sofar, keys, kind, q, i, step, n, fourth)
        i = opaque(i + step)  # unrolled by LLVM 22, the 4-bit loop runs on past a single turn
    if step > 8 and n % step:
        sofar = add_stored(sofar, keys, kind, q, n - 8, 8, n, fourth)
    return whole_sums(sofar) if whole else wide_sums(sofar)


@inline
def span(instruction: int, b: int, h: int) -> tuple[int, int]:
    """Where this head's keys start, and how many it has. Without spans, that is all S."""
    spans = operand(instruction, 11)
    if not spans.address:
        return 0, operand(instruction, -1).s2
    return word(row(spans, 0, b, h)), word(row(spans, 0, b, h) + spans.s3)


@compiled()
def locate(
    instruction: int, first: int, b: int, h: int, start: int, count: int, to: int, to_scales: int
) -> None:
    """List the address and scale of each key or value. Only this knows about paging."""
    (origin, S), data = span(instruction, b, h), operand(instruction, first)
    scales, table = operand(instruction, first + 1), operand(instruction, first + 2)
    base, factors = row(data, b, h, origin), row(scales, b, h, origin)
    slots = row(table, b, h, 0)
    in_order = 0 if slots else max(0, min(count, S - start))
    for i in range(in_order):  # the compiler makes vectors of this one
        store_word(to + 8 * i, base + (start + i) * data.s2)
    for i in range(in_order, count):
        slot = min(start + i, S - 1)
        store_word(to + 8 * i, base + (word(slots + slot * table.s2) if slots else slot) * data.s2)
    for i in range(0, count if factors else 0, 8):
        if not slots and start + i + 8 <= S and scales.s2 == size_of(scales.kind):
            store(to_scales + 4 * i, F32, load(factors + (start + i) * scales.s2, scales.kind))
            continue
        for j in range(i, i + 8):
            slot = min(start + j, S - 1)
            at = factors + (word(slots + slot * table.s2) if slots else slot) * scales.s2
            store_one(to_scales + 4 * j, F32, load_one(at, scales.kind))


@inline
def upcoming(listed: int, i: int) -> int:
    """The key or value to prefetch at the i-th. Each block is another page of memory, which
    is slow to find, so the first lines of a still later one are asked for too."""
    if i & (TILE - 1) < 4:
        prefetch(word(listed + 8 * ((i & -TILE) + 2 * AHEAD)) + 64 * (i & 3))
    return int(word(listed + 8 * (i + AHEAD)))


@inline
def score(
    kind: int, fourth: bool, listed: int, scales: int, n: int, q: int, G: int, W: int, scores: int
) -> None:
    D = 2 * W if kind == I4 else W
    lanes = D // 2 if in_whole_numbers(kind) else D  # of a query
    for i in range(0, n, 2):
        keys, ahead = (word(listed + 8 * i), word(listed + 8 * i + 8)), upcoming(listed, i)
        for g in range(0, G if fourth else 1, 4):
            y = dot_2_by_4(keys, kind, four_rows(q + 4 * g * lanes, lanes, G - g), W, ahead, fourth)
            if in_whole_numbers(kind):
                y = y * load(q + 2 * G * D + 8 * g, F32)
            if kind >= I8:
                y = y * load_two(scales + 4 * i, F32)
            store(scores + 4 * g * n + 16 * i, F32, y)


@inline
def two(at: int, kind: int, i: int, j: int, left: int, right: int) -> tuple[Vec, Vec]:
    """The wide vectors at places i and j in a row, which have `left` and `right` numbers."""
    if kind == I4:  # the same bytes hold both
        return low_levels(at + i, left), high_levels(at + i, left)
    size = size_of(kind)
    return load_upto(at + i * size, kind, left), load_upto(at + j * size, kind, right)


@inline
def mix(
    kind: int, fourth: bool, listed: int, scales: int, n: int, out: int, G: int, W: int, scores: int
) -> None:
    """For each query, out += its weights times the values."""
    D = 2 * W if kind == I4 else W
    size, pitch = size_of(kind), 4 * (16 + D)
    run = 8 * TILE if kind == I4 else TILE  # keys that stay in the processor's nearest cache
    for tile in range(0, n, run):
        if kind == I8:  # short rows: once each is enough
            for t in range(TILE):
                prefetch(upcoming(listed, tile + t))
        for first in range(0, G if fourth else 1, 4):
            weights = scores + 4 * first * n
            for i in range(0, W, items(2 * WIDE, kind)):
                j = i + W if kind == I4 else min(i + WIDE, (D - 1) & -WIDE)  # j may repeat i
                to, left, right = out + first * pitch, W - i, D - j
                a, b = two(to, F32, i, j, left, right)
                c, d = two(to + pitch, F32, i, j, left, right)
                e, f = two(to + 2 * pitch, F32, i, j, left, right)
                g, h = two(to + 3 * pitch, F32, i, j, left, right)
                for pair in range(tile, min(n, tile + run) if kind == I4 else tile + TILE, 2):
                    if kind == I4:
                        prefetch(upcoming(listed, pair) + 4 * i)
                    for t in range(2):
                        value, at = word(listed + 8 * (pair + t)), weights + 16 * pair + 4 * t
                        for line in range(0, 2 * WIDE * size if kind < I8 else 0, 64):
                            prefetch(upcoming(listed, pair + t) + i * size + line)
                        u, v = two(value, kind, i, j, left, right)
                        p, q = spread(at), spread(at + 8)
                        r, s = spread(at + 16), spread(at + 24)
                        a, b, c, d = a + p * u, b + p * v, c + q * u, d + q * v
                        e, f = e + r * u, f + r * v
                        if fourth:
                            g, h = g + s * u, h + s * v
                for low, high in ((a, b), (c, d), (e, f), (g, h)):
                    store_upto(to + 4 * i, low, left)
                    store_upto(to + 4 * j, high, right)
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
    few = job[4] <= 3
    if kind == BF16 and few:
        sweep_as(BF16, False, values, job)
    elif kind == BF16:
        sweep_as(BF16, True, values, job)
    elif kind == I8 and few:
        sweep_as(I8, False, values, job)
    elif kind == I8:
        sweep_as(I8, True, values, job)
    elif kind == I4 and few:
        sweep_as(I4, False, values, job)
    elif kind == I4:
        sweep_as(I4, True, values, job)
    elif kind == F16:
        sweep_as(F16, True, values, job)
    else:
        sweep_as(F32, True, values, job)


@inline
def as_bias(x: Vec, kind: int) -> Vec:
    """A boolean becomes 0 or, by overflowing, -inf."""
    return (x - 1.0) * 3e38 * 3e38 if kind == I8 else x


@compiled()
def interleave(instruction: int) -> None:
    """Lay a mask (B, KV, G, S) out as scores are. The padding of its output is -inf already."""
    _, _, B, KV, G, S = operand(instruction, -1)
    out, mask = operand(instruction, 0), operand(instruction, 1)
    pairs = S & -2 if mask.s3 == size_of(mask.kind) else 0
    for head in range(B * KV):
        b, h = divmod(head, KV)
        for g in range(G if G > 1 else 4):  # a single row serves all four queries
            at, to = row(mask, b, h, g if G > 1 else 0), row(out, b, h, g // 4) + 8 * (g % 4)
            if G > 1:
                for i in range(0, pairs, 2):
                    two = as_bias(load_two(at + i * mask.s3, mask.kind), mask.kind)
                    store_two(to + 16 * i, F32, two)
            elif g == 0:
                for i in range(0, pairs, 2):
                    two = as_bias(load_two(at + i * mask.s3, mask.kind), mask.kind)
                    store(to + 16 * i, F32, two)
            for i in range(pairs, S):
                one = as_bias(load_one(at + i * mask.s3, mask.kind), mask.kind)
                store_one(to + 32 * (i // 2) + 4 * (i % 2), F32, one)


@compiled()
def hidden(mask: Operand, b: int, h: int, G: int, start: int) -> bool:
    top = splat(-INF)
    for g in range((G + 3) // 4 if mask.s2 else 1):
        for i in range(start, start + TILE, 2):
            top = larger(top, load(row(mask, b, h, g) + 16 * i, F32))
    return bool(lane(highest(top), 0) == -INF)


@inline
def top_scores(at: int, bias: int, n: int) -> Vec:
    """Each query's highest score, in both of its lanes."""
    even = odd = splat_wide(-1e30)
    for i in range(0, 16 * n, 8 * WIDE):
        j = i + 4 * WIDE
        even = larger(even, load_wide(at + i, F32) + load_wide(bias + i, F32))
        odd = larger(odd, load_wide(at + j, F32) + load_wide(bias + j, F32))
    top = fold_larger(larger(even, odd))
    return larger(top, swap_pairs(top))


@compiled()
def attend_part(instruction: int, b: int, h: int, split: int, part: int, listed: int) -> None:
    """One KV head over one stretch of its keys, read once for all G queries of its group.

    For each query, `part` gets the top score, the softmax's sum, and the weighted values.
    Operands: parts, scaled q, mask, keys (data, scales, table), values (likewise), scratch,
    any cap on the scores, and any spans, with which the mask is all zeros.
    """
    (_, splits, _, G, _, D), (_, S) = operand(instruction, -1), span(instruction, b, h)
    q, mask, splits = operand(instruction, 1), operand(instruction, 2), max(1, splits)
    key_kind, value_kind = operand(instruction, 3).kind, operand(instruction, 6).kind
    tiles = (S + TILE - 1) // TILE
    while tiles and hidden(mask, b, h, G, TILE * (tiles - 1)):  # find this row's own length
        tiles -= 1
    skip = 0
    while skip < tiles and hidden(mask, b, h, G, TILE * skip):  # and where its window begins
        skip += 1
    start = TILE * (skip + (tiles - skip) * split // splits)
    end = TILE * (skip + (tiles - skip) * (split + 1) // splits)
    n, DV = end - start, operand(instruction, 0).s2 // (16 * ((G + 3) // 4)) - 16  # values' width
    if not n:
        for query in range(G):
            store(part + 4 * query * (16 + DV), F32, splat(-1e30))
            for i in range(8, 16 + DV, 8):
                store(part + 4 * (query * (16 + DV) + i), F32, splat(0.0))
        return
    # One list, so that the first values are prefetched while the last keys are scored.
    scales = listed + 16 * (n + AHEAD)
    scores = scales + 8 * (n + AHEAD)
    locate(instruction, 3, b, h, start, n, listed, scales)
    for i in range(min(n, AHEAD)):
        for line in range(0, items(D, key_kind) * size_of(key_kind), 64):
            prefetch(word(listed + 8 * i) + line)
    locate(instruction, 6, b, h, start, n + 2 * AHEAD, listed + 8 * n, scales + 4 * n)
    queries = row(q, b, h, 0)
    if in_whole_numbers(key_kind):
        rounded = scores + 16 * n * ((G + 3) // 4)
        round_queries(rounded, queries, key_kind, G, D)
        queries = rounded
    sweep(key_kind, False, (listed, scales, n, queries, G, items(D, key_kind), scores))
    cap = operand(instruction, 10).address
    for g in range(0, G, 4):
        at, bias = scores + 4 * g * n, row(mask, b, h, g // 4) + 16 * start
        for i in range(0, 16 * n if cap else 0, 4 * WIDE):
            store_upto(at + i, spread(cap) * tanh(load_wide(at + i, F32)), WIDE)
        for key in range(S - start, n):  # the last tile's padding
            for query in range(4):
                store_one(at + 32 * (key // 2) + 4 * (key % 2) + 8 * query, F32, splat(-INF))
        top, weights = top_scores(at, bias, n), splat_wide(0.0)
        for i in range(0, 16 * n, 4 * WIDE):
            y = exp(load_wide(at + i, F32) + load_wide(bias + i, F32) - unfold(top))
            weights = weights + y
            if value_kind >= I8:  # each value's scale goes into its weight
                y = y * for_four_queries(scales + 4 * n + (i >> 2))
            store_upto(at + i, y, WIDE)
        weight = fold(weights) + swap_pairs(fold(weights))
        for query in range(4):
            to = part + 4 * (g + query) * (16 + DV)
            store(to, F32, splat(lane(top, 2 * query)))
            store(to + 32, F32, splat(lane(weight, 2 * query)))
            for i in range(0, DV, 8):
                store(to + 64 + 4 * i, F32, splat(0.0))
    sweep(
        value_kind, True, (listed + 8 * n, scales, n, part + 64, G, items(DV, value_kind), scores)
    )


@compiled()
def merge(instruction: int, thread: int, threads: int) -> None:
    """Join each head's stretches into its first: that one's values become the result.

    Operands: parts, and any sink, which is one more score for each query, with no value.
    """
    _, _, heads, G, splits, D = operand(instruction, -1)
    parts, sink = operand(instruction, 0), operand(instruction, 1)
    for head in range(heads * thread // threads, heads * (thread + 1) // threads):
        for g in range(G):
            sunk = load_one(row(sink, 0, head, g), F32) if sink.address else splat(-INF)
            first = parts.address + head * parts.s1 + 4 * g * (D + 16)
            end, top = first + splits * parts.s2, larger(sunk, -1e30)
            for at in range(first, end, parts.s2):
                top = larger(top, load(at, F32))
            weight = exp(sunk - top) + 1e-30
            for at in range(first, end, parts.s2):
                store(at, F32, exp(load(at, F32) - top))
                weight = weight + load(at, F32) * load(at + 32, F32)
            for i in range(64, 64 + 4 * D, 32):
                y = splat(0.0)
                for at in range(first, end, parts.s2):
                    y = y + load(at, F32) * load(at + i, F32)
                store(first + i, F32, y / weight)
