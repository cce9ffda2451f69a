"""Steer plain model.py away from PyTorch's slow kernels. The results stay the same."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.overrides import TorchFunctionMode

from kvgpt.device import is_native
from kvgpt.model import GPT

PRODUCTS = {F.linear, F.scaled_dot_product_attention, torch.einsum, torch.matmul, Tensor.matmul}


class _Widen(TorchFunctionMode):
    """16-bit storage with fp32 arithmetic, for CPUs that only emulate 16-bit products."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def narrow(x: object) -> bool:
            return isinstance(x, Tensor) and x.dtype == self.dtype

        # One row times a matrix is the case that PyTorch already does well.
        if func not in PRODUCTS or (func is F.linear and args[0].numel() == args[0].shape[-1]):
            return func(*args, **kwargs or {})
        out = func(
            *(x.float() if narrow(x) else x for x in args),
            **{key: x.float() if narrow(x) else x for key, x in (kwargs or {}).items()},
        )
        return out.to(self.dtype) if any(map(narrow, args)) else out


def good_kernels(model: GPT) -> AbstractContextManager[Any]:
    weight = model.embed.weight
    if weight.is_cuda:  # not cuDNN's attention, which plans afresh for every new length
        return sdpa_kernel(
            [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
        )
    emulated = weight.device.type == "cpu" and not is_native(weight.device, weight.dtype)
    return _Widen(weight.dtype) if emulated else nullcontext()
