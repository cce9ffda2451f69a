"""Eight fp32 numbers as one Numba value, and loads and stores at raw addresses.

Numba has no bf16 and no vector type, so these few operations are given to LLVM directly. They
name no instruction set: LLVM picks AVX2, NEON or whatever the machine has. Where arithmetic is
the limit, a *wide* vector fills a whole register: sixteen numbers with AVX-512.
"""

import operator
import platform
from collections.abc import Callable
from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model
from torch.backends.cpu import get_cpu_capability

X86 = platform.machine() in ("x86_64", "AMD64")
LANES = 8
WIDE = 16 if get_cpu_capability() == "AVX512" else LANES
# Whether one instruction multiplies pairs of bf16 numbers. Intel's is slower than widening them.
MULTIPLIES_PAIRS = (
    WIDE == 16 and torch.cpu._is_avx512_bf16_supported() and not torch.cpu._is_amx_tile_supported()
)
F32, BF16, F16, I8 = range(4)  # how the numbers at an address are stored
I4 = 4  # only the operations that are named after levels read these
Vec = Any  # for annotations: the type exists only in compiled code

_F, _I8, _I16, _I32, _I64 = ir.FloatType(), *(ir.IntType(bits) for bits in (8, 16, 32, 64))


class _VecType(types.Type):  # type: ignore[misc]
    def __init__(self, lanes: int) -> None:
        super().__init__(f"kvgpt_vec{lanes}")
        self.lanes = lanes


vec, wide = _VecType(LANES), _VecType(WIDE)
register_model(_VecType)(lambda to, kind: models.PrimitiveModel(to, kind, _of(_F, kind.lanes)))


def _operation(signature: Any, emit: Callable[..., Any]) -> Any:
    """A function for compiled code to call, whose body is the LLVM that `emit` builds."""
    typed = signature, lambda context, builder, _, args: emit(builder, *args)
    by_arity = [lambda _, a: typed, lambda _, a, b: typed, lambda _, a, b, c: typed]
    return intrinsic(by_arity[len(signature.args) - 1])


def _lanewise(emit: Callable[..., Any], arity: int = 1) -> Any:
    """Likewise, for vectors of either width. A plain number stands for a vector full of it."""

    def typed(*kinds: Any) -> Any:
        (vector,) = {kind for kind in kinds if isinstance(kind, _VecType)}

        def build(context: Any, b: Any, _: Any, args: Any) -> Any:
            return emit(b, *(_splat(b, x, vector.lanes) if x.type == _F else x for x in args))

        return vector(*(kind if kind == vector else types.float32 for kind in kinds)), build

    return intrinsic([lambda _, a: typed(a), lambda _, a, b: typed(a, b)][arity - 1])


def _call(b: Any, name: str, result: Any, *args: Any) -> Any:
    kind = ir.FunctionType(result, [arg.type for arg in args])
    return b.call(cgutils.get_or_insert_function(b.module, kind, name), args)


def _of(element: Any, lanes: int) -> Any:
    return ir.VectorType(element, lanes)


def _all(element: Any, lanes: int, value: float) -> Any:
    return ir.Constant(_of(element, lanes), [value] * lanes)


def _shuffle(b: Any, x: Any, y: Any, lanes: list[int]) -> Any:
    return b.shuffle_vector(x, y, ir.Constant(_of(_I32, len(lanes)), lanes))


def _switch(b: Any, kind: Any, emit: Callable[[int], Any]) -> Any:
    """One branch for each storage kind. Where the kind is a constant, LLVM keeps just one."""
    done = b.append_basic_block()
    blocks = [b.append_basic_block() for _ in range(4)]
    switch, results = b.switch(kind, blocks[F32]), []
    for case, block in enumerate(blocks):
        switch.add_case(_I64(case), block)
        b.position_at_end(block)
        results.append(emit(case))
        b.branch(done)
    b.position_at_end(done)
    merged = b.phi(results[0].type)
    for result, block in zip(results, blocks, strict=True):
        merged.add_incoming(result, block)
    return merged


def _first(b: Any, count: Any) -> Any:
    lanes = ir.Constant(_of(_I32, WIDE), list(range(WIDE)))
    return b.icmp_signed("<", lanes, _splat(b, b.trunc(count, _I32), WIDE))


def _load(n: int, counted: bool = False) -> Any:
    def emit(b: Any, address: Any, kind: Any, count: Any = None) -> Any:
        def widen(case: int) -> Any:
            stored = _of([_F, _I16, ir.HalfType(), _I8][case], n)
            at = b.inttoptr(address, stored.as_pointer())
            if counted and n > LANES:
                name = f"llvm.masked.load.v{n}{['f32', 'i16', 'f16', 'i8'][case]}.p0"
                x = _call(b, name, stored, at, _I32(1), _first(b, count), ir.Constant(stored, None))
            else:
                x = b.load(at, align=1)
            if case == BF16:  # the top half of an fp32
                return b.bitcast(b.shl(b.zext(x, _of(_I32, n)), _all(_I32, n, 16)), _of(_F, n))
            return x if case == F32 else (b.fpext if case == F16 else b.sitofp)(x, _of(_F, n))

        x = _switch(b, kind, widen)
        return x if n >= LANES else _shuffle(b, x, x, list(range(n)) * (LANES // n))

    return _operation((wide if n > LANES else vec)(*[types.int64] * (2 + counted)), emit)


def _levels(high: bool) -> Any:
    """The 4-bit numbers in one half of each of some bytes, as kvgpt/cache/nibbles.py packs them."""

    def emit(b: Any, address: Any, count: Any) -> Any:
        stored, integers = _of(_I8, WIDE), _of(_I32, WIDE)
        at = b.inttoptr(address, stored.as_pointer())
        if WIDE == LANES:
            x = b.load(at, align=1)
        else:
            name, zeros = "llvm.masked.load.v16i8.p0", ir.Constant(stored, None)
            x = _call(b, name, stored, at, _I32(1), _first(b, count), zeros)
        x = b.sext(x, integers)
        x = b.ashr(x, _all(_I32, WIDE, 4)) if high else x
        if WIDE == LANES:
            x = x if high else b.and_(x, _all(_I32, WIDE, 15))
            return b.fadd(b.sitofp(x, _of(_F, WIDE)), _all(_F, WIDE, 0.5 if high else -7.5))
        # One instruction looks each lane's lowest four bits up in a vector of the sixteen levels.
        levels = ir.Constant(_of(_F, WIDE), [(i ^ 8 if high else i) - 7.5 for i in range(16)])
        return _call(b, "llvm.x86.avx512.permvar.sf.512", levels.type, levels, x)

    return _operation(wide(types.int64, types.int64), emit)


def _store_upto(b: Any, address: Any, x: Any, count: Any) -> Any:
    at = b.inttoptr(address, x.type.as_pointer())
    if WIDE == LANES:
        b.store(x, at, align=1)
    else:
        _call(b, "llvm.masked.store.v16f32.p0", ir.VoidType(), x, at, _I32(1), _first(b, count))
    return address


def _store(n: int) -> Any:
    def emit(b: Any, address: Any, kind: Any, value: Any) -> Any:
        def narrow(case: int) -> Any:
            x = _shuffle(b, value, value, list(range(n)))
            if case == BF16:  # round to nearest, ties to even
                bits, half = b.bitcast(x, _of(_I32, n)), _all(_I32, n, 16)
                odd = b.and_(b.lshr(bits, half), _all(_I32, n, 1))
                bits = b.add(b.add(bits, odd), _all(_I32, n, 0x7FFF))
                x = b.trunc(b.lshr(bits, half), _of(_I16, n))
            elif case == F16:
                x = b.fptrunc(x, _of(ir.HalfType(), n))
            elif case == I8:
                x = b.fptosi(x, _of(_I8, n))
            b.store(x, b.inttoptr(address, x.type.as_pointer()), align=1)
            return address

        return _switch(b, kind, narrow)

    return _operation(types.int64(types.int64, types.int64, wide if n > LANES else vec), emit)


def _add(b: Any, x: Any, y: Any) -> Any:
    return b.fadd(x, y) if x.type.element == _F else b.add(x, y)


def _pair_sums(b: Any, x: Any, y: Any, run: int) -> Any:
    """Add lanes that are two apart. The sums of x and of y take turns, `run` at a time.

    For neighbouring lanes, LLVM would pick x86's horizontal add.
    """
    n = x.type.count
    order = (0, n, 1, n + 1) if run == 1 else (0, 1, n, n + 1)
    first = [four + i for four in range(0, n, 4) for i in order]
    return _add(b, _shuffle(b, x, y, first), _shuffle(b, x, y, [i + 2 for i in first]))


def _lane_sums(b: Any, xs: list[Any]) -> Any:
    for run in (1, 2):
        xs = [_pair_sums(b, x, y, run) for x, y in zip(xs[::2], xs[1::2], strict=True)]
    (x, y), n = xs, xs[0].type.count
    low = [eight + side + i for eight in range(0, n, 8) for side in (0, n) for i in range(4)]
    total = _add(b, _shuffle(b, x, y, low), _shuffle(b, x, y, [i + 4 for i in low]))
    return total if n == LANES else _fold(b, total)


def _sums(b: Any, vectors: Any) -> Any:
    return _lane_sums(b, cgutils.unpack_tuple(b, vectors))


def _whole_sums(b: Any, vectors: Any) -> Any:
    xs = [b.bitcast(x, _of(_I32, WIDE)) for x in cgutils.unpack_tuple(b, vectors)]
    return b.sitofp(_lane_sums(b, xs), _of(_F, LANES))


def _transposed(b: Any, rows: Any) -> Any:
    """Eight wide vectors, as a narrow vector for each of their lanes."""
    xs = cgutils.unpack_tuple(b, rows)
    for _ in range(3):  # three perfect shuffles
        xs = [
            _shuffle(b, x, y, [side + half + i for i in range(WIDE // 2) for side in (0, WIDE)])
            for x, y in zip(xs[:4], xs[4:], strict=True)
            for half in (0, WIDE // 2)
        ]
    eights = [list(range(start, start + LANES)) for start in range(0, WIDE, LANES)]
    return cgutils.pack_array(b, [_shuffle(b, x, x, eight) for x in xs for eight in eights])


def _two_to(b: Any, x: Any) -> Any:
    n = x.type.count
    exponent = b.add(b.fptosi(x, _of(_I32, n)), _all(_I32, n, 127))
    return b.bitcast(b.shl(exponent, _all(_I32, n, 23)), x.type)


def _evens(b: Any, address: Any) -> Any:
    pairs = b.load(b.inttoptr(address, _of(_I32, WIDE).as_pointer()), align=1)
    return b.bitcast(b.shl(pairs, _all(_I32, WIDE, 16)), _of(_F, WIDE))


def _odds(b: Any, address: Any) -> Any:
    if WIDE == LANES:  # AVX2 has no register to spare for the mask
        return _evens(b, b.add(address, _I64(2)))
    pairs = b.load(b.inttoptr(address, _of(_I32, WIDE).as_pointer()), align=1)
    return b.bitcast(b.and_(pairs, _all(_I32, WIDE, -(1 << 16))), _of(_F, WIDE))


def _add_pairs(b: Any, total: Any, x: Any, y: Any) -> Any:
    if not MULTIPLIES_PAIRS:
        return total  # never reached: LLVM would refuse an instruction that the machine lacks
    x, y = (b.bitcast(pairs, _of(_I32, WIDE)) for pairs in (x, y))
    return _call(b, "llvm.x86.avx512bf16.dpbf16ps.512", total.type, total, x, y)


def _fold(b: Any, x: Any) -> Any:
    low, high = (_shuffle(b, x, x, list(range(i, i + LANES))) for i in (0, WIDE - LANES))
    return x if WIDE == LANES else _add(b, low, high)


def _fold_larger(b: Any, x: Any) -> Any:
    low, high = (_shuffle(b, x, x, list(range(i, i + LANES))) for i in (0, WIDE - LANES))
    return b.select(b.fcmp_ordered("<", low, high), high, low)


def _all_below(b: Any, x: Any, limit: Any) -> Any:
    lanes = b.fcmp_ordered("<", x, _splat(b, limit, WIDE))
    bits = b.bitcast(lanes, ir.IntType(WIDE))
    return b.icmp_unsigned("==", bits, ir.Constant(bits.type, -1))


def _for_four_queries(b: Any, address: Any) -> Any:
    """One fp32 for each key, laid out as attention's scores are: each pair of them four times."""
    x = b.load(b.inttoptr(address, _of(_F, WIDE // 4).as_pointer()), align=1)
    return _shuffle(b, x, x, [i // LANES * 2 + i % 2 for i in range(WIDE)])


def _prefetch(b: Any, address: Any, nearness: int = 3) -> Any:
    pointer = b.inttoptr(address, _I8.as_pointer())
    _call(b, "llvm.prefetch.p0", ir.VoidType(), pointer, _I32(0), _I32(nearness), _I32(1))
    return address


def _atomic(name: str) -> Any:
    def emit(b: Any, address: Any, value: Any) -> Any:
        return b.atomic_rmw(name, b.inttoptr(address, _I64.as_pointer()), value, "acq_rel")

    return _operation(types.int64(types.int64, types.int64), emit)


def _pause(b: Any, unused: Any) -> Any:
    if X86:
        _call(b, "llvm.x86.sse2.pause", ir.VoidType())
    return unused


def _byte_pairs(b: Any, address: Any) -> Any:
    x = b.load(b.inttoptr(address, _of(_I8, 2 * WIDE).as_pointer()), align=1)
    return b.bitcast(b.sext(x, _of(_I16, 2 * WIDE)), _of(_F, WIDE))


def _whole_levels(decode: Callable[[Any, Any], Any]) -> Any:
    """`count` bytes, 8 or 16, as 16-bit whole numbers through `decode`. Any other lanes are 0."""

    def emit(b: Any, address: Any, count: Any) -> Any:
        last = b.add(address, b.sub(count, _I64(LANES)))
        eights = (b.inttoptr(at, _of(_I8, LANES).as_pointer()) for at in (address, last))
        low, high = (b.load(at, align=1) for at in eights)
        lanes = [i % (2 * LANES) for i in range(2 * WIDE)]
        x = decode(b, b.sext(_shuffle(b, low, high, lanes), _of(_I16, 2 * WIDE)))
        pairs, count = b.bitcast(x, _of(_F, WIDE)), b.lshr(count, _I64(1))
        return b.select(_first(b, count), pairs, _all(_F, WIDE, 0.0))

    return _operation(wide(types.int64, types.int64), emit)


def _twice_low(b: Any, x: Any) -> Any:
    fifteen = _all(_I16, 2 * WIDE, 15)
    low = b.and_(x, fifteen)
    return b.sub(b.add(low, low), fifteen)


def _twice_high(b: Any, x: Any) -> Any:
    return b.or_(b.ashr(x, _all(_I16, 2 * WIDE, 3)), _all(_I16, 2 * WIDE, 1))


def _add_whole_pairs(b: Any, total: Any, x: Any, y: Any) -> Any:
    whole = _of(_I32, WIDE)
    x, y = (b.bitcast(pairs, _of(_I16, 2 * WIDE)) for pairs in (x, y))
    if X86:
        name = "llvm.x86.avx512.pmaddw.d.512" if WIDE == 16 else "llvm.x86.avx2.pmadd.wd"
        products = _call(b, name, whole, x, y)
    else:
        each = b.mul(*(b.sext(pairs, _of(_I32, 2 * WIDE)) for pairs in (x, y)))
        products = b.add(*(_shuffle(b, each, each, list(range(i, 2 * WIDE, 2))) for i in (0, 1)))
    return b.bitcast(b.add(b.bitcast(total, whole), products), total.type)


def _store_shorts(b: Any, address: Any, x: Any) -> Any:
    shorts = b.trunc(b.fptosi(x, _of(_I32, WIDE)), _of(_I16, WIDE))
    b.store(shorts, b.inttoptr(address, shorts.type.as_pointer()), align=1)
    return address


def _opaque(b: Any, x: Any) -> Any:
    """x, through an empty instruction, so that the optimiser knows nothing about it."""
    return b.asm(ir.FunctionType(_I64, [_I64]), "", "=r,0", [x], side_effect=False)


def _store_word(b: Any, address: Any, value: Any) -> Any:
    b.store(value, b.inttoptr(address, _I64.as_pointer()))
    return address


def _call_at(b: Any, address: Any, args: Any) -> Any:
    kind = ir.FunctionType(ir.VoidType(), [_I64] * 3)
    b.call(b.inttoptr(address, kind.as_pointer()), cgutils.unpack_tuple(b, args))
    return address


def _splat(b: Any, x: Any, lanes: int = LANES) -> Any:
    first = b.insert_element(ir.Constant(_of(x.type, LANES), None), x, _I32(0))
    return _shuffle(b, first, first, [0] * lanes)


_unary, _binary, _int = vec(vec), vec(vec, vec), types.int64
load, load_one, load_two = _load(LANES), _load(1), _load(2)  # (address, kind); repeated to fill
load_wide, fold = _load(WIDE), _operation(vec(wide), _fold)  # fold keeps the sum of the lanes
fold_larger = _operation(vec(wide), _fold_larger)
all_below = _operation(types.boolean(wide, types.float32), _all_below)
for_four_queries = _operation(wide(_int), _for_four_queries)
unfold = _operation(wide(vec), lambda b, x: _shuffle(b, x, x, [i % LANES for i in range(WIDE)]))
# These touch only the first `count` numbers, a positive multiple of eight.
load_upto = _load(WIDE, counted=True)  # (address, kind, count)
low_levels, high_levels = _levels(high=False), _levels(high=True)  # (address, count)
store_upto = _operation(_int(_int, wide, _int), _store_upto)  # (address, x, count), as fp32
evens, odds = (_operation(wide(_int), f) for f in (_evens, _odds))  # of bf16, for less than a load
add_pairs = _operation(wide(wide, wide, wide), _add_pairs)  # each lane of x and y holds two bf16
splat_wide = _operation(wide(types.float32), lambda b, x: _splat(b, x, WIDE))
spread = _operation(  # the fp32 at an address, in every lane
    wide(_int), lambda b, at: _splat(b, b.load(b.inttoptr(at, _F.as_pointer())), WIDE)
)
store, store_one, store_two, store_three = map(
    _store, (LANES, 1, 2, 3)
)  # (address, kind, x), from lane 0 on
word = _operation(_int(_int), lambda b, at: b.load(b.inttoptr(at, _I64.as_pointer()), align=1))
store_wide = _store(WIDE)
store_word = _operation(_int(_int, _int), _store_word)
swap_pairs = _operation(_unary, lambda b, x: _shuffle(b, x, x, [i ^ 1 for i in range(LANES)]))
upper_half = _operation(_unary, lambda b, x: _shuffle(b, x, x, [4, 5, 6, 7] * 2))
even_lanes = _operation(_binary, lambda b, x, y: _shuffle(b, x, y, list(range(0, 16, 2))))
odd_lanes = _operation(_binary, lambda b, x, y: _shuffle(b, x, y, list(range(1, 16, 2))))
call = _operation(_int(_int, types.UniTuple(_int, 3)), _call_at)  # a C function, by address
opaque = _operation(_int(_int), _opaque)
prefetch = _operation(_int(_int), _prefetch)
prefetch_far = _operation(_int(_int), lambda b, at: _prefetch(b, at, 2))  # to the second cache
atomic_add, atomic_max = _atomic("add"), _atomic("max")  # (address, value); they give the old word
atomic_word = _operation(
    _int(_int), lambda b, at: b.load_atomic(b.inttoptr(at, _I64.as_pointer()), "acquire", 8)
)
pause = _operation(_int(_int), _pause)  # inside a loop that waits for another thread
# For 8-bit weights. A lane holds two 16-bit whole numbers, or a 32-bit sum of their products.
byte_pairs = _operation(wide(_int), _byte_pairs)
add_whole_pairs = _operation(wide(wide, wide, wide), _add_whole_pairs)
# For 8-bit and 4-bit keys: (address, count). A 4-bit level ends in a half, so it is doubled.
whole_bytes = _whole_levels(lambda b, x: x)
twice_low_levels, twice_high_levels = _whole_levels(_twice_low), _whole_levels(_twice_high)
store_shorts = _operation(_int(_int, wide), _store_shorts)
from_whole = _operation(wide(wide), lambda b, x: b.sitofp(b.bitcast(x, _of(_I32, WIDE)), x.type))
splat = _operation(vec(types.float32), _splat)
lane = _operation(types.float32(vec, _int), lambda b, x, i: b.extract_element(x, i))
with_lane = _operation(vec(vec, _int, types.float32), lambda b, x, i, y: b.insert_element(x, y, i))
sums = _operation(vec(types.UniTuple(vec, LANES)), _sums)  # lane i: the sum of vector i
wide_sums = _operation(vec(types.UniTuple(wide, LANES)), _sums)
whole_sums = _operation(vec(types.UniTuple(wide, LANES)), _whole_sums)  # of 32-bit sums, as fp32
transposed = _operation(types.UniTuple(vec, WIDE)(types.UniTuple(wide, LANES)), _transposed)
two_to = _lanewise(_two_to)  # 2 ** x for whole x from -126 to 127; 0 at -127
rint = _lanewise(lambda b, x: _call(b, f"llvm.rint.v{x.type.count}f32", x.type, x))
sqrt = _lanewise(lambda b, x: _call(b, f"llvm.sqrt.v{x.type.count}f32", x.type, x))
larger = _lanewise(lambda b, x, y: b.select(b.fcmp_ordered("<", x, y), y, x), 2)
smaller = _lanewise(lambda b, x, y: b.select(b.fcmp_ordered(">", x, y), y, x), 2)


def _arithmetic(function: Any, name: str) -> None:
    # "contract" lets a multiply and an add become one instruction.
    emit = _lanewise(lambda b, x, y: getattr(b, name)(x, y, flags=["contract"]), 2)
    overload(function)(lambda x, y: (lambda x, y: emit(x, y)) if {x, y} & {vec, wide} else None)


for _name, _function in [("fadd", "add"), ("fsub", "sub"), ("fmul", "mul"), ("fdiv", "truediv")]:
    _arithmetic(getattr(operator, _function), _name)
