"""Hand PyTorch's tensors to the kernels."""

import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import numba
import numpy as np
import torch
from torch import Tensor

from kvgpt.common.cores import most_threads
from kvgpt.fast.cpu import columns, simd
from kvgpt.fast.cpu import instructions as ops
from kvgpt.fast.cpu.prompt import scratch_size
from kvgpt.fast.cpu.replay import execute, run
from kvgpt.fast.cpu.team import PRODUCT_SHARES, counters_size
from kvgpt.fast.packed import Packed, plain_attention, tensors_in
from kvgpt.storage.int8_weights import Int8Weight, plain_product

KINDS = {
    torch.float32: simd.F32, torch.bfloat16: simd.BF16, torch.float16: simd.F16, torch.int8: simd.I8
}  # fmt: skip

THREADED_FROM = 100_000  # multiplications


class Instruction(NamedTuple):
    header: list[int]
    operands: list[Tensor | None]


# By opcode, the operands that a kernel takes to be fp32, and those that it takes to be indices.
FP32 = {
    ops.ATTEND: (0, 1, 2, 9, 10), ops.MERGE: (0, 1),
    ops.ATTEND_PROMPT: (1, 5, 8, 9), ops.BIAS: (0,), ops.PACK: (2,),
    ops.LINEAR: (3, 4), ops.TO_SHORTS: (2,), ops.BY_COLUMNS: (3, 4, 5),
}  # fmt: skip
INDICES = {ops.PUT: (3, 4), ops.GET: (3,), ops.ATTEND: (5, 8, 11)}
MAY_BE_4_BITS = {ops.ATTEND: (3, 6)}  # which are told by their dtype, uint8


def floats(*shape: Any) -> Tensor:
    """A buffer for the kernels, whatever PyTorch's defaults have been set to."""
    return torch.empty(*shape, dtype=torch.float32, device="cpu")


def number(value: float | None) -> Tensor | None:
    return None if value is None else floats(1).fill_(value)


def _require_readable(op: int, index: int, x: Tensor) -> None:
    """A kernel gets only an address. With the wrong kind of number there, it would overrun."""
    if index in INDICES.get(op, ()):
        right_kind = x.dtype == torch.int64
    elif x.dtype == torch.uint8:
        right_kind = index in MAY_BE_4_BITS.get(op, ())
    else:
        right_kind = x.dtype == torch.float32 if index in FP32.get(op, ()) else x.dtype in KINDS
    if not (right_kind and x.is_cpu and x.ndim <= 4 and x.data_ptr()):
        raise TypeError(f"kernel {op} cannot take {x.dtype} on {x.device} as operand {index}")


def encode(instructions: list[Instruction]) -> Callable[[], None]:
    program = np.zeros((len(instructions), 1 + ops.OPERANDS, 6), np.int64)
    for rows, (header, operands) in zip(program, instructions, strict=True):
        rows[0] = header
        for i, x in enumerate(operands, 1):
            if x is not None:
                _require_readable(header[0], i - 1, x)
                strides = [0] * (4 - x.ndim) + [s * x.itemsize for s in x.stride()]
                rows[i] = x.data_ptr(), KINDS.get(x.dtype, simd.I4), *strides
    most = thread_count() if program[:, 0, 1].any() else 1
    counters = np.zeros(counters_size(most), np.uint8)
    arguments = execute.address, program.ctypes.data, len(program), counters.ctypes.data

    def call() -> None:
        threads = min(most, torch.get_num_threads())  # fewer, while other programs are busy
        if threads > 1 and threads != getattr(_pool, "threads", 0):
            numba.set_num_threads(threads)
            _pool.threads = threads
        counters.fill(0)
        run(*arguments, threads)

    call.keep_alive = program, instructions  # type: ignore[attr-defined]
    return call


_pool = threading.local()  # Numba's thread count is each thread's own, and is slow to set


def thread_count() -> int:
    return int(min(most_threads(), numba.config.NUMBA_NUM_THREADS))


def simple(*tensors: Any) -> bool:
    return all(
        x.dtype in KINDS and x.is_cpu and x.ndim <= 4 and x.numel() for x in tensors_in(tensors)
    )


def fits_int8_kernel(x: Tensor, weight: Int8Weight) -> bool:
    return simple(x) and x.shape[-1] == weight.shape[1] and len(weight.padded) >= 8


def product_shares(M: int, N: int, K: int) -> int:
    """For each thread. 0 leaves a small product to the leader."""
    if M * N * K < THREADED_FROM:
        return 0
    return PRODUCT_SHARES


def pair_product(y: Tensor, pairs: Tensor, weight: Tensor, *scales: Tensor) -> list[Instruction]:
    """y = x weight^T. `pairs` is x, (M, K), in 16 bits."""
    (M, K), N = pairs.shape, len(weight)
    if not columns.suits(M, N):
        header = [ops.LINEAR, product_shares(M, N, K), 1, M, N, K]
        return [Instruction(header, [y, pairs, weight, *scales])]
    header = [ops.BY_COLUMNS, PRODUCT_SHARES, 1, M, N, K]
    turned = floats(M + -M % simd.WIDE, K // 2)
    scratch = [floats(thread_count() * PRODUCT_SHARES, 4 * K)] if scales else []
    return [
        Instruction([ops.TO_COLUMNS, int(M > 16), 1, 1, M, K // 2], [turned, pairs]),
        Instruction(header, [y, turned, weight, *scales, *scratch]),
    ]


def int8_instructions(y: Tensor, x: Tensor, weight: Int8Weight) -> list[Instruction]:
    """y = x weight^T. x is (M, K), as wide as the padded weights, with its numbers side by side."""
    M, K = x.shape
    shorts, scales = torch.empty(M, K, dtype=torch.float16, device="cpu"), floats(M)  # any 16 bits
    # A row's products are shared among this many 32-bit sums, and none of them may overflow.
    sums = 2 if columns.suits(M, len(weight.padded)) else simd.WIDE
    largest = min(32_767, 2**31 * sums // (128 * K))
    rounding = Instruction([ops.TO_SHORTS, int(M >= 8), 1, largest, M, K], [shorts, x, scales])
    return [rounding, *pair_product(y, shorts, weight.padded, weight.scales, scales)]


def multiply_by_int8(x: Tensor, weight: Int8Weight, bias: Tensor | None) -> Tensor:
    """F.linear: run at once, and not recorded."""
    if not fits_int8_kernel(x, weight):
        y: Tensor = plain_product(x, weight, bias)
        return y
    rows = x.reshape(-1, x.shape[-1])
    (M, K), (N, padded) = rows.shape, weight.padded.shape
    more_rows = -M % simd.WIDE if M > simd.WIDE else 0
    if more_rows or padded > K:
        rows = torch.nn.functional.pad(rows, (0, padded - K, 0, more_rows))
    y = x.new_empty(len(rows), N)
    encode(int8_instructions(y, rows.contiguous(), weight))()
    y = y[:M].view(*x.shape[:-1], N)
    return y if bias is None else y + bias


def attend_prompt(*args: Any, **kwargs: Any) -> Tensor:
    """scaled_dot_product_attention for many queries: run at once, and not recorded."""
    match [x.data if isinstance(x, Packed) else x for x in args]:
        case (q, k, v, Tensor() as mask) if (
            kwargs.keys() <= {"scale", "cap", "sink"}
            and simple(q, k, v)
            and (mask.dtype == torch.bool or simple(mask))
            and q.ndim == k.ndim == v.ndim == 4
            and k.shape == (*q.shape[:2], v.shape[2], q.shape[3])
            and v.shape[:2] == q.shape[:2]
        ):
            (B, KV, R, D), (S, DV), scale = q.shape, v.shape[2:], kwargs.get("scale")
        case _:
            return plain_attention(*args, **kwargs)
    mask = (mask.view(torch.int8) if mask.dtype == torch.bool else mask).expand(B, KV, R, S)
    scaled = q.float() * (D**-0.5 if scale is None else scale)
    out: Tensor = q.new_empty(B, KV, R, DV)
    scratch = floats(thread_count(), scratch_size(D, DV)).zero_()
    header = [ops.ATTEND_PROMPT, 1, B * KV, R, S, D * 2**32 + DV]
    scales = [x.scales if isinstance(x, Packed) else None for x in args[1:3]]
    cap, sink = number(kwargs.get("cap")), kwargs.get("sink")
    sink = None if sink is None else sink.clamp(min=-1e30)
    encode([Instruction(header, [out, scaled, k, v, mask, scratch, *scales, cap, sink])])()
    return out


attend_prompt.takes_packed = True  # type: ignore[attr-defined]
