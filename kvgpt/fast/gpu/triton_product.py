"""A few rows times an 8-bit weight, which is read once and widened in registers."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from kvgpt.storage.int8_weights import Int8Weight

MOST_ROWS = 128  # beyond this, arithmetic is the limit, and cuBLAS on a widened copy does better


@triton.jit  # type: ignore[untyped-decorator]
def multiply(  # type: ignore[no-untyped-def]
    out, x, numbers, scales, M, N,
    K: tl.constexpr, PITCH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
):  # fmt: skip
    n = tl.program_id(0).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    m = tl.program_id(1).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(0, K, DEPTH):
        k = start + tl.arange(0, DEPTH)
        left = tl.load(x + m[:, None] * K + k, (m[:, None] < M) & (k < K), 0)
        right = tl.load(numbers + n * PITCH + k[:, None], (n < N) & (k[:, None] < PITCH), 0)
        widened = right.to(tl.float32).to(left.dtype)
        total = tl.dot(left, widened, total, input_precision="ieee")
    total *= tl.load(scales + n, n < N, 0)
    tl.store(out + m[:, None] * N + n, total.to(out.dtype.element_ty), (m[:, None] < M) & (n < N))


def product(x: Tensor, weight: Int8Weight, bias: Tensor | None) -> Tensor:
    (N, K), M = weight.shape, x.shape[:-1].numel()
    out = x.new_empty(*x.shape[:-1], N)
    rows = min(64, max(16, triton.next_power_of_2(M)))
    columns = 64 if N >= 16_384 else 16  # narrow tiles give a small matrix enough blocks
    depth = 64 if x.dtype == torch.float32 or rows > 16 else 256
    grid = triton.cdiv(N, columns), triton.cdiv(M, rows)
    sizes = M, N, K, weight.padded.stride(0), rows, columns, depth
    multiply[grid](out, x.contiguous(), weight.padded, weight.scales, *sizes, num_stages=3)
    return out if bias is None else out + bias
