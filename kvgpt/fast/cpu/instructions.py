"""How a recorded step is written down for the kernels.

A program is an int64 array (instructions, 1 + OPERANDS, 6). An instruction's first row holds
its opcode and sizes; the others describe its operands, the output first.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

import numba

from kvgpt.fast.cpu.simd import (
    F32,
    I8,
    word,
)

COPY, ADD, SUB, MUL, DIV, MAX, MIN = range(7)  # number by number
ABS, ROUND, SILU, GELU, SIGMOID, EXP = range(7, 13)
ROW_MAX, RMS_NORM, LAYER_NORM, PUT, GET, UNZIP = range(13, 19)  # row by row
BMM, LINEAR, ATTEND, MERGE, ATTEND_PROMPT, BIAS, PACK = range(19, 26)  # products, and attention
TO_SHORTS, TO_COLUMNS, BY_COLUMNS = range(26, 29)
OPERANDS = 12
ROW = 6 * 8  # bytes
INSTRUCTION = (1 + OPERANDS) * ROW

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
    return 4 if kind == F32 else 1 if kind >= I8 else 2
