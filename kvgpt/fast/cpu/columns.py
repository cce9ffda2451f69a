"""Matrix products for many rows, where a lane holds a pair of numbers.

products.py runs a vector along a row, and must then add its lanes up, which takes a third of the
time. Here each lane belongs to another row of x, so a finished sum is a finished result.
"""

from kvgpt.fast.cpu.instructions import compiled, inline, operand, row, size_of
from kvgpt.fast.cpu.products import four_rows
from kvgpt.fast.cpu.simd import (
    F32,
    I8,
    MULTIPLIES_PAIRS,
    WIDE,
    Vec,
    add_pairs,
    add_whole_pairs,
    byte_pairs,
    from_whole,
    load,
    load_one,
    load_wide,
    prefetch_far,
    splat_wide,
    spread,
    store,
    store_upto,
    transposed,
)

VECTOR = 4 * WIDE  # bytes
BAND = 64  # rows of x, that meet all the weights before the next ones do
Eight = tuple[Vec, Vec, Vec, Vec, Vec, Vec, Vec, Vec]


def suits(M: int, N: int) -> bool:
    """With narrow vectors, products.py runs out of registers, and a few idle lanes cost less."""
    return N >= 8 and (M % WIDE == 0 if WIDE == 16 else M > 4)


@compiled()
def to_columns(instruction: int, thread: int, threads: int) -> None:
    """x is (M, pairs). The output is (M / WIDE, pairs, WIDE). Spare lanes repeat the last row."""
    _, _, _, _, M, pairs = operand(instruction, -1)
    out, x, pitch = operand(instruction, 0).address, operand(instruction, 1).address, 4 * pairs
    eights = (M + 7) // 8
    for eight in range(eights * thread // threads, eights * (thread + 1) // threads):
        group, lane = divmod(8 * eight, WIDE)
        a, b, c, d = four_rows(x + 8 * eight * pitch, pairs, M - 8 * eight)
        fifth = min(8 * eight + 4, M - 1)
        e, f, g, h = four_rows(x + fifth * pitch, pairs, M - fifth)
        for pair in range(0, pairs, WIDE):
            at = 4 * pair
            rows = (
                load_wide(a + at, F32), load_wide(b + at, F32),
                load_wide(c + at, F32), load_wide(d + at, F32),
                load_wide(e + at, F32), load_wide(f + at, F32),
                load_wide(g + at, F32), load_wide(h + at, F32),
            )  # fmt: skip
            for i, column in enumerate(transposed(rows)):
                store(out + (group * pairs + pair + i) * VECTOR + 4 * lane, F32, column)


@inline
def add(whole: bool, total: Vec, x: Vec, weights: int) -> Vec:
    pair = spread(weights)
    return add_whole_pairs(total, x, pair) if whole else add_pairs(total, x, pair)


@inline
def add_eight(whole: bool, sofar: Eight, x: Vec, w: int, pitch: int) -> Eight:
    a, b, c, d, e, f, g, h = sofar
    return (
        add(whole, a, x, w), add(whole, b, x, w + pitch),
        add(whole, c, x, w + 2 * pitch), add(whole, d, x, w + 3 * pitch),
        add(whole, e, x, w + 4 * pitch), add(whole, f, x, w + 5 * pitch),
        add(whole, g, x, w + 6 * pitch), add(whole, h, x, w + 7 * pitch),
    )  # fmt: skip


@inline
def add_stretch(
    sofar: Eight, w: int, x: int, pitch: int, ahead: int, start: int, end: int
) -> Eight:
    """For pairs of whole numbers."""
    for first in range(start, end, 4):
        prefetch_far(ahead + 16 * first)
        for turn in range(4):
            i = first + turn
            sofar = add_eight(True, sofar, load_wide(x + i * VECTOR, F32), w + 4 * i, pitch)
    return sofar


@inline
def joined(whole: bool, even: Vec, odd: Vec) -> Vec:
    return from_whole(even) + from_whole(odd) if whole else even + odd


@inline
def eight_by_wide(whole: bool, w: int, x: int, pairs: int, ahead: int) -> Eight:
    """Even and odd pairs have sums of their own, so that no multiplier waits for a result."""
    zero, pitch = splat_wide(0.0), 4 * pairs
    even = odd = zero, zero, zero, zero, zero, zero, zero, zero
    if WIDE == 8:  # there are registers for only eight sums, so each half of the row has its turn
        even = add_stretch(even, w, x, pitch, ahead, 0, pairs // 2)
        odd = add_stretch(odd, w, x, pitch, ahead, pairs // 2, pairs)
    else:
        for i in range(0, pairs, 2):
            prefetch_far(ahead + i * (16 if whole else 32))
            even = add_eight(whole, even, load_wide(x + i * VECTOR, F32), w + 4 * i, pitch)
            odd = add_eight(whole, odd, load_wide(x + (i + 1) * VECTOR, F32), w + 4 * i + 4, pitch)
    return (
        joined(whole, even[0], odd[0]), joined(whole, even[1], odd[1]),
        joined(whole, even[2], odd[2]), joined(whole, even[3], odd[3]),
        joined(whole, even[4], odd[4]), joined(whole, even[5], odd[5]),
        joined(whole, even[6], odd[6]), joined(whole, even[7], odd[7]),
    )  # fmt: skip


@inline
def by_columns_as(whole: bool, instruction: int, thread: int, threads: int) -> None:
    _, _, _, M, N, K = operand(instruction, -1)
    out, x, weight = operand(instruction, 0), operand(instruction, 1), operand(instruction, 2)
    scales, x_scales = operand(instruction, 3).address, operand(instruction, 4).address
    widened, units = row(operand(instruction, 5), 0, 0, thread), (N + 7) // 8
    for first in range(0, M, BAND):
        for unit in range(units * thread // threads, units * (thread + 1) // threads):
            n = min(8 * unit, N - 8)  # the last eight overlap their neighbours
            stored = weight.address + n * weight.s2
            for i in range(0, 8 * K if whole else 0, 2 * WIDE):
                store_upto(widened + 2 * i, byte_pairs(stored + i), WIDE)
            w, ahead = widened if whole else stored, stored + 16 * weight.s2
            for m in range(first, min(M, first + BAND), WIDE):
                sums = eight_by_wide(whole, w, x.address + 2 * m * K, K // 2, ahead)
                for i, y in enumerate(transposed(sums)):
                    if WIDE == 8 and m + i == M:
                        break
                    if whole:
                        y = y * load(scales + 4 * n, F32) * load_one(x_scales + 4 * (m + i), F32)
                    store(out.address + ((m + i) * N + n) * size_of(out.kind), out.kind, y)


@compiled()
def by_columns(instruction: int, thread: int, threads: int) -> None:
    """The operands are LINEAR's, with x through TO_COLUMNS. 8-bit weights also need scratch."""
    if operand(instruction, 2).kind == I8:
        by_columns_as(True, instruction, thread, threads)
    elif MULTIPLIES_PAIRS:
        by_columns_as(False, instruction, thread, threads)
