"""Weights in 8 bits: each row of a matrix is whole numbers up to 127, and one scale.

model.py sees an ordinary weight. A product or a look-up reads the whole numbers, and anything else
gets a passing copy in the model's dtype.
"""

from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kvgpt.common.deferred import Deferred
from kvgpt.model import GPT

ALIGNMENT = 32  # rows are padded with zeros to a multiple of this, which kernels take at once
FEW_ROWS = 16
READ_ONLY = "8-bit weights cannot be changed: load the model without them"
ROWS_AT_ONCE = 1024  # that are widened for PyTorch's products on a CPU


class Int8Weight(Deferred):
    padded: Tensor  # (rows, a multiple of ALIGNMENT), int8
    scales: Tensor  # (rows,), fp32

    @classmethod
    def holding(cls, padded: Tensor, scales: Tensor, width: int, dtype: torch.dtype) -> Self:
        def expand() -> Tensor:
            return (padded[:, :width] * scales[:, None]).to(dtype)

        self = cls.of(expand, (len(padded), width), dtype, padded.device)
        self.padded, self.scales = padded, scales
        return self

    @property
    def numbers(self) -> Tensor:
        return self.padded[:, : self.shape[1]]

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        return self.padded.nbytes + self.scales.nbytes

    def made_real(self) -> Tensor:
        return self.compute()  # to keep it would undo the saving

    def __deepcopy__(self, memo: Any) -> Self:
        return self.holding(self.padded.clone(), self.scales.clone(), self.shape[1], self.dtype)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if call := int8_product(func, args, kwargs):
                return plain_product(*call)
            if func is F.embedding and isinstance(weight := args[1], Int8Weight):
                scales = F.embedding(args[0], weight.scales[:, None])
                return (F.embedding(args[0], weight.numbers) * scales).to(weight.dtype)
            if func is Tensor.__setitem__ and isinstance(args[0], Int8Weight):
                raise TypeError(READ_ONLY)
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func._schema.is_mutable and isinstance(args[0], Int8Weight):
            raise TypeError(READ_ONLY)
        return super().__torch_dispatch__(func, types, args, kwargs)


def int8_product(func: Any, args: Any, kwargs: Any) -> tuple[Tensor, Int8Weight, Any] | None:
    """(x, weight, bias), if this call multiplies by an 8-bit weight."""
    if func is not F.linear:
        return None
    given = dict(zip(("input", "weight", "bias"), args, strict=False)) | kwargs
    if not isinstance(given["weight"], Int8Weight):
        return None
    return given["input"], given["weight"], given.get("bias")


def plain_product(
    x: Tensor, weight: Int8Weight, bias: Tensor | None, linear: Any = F.linear
) -> Any:
    """Through PyTorch. On a CPU, few rows are widened at a time, so that they stay in its cache."""
    K, rows = x.shape[-1], x.shape[:-1].numel()
    is_whole = K == weight.padded.shape[1] == weight.shape[1] and not x.requires_grad
    if x.is_cpu and x.dtype == torch.bfloat16 and rows <= FEW_ROWS and is_whole:
        # PyTorch has a kernel for this case. It needs aligned rows, which a clone has.
        operands = x.reshape(rows, K).clone(), weight.padded, weight.scales.bfloat16()
        y = torch._weight_int8pack_mm(*operands).view(*x.shape[:-1], -1)
        return y if bias is None else y + bias
    step = ROWS_AT_ONCE if x.is_cpu else 16 * ROWS_AT_ONCE
    pairs = zip(weight.numbers.split(step), weight.scales[:, None].split(step), strict=True)
    parts = [linear(x, some.to(x.dtype).mul_(scales.to(x.dtype))) for some, scales in pairs]
    y = parts[0] if len(parts) == 1 else torch.cat(parts, dim=-1)
    return y if bias is None else y + bias


def padded_width(width: int) -> int:
    return -(-width // ALIGNMENT) * ALIGNMENT


def quantise(parts: list[Tensor], padded: Tensor, dtype: torch.dtype) -> Int8Weight:
    """Round a matrix, which is these parts stacked, into `padded`."""
    chunks = [chunk for part in parts for chunk in part.split(ROWS_AT_ONCE)]
    width, scales = chunks[0].shape[1], []
    for chunk, target in zip(chunks, padded.zero_().split([len(x) for x in chunks]), strict=True):
        rows = chunk.to(padded.device, torch.float32)
        # bf16 holds these scales exactly, so every path multiplies by the same numbers.
        scale = (rows.abs().amax(dim=1) / 127).clamp(min=1e-30).bfloat16().float()
        target[:, :width] = (rows / scale[:, None]).round_().clamp_(-127, 127)
        scales.append(scale)
    room_to_overread = padded.new_zeros(ALIGNMENT, dtype=torch.float32)
    return Int8Weight.holding(
        padded, torch.cat([*scales, room_to_overread])[: len(padded)], width, dtype
    )


def matrices(model: GPT) -> list[str]:
    """The names of the weights that go into 8 bits."""
    wanted = (nn.Linear, nn.Embedding)
    return [f"{name}.weight" for name, x in model.named_modules() if isinstance(x, wanted)]


def has_int8_weights(model: GPT) -> bool:
    return isinstance(model.embed.weight, Int8Weight)
