"""Instructions that go through their operands row by row: arithmetic, norms and copies."""

from kvgpt.fast.cpu.instructions import (
    ABS,
    ADD,
    DIV,
    EXP,
    GELU,
    GET,
    LAYER_NORM,
    MAX,
    MIN,
    MUL,
    PUT,
    RMS_NORM,
    ROUND,
    ROW_MAX,
    SIGMOID,
    SILU,
    SUB,
    UNZIP,
    Operand,
    compiled,
    inline,
    operand,
    row,
    size_of,
)
from kvgpt.fast.cpu.simd import (
    F32,
    I8,
    WIDE,
    Vec,
    all_below,
    even_lanes,
    lane,
    larger,
    load,
    load_one,
    load_wide,
    odd_lanes,
    rint,
    smaller,
    splat,
    sqrt,
    store,
    store_one,
    store_wide,
    sums,
    two_to,
    unfold,
    with_lane,
    word,
)

# What is known of an instruction's rows: whole vectors of F32, whole vectors of any kind, nothing.
MIXED, STRIDED = -1, -2
INF = float("inf")


@compiled()
def gather(at: int, kind: int, stride: int, count: int, fill: float) -> Vec:
    x = splat(fill)
    for i in range(min(count, 8)):
        x = with_lane(x, i, lane(load_one(at + i * stride, kind), 0))
    return x


@inline
def get(x: Operand, start: int, i: int, n: int, fill: float, kind: int) -> Vec:
    """Numbers i to i + 8 of the row of n at `start`, padded with `fill`."""
    if kind == F32:
        return load(start + 4 * i, F32)
    if kind == MIXED or (x.s3 == size_of(x.kind) and i + 8 <= n):
        return load(start + i * x.s3, x.kind)
    if x.s3 == 0 and i + 8 <= n:
        return load_one(start, x.kind)
    return gather(start + i * x.s3, x.kind, x.s3, n - i, fill)


@inline
def put(x: Operand, start: int, i: int, n: int, value: Vec, kind: int) -> None:
    if kind == F32:
        store(start + 4 * i, F32, value)
    elif kind == MIXED or (x.s3 == size_of(x.kind) and i + 8 <= n):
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
    x = smaller(larger(x, -88.0), 88.0)
    n = rint(x * 1.4426950408889634)
    r = x - n * 0.693359375 + n * 2.12194440e-4  # ln 2, in two parts
    y = 1 / 24 + r * (1 / 120 + r * (1 / 720))
    return two_to(n) * (1.0 + r * (1.0 + r * (0.5 + r * (1 / 6 + r * y))))


@inline
def tanh(x: Vec) -> Vec:
    """For a wide vector. Most scores are far below their cap, and there a short series is exact."""
    square = x * x
    if not all_below(square, 0.2):
        return 1.0 - 2.0 / (exp(x + x) + 1.0)
    tail = -17 / 315 + square * (62 / 2835 + square * (-1382 / 155925))
    return x + x * square * (-1 / 3 + square * (2 / 15 + square * tail))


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
        return larger(x, 0.0 - x)
    if op == ROUND:
        return rint(x)
    if SILU <= op <= SIGMOID:  # the first two are x * sigmoid(something)
        z = 1.5957691216 * (x + 0.044715 * x * x * x) if op == GELU else x
        below = 1.0 + exp(0.0 - z)
        return 1.0 / below if op == SIGMOID else x / below
    if op == EXP:
        return exp(x)
    return x


@inline
def unzipped(n: int) -> int:
    """How many of a row's n numbers UNZIP reorders. Not the last: `odds` may read past it."""
    return (n - 1) & -2 * WIDE


@inline
def normalize(instruction: int, centred: bool, to: int, start: int, n: int, kind: int) -> None:
    """Operands: out, x, weight, bias, epsilon."""
    out, x = operand(instruction, 0), operand(instruction, 1)
    weight, bias = operand(instruction, 2), operand(instruction, 3)
    mean = square = splat(0.0)
    if centred:
        for i in range(0, n, 8):
            mean = mean + get(x, start, i, n, 0.0, kind)
        mean = total(mean) / splat(n)
    for i in range(0, n, 8):
        value = get(x, start, i, n, float(lane(mean, 0)), kind) - mean
        square = square + value * value
    epsilon = load_one(operand(instruction, 4).address, F32)
    scale = splat(1.0) / sqrt(total(square) / splat(n) + epsilon)
    for i in range(0, n, 8):
        value = (get(x, start, i, n, 0.0, kind) - mean) * scale
        value = value * get(weight, weight.address, i, n, 0.0, kind)
        if bias.address:
            value = value + get(bias, bias.address, i, n, 0.0, kind)
        put(out, to, i, n, value, kind)


@inline
def by_rows_as(op: int, kind: int, instruction: int, thread: int, threads: int) -> None:
    _, _, n0, n1, n2, n = operand(instruction, -1)
    out, x, y = operand(instruction, 0), operand(instruction, 1), operand(instruction, 2)
    rows, slots = operand(instruction, 3), operand(instruction, 4)
    first, last = n0 * n1 * n2 * thread // threads, n0 * n1 * n2 * (thread + 1) // threads
    a, b, c = first // (n1 * n2), first // n2 % n1, first % n2
    for _ in range(first, last):
        to, left, right = row(out, a, b, c), row(x, a, b, c), row(y, a, b, c)
        if op == PUT:  # out[rows[a, b], c, slots[a, b]] = x[a, b, c]
            to = row(out, word(row(rows, a, b, c)), c, word(row(slots, a, b, c)))
        if op == GET:  # out[a, b, c] = x[rows[a, b, c]]
            left = row(x, 0, 0, word(row(rows, a, b, c)))
        if RMS_NORM <= op <= LAYER_NORM:
            normalize(instruction, op == LAYER_NORM, to, left, n, kind)
        elif op == ROW_MAX:
            top = splat(-INF)
            for i in range(0, n, 8):
                top = larger(top, get(x, left, i, n, -INF, kind))
            store_one(to, out.kind, highest(top))
        else:
            paired = unzipped(n) if op == UNZIP else 0
            for i in range(0, paired, 16):  # a wide vector of even numbers, then one of odd
                low, high = get(x, left, i, n, 0.0, kind), get(x, left, i + 8, n, 0.0, kind)
                at = to + 4 * (i - (i & 2 * WIDE - 1) // 2)
                store(at, F32, even_lanes(low, high))
                store(at + 4 * WIDE, F32, odd_lanes(low, high))
            for i in range(paired, n, 8):
                other = get(y, right, i, n, 1.0, kind) if ADD <= op <= MIN else splat(0.0)
                put(out, to, i, n, apply(op, get(x, left, i, n, 0.0, kind), other), kind)
        a, b, c = (a, b, c + 1) if c + 1 < n2 else (a, b + 1, 0) if b + 1 < n1 else (a + 1, 0, 0)


@inline
def wide_or_repeated(x: Operand, kind: int, at: int, i: int) -> Vec:
    return load_wide(at + i * x.s3, kind) if x.s3 else unfold(load_one(at, kind))


@inline
def in_wide_rows(op: int, all_fp32: bool, instruction: int, thread: int, threads: int) -> None:
    """Number by number, a whole register at a time. An operand may have one number for each row."""
    _, _, n0, n1, n2, n = operand(instruction, -1)
    out, x, y = operand(instruction, 0), operand(instruction, 1), operand(instruction, 2)
    kinds = (F32, F32, F32) if all_fp32 else (out.kind, x.kind, y.kind)
    first, last = n0 * n1 * n2 * thread // threads, n0 * n1 * n2 * (thread + 1) // threads
    a, b, c = first // (n1 * n2), first // n2 % n1, first % n2
    for _ in range(first, last):
        to, left, right = row(out, a, b, c), row(x, a, b, c), row(y, a, b, c)
        for i in range(0, n, WIDE):
            u = wide_or_repeated(x, kinds[1], left, i)
            v = wide_or_repeated(y, kinds[2], right, i) if ADD <= op <= MIN else u
            store_wide(to + i * out.s3, kinds[0], apply(op, u, v))
        a, b, c = (a, b, c + 1) if c + 1 < n2 else (a, b + 1, 0) if b + 1 < n1 else (a + 1, 0, 0)


@compiled()
def by_rows(instruction: int, thread: int, threads: int) -> None:
    """Constants give the commonest cases their own tight loops."""
    op, n, kind = operand(instruction, -1).address, operand(instruction, -1).s3, F32
    wide, all_fp32 = op < ROW_MAX and n % WIDE == 0 and operand(instruction, 0).s3 != 0, True
    for index in range(4 if RMS_NORM <= op <= LAYER_NORM else 3):
        x = operand(instruction, index)
        wide &= x.s3 == size_of(x.kind) or x.s3 == 0
        all_fp32 &= x.kind == F32
        if x.address and (n % 8 or x.s3 != size_of(x.kind)):
            kind = STRIDED
        elif x.address and x.kind != F32 and kind == F32:
            kind = MIXED
    if wide and all_fp32 and op == ADD:
        in_wide_rows(ADD, True, instruction, thread, threads)
    elif wide and all_fp32 and op == MUL:
        in_wide_rows(MUL, True, instruction, thread, threads)
    elif wide:
        in_wide_rows(op, False, instruction, thread, threads)
    elif kind == F32:
        by_rows_as(op, F32, instruction, thread, threads)
    elif kind == MIXED:
        by_rows_as(op, MIXED, instruction, thread, threads)
    else:
        by_rows_as(op, STRIDED, instruction, thread, threads)


@compiled()
def pack(instruction: int) -> None:
    """`pack` of kvgpt/cache/nibbles.py. Operands: the bytes, the scales, and fp32 rows."""
    _, _, _, _, count, n = operand(instruction, -1)
    data, scales, x = operand(instruction, 0), operand(instruction, 1), operand(instruction, 2)
    for vector in range(count):
        at, scale_at, top = row(x, 0, 0, vector), row(scales, 0, 0, vector), splat(0.0)
        for i in range(0, 4 * n, 32):
            top = larger(top, apply(ABS, load(at + i, F32), top))
        store_one(scale_at, scales.kind, larger(highest(top) / 7.5, 1e-6))
        scale = load_one(scale_at, scales.kind)
        for i in range(0, n // 2, 8):
            low = level(load(at + 4 * i, F32), scale)
            high = level(load(at + 4 * (n // 2 + i), F32), scale)
            store(row(data, 0, 0, vector) + i, I8, high * 16.0 + (low + 8.0))


@inline
def level(x: Vec, scale: Vec) -> Vec:
    return smaller(larger(rint(x / scale - 0.5), -8.0), 7.0)
