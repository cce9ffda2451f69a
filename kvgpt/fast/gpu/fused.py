"""Attention on PyTorch's own fused CUDA kernels, in the shapes that each of them can take.

Queries come stacked by group, as model.py's `attend` leaves them: (B, KV, G * T, D).
"""

import functools
from contextlib import AbstractContextManager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from kvgpt.common.device import is_native
from kvgpt.fast.gpu import multiprocessors
from kvgpt.fast.masks import additive
from kvgpt.fast.sharing import SharedResults

aten = torch.ops.aten
ALIGNMENT = 8  # with any other head width, PyTorch falls back to unfused attention
FROM_BOTTOM_RIGHT = 2  # the efficient kernel's causal mask for queries that are the last keys
SHORTEST_SPLIT = 128  # keys
HIDDEN = -30_000.0  # a score that gets no weight. Unlike -inf, a whole split may have it.


def backends(fixed_shapes: bool = False) -> AbstractContextManager[Any]:
    """cuDNN's attention is the fastest on an H100, but it plans afresh for every new length."""
    allowed = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    if fixed_shapes and _cudnn_works():
        allowed.append(SDPBackend.CUDNN_ATTENTION)
    return sdpa_kernel(allowed)


@functools.cache
def _cudnn_works() -> bool:
    """PyTorch chooses cuDNN without checking that the library can start."""
    x = torch.zeros(1, 1, 64, 64, device="cuda", dtype=torch.float16)
    try:
        F.scaled_dot_product_attention(x, x, x, is_causal=True)
    except RuntimeError:
        return False
    return True


def has_fused_kernels(x: Tensor) -> bool:
    """There are none on an Apple GPU, and none for bf16 on a card that only emulates it."""
    return x.is_cuda and is_native(x.device, x.dtype)


def _aligned(
    q: Tensor, k: Tensor, v: Tensor, scale: float | None
) -> tuple[Tensor, Tensor, Tensor, float]:
    """Padded with zeros, which change no score. The scale stays that of the true width."""
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    kind = q.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else q.dtype

    def pad(x: Tensor) -> Tensor:
        missing = -x.shape[-1] % ALIGNMENT
        return F.pad(x.to(dtype), (0, missing)) if missing else x.to(dtype)

    keys = pad(k)
    return pad(q), keys, keys if v is k else pad(v), scale


def masked_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float | None) -> Tensor:
    width = v.shape[-1]
    q, k, v, scale = _aligned(q, k, v, scale)
    return F.scaled_dot_product_attention(q, k, v, mask, scale=scale)[..., :width]


def has_flash(heads: Tensor, k: Tensor, v: Tensor) -> bool:
    """Flash attention needs 16 bits and sm_80, and Windows builds of PyTorch may lack it."""
    question = torch.backends.cuda.SDPAParams(heads, k, v, None, 0.0, False, True)
    return not heads.is_cuda or torch.backends.cuda.can_use_flash_attention(question)


def causal_attention(
    q: Tensor, k: Tensor, v: Tensor, scale: float | None = None, T: int | None = None
) -> Tensor:
    """With no mask: the T queries are the last T keys' (by default all), and none sees ahead."""
    (B, KV, S, _), shape = k.shape, (*q.shape[:3], v.shape[-1])
    T = T or S
    q, k, v, scale = _aligned(q, k, v, scale)
    heads = q.reshape(B, -1, T, q.shape[-1])  # unstacked again: (B, H, T, D)
    flash = has_flash(heads, k, v)
    if not flash:
        # The efficient kernel knows nothing of groups. So it gets a batch of G rows, which are
        # views of the same keys. (As G heads, they would make torch 2.11 write out of bounds.)
        heads = heads.reshape(B * KV, -1, *heads.shape[2:]).transpose(0, 1)
        k, v = (x.flatten(0, 1).expand(len(heads), -1, -1, -1) for x in (k, v))
    if T == S:
        y = F.scaled_dot_product_attention(
            heads, k, v, is_causal=True, scale=scale, enable_gqa=flash
        )
    elif flash:  # unlike the public function, the kernel aligns its mask with the last key
        y = aten._scaled_dot_product_flash_attention(heads, k, v, is_causal=True, scale=scale)[0]
    else:
        heads, k, v = (x.transpose(1, 2) for x in (heads, k, v))
        unused = [None] * 5  # a bias, and the lengths of ragged rows
        y = aten._efficient_attention_forward(
            heads, k, v, *unused, 0.0, FROM_BOTTOM_RIGHT, scale=scale
        )[0].transpose(1, 2)
    y = y if flash else y.transpose(0, 1)
    return y[..., : shape[-1]].reshape(shape)


def count_splits(heads: int, S: int, device: torch.device) -> int:
    """Enough to fill the chip. Of the counts near that, the one that divides S most evenly."""
    most = min(4 * multiprocessors(device) // heads, S // SHORTEST_SPLIT)
    return min(range(most, most // 2, -1), key=lambda splits: S % splits, default=1)


def _split_bias(mask: Tensor, shape: tuple[int, ...], splits: int, dtype: torch.dtype) -> Tensor:
    """A mask for `shape`, (B, KV, G, S), as numbers to add: (B * KV, splits, G, keys)."""
    B, KV, G, S = shape
    step, size = S // splits, S // splits + S % splits
    bias = additive(mask.expand(shape)).clamp(min=HIDDEN).unfold(3, size, step).transpose(2, 3)
    padded = bias.new_empty(B, KV, *bias.shape[2:4], size + -size % ALIGNMENT, dtype=dtype)
    padded[..., :size] = bias
    padded[:, :, :-1, :, step:] = HIDDEN  # where splits overlap, the later one has the keys
    return padded.flatten(0, 1)[..., :size].expand(-1, -1, G, -1)


def split_attention(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor, scale: float | None, shared: SharedResults
) -> Tensor:
    """Split-K for a decode step, where there is no Triton.

    PyTorch gives each KV head of each row one thread block, so one row of MQA would use one of
    the chip's many multiprocessors. Here each split of the keys passes for a head of its own.
    """
    (B, KV, G, _), (S, width) = q.shape, v.shape[2:]
    splits = count_splits(B * KV, S, q.device)
    if splits == 1 or not has_fused_kernels(q):
        return masked_attention(q, k, v, mask, scale)
    q, k, v, scale = _aligned(q, k, v, scale)
    bias = shared.once(_split_bias, (mask, (B, KV, G, S), splits, q.dtype))
    q = q.flatten(0, 1)[:, None].expand(-1, splits, -1, -1)
    k, v = (x.flatten(0, 1).unfold(1, bias.shape[-1], S // splits).mT for x in (k, v))
    y, log_sums, *_ = aten._scaled_dot_product_efficient_attention(q, k, v, bias, True, scale=scale)
    # Each split's average counts for as much as its share of the softmax's denominator.
    shares = log_sums[:, :, :G, None].softmax(dim=1)
    joined: Tensor = (y[..., :width] * shares).sum(dim=1).to(q.dtype)
    return joined.reshape(B, KV, G, width)
