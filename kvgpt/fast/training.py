"""Compile the training loss, if it pays and if its gradients agree with the plain ones."""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from kvgpt.console import note
from kvgpt.errors import first_line
from kvgpt.loss import Loss

CPU_FLOPS_THAT_PAY = 3e13  # several minutes of training, against half a minute of compiling


class _MaskWatcher(TorchFunctionMode):
    """Sees whether every attention mask is the plain causal one, which has a faster kernel."""

    causal = True

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.scaled_dot_product_attention and len(args) > 3 and args[3] is not None:
            q, k, _, mask = args[:4]
            at = torch.arange(q.shape[2], device=q.device) % k.shape[2]
            rule = at[:, None] >= torch.arange(k.shape[2], device=q.device)
            # A mask with a row per sequence may depend on the text, so it is left alone.
            self.causal &= (
                mask.dtype == torch.bool and len(mask) == 1 and bool((mask == rule).all())
            )
        return func(*args, **kwargs or {})


def _gradients(loss: Loss, batch: Tensor) -> tuple[Tensor, Tensor]:
    value = loss.forward(batch)
    (value * 1024).backward()  # scaled, as small gradients vanish in float16
    found = torch.cat(
        [w.grad.flatten() for w in loss.model.blocks.parameters() if w.grad is not None]
    )
    loss.zero_grad()
    return value.detach(), found


def speed_up(loss: Loss, batch: Tensor, force: bool | None, flops: float) -> tuple[Loss, str]:
    """The loss to train with, and the name of its path."""
    pays = batch.is_cuda or (batch.is_cpu and flops > CPU_FLOPS_THAT_PAY)
    if not (pays if force is None else force):
        return loss, "plain"
    from kvgpt.fast.compiler import compile_blocks, compile_function, use_causal_kernel

    note("compiling the training step")
    # A new model's zeros would hide any disagreement, so they are noise during the comparison.
    zeros = [weight.data for weight in loss.parameters() if not weight.any()]
    for weight in zeros:
        weight.normal_(std=0.02)
    with _MaskWatcher() as masks:
        value, gradients = _gradients(loss, batch)
    try:
        fast = copy.copy(loss)
        fast._modules = {
            "model": compile_blocks(loss.model, use_causal_kernel if masks.causal else None)
        }
        fast.fused = compile_function(loss.score)
        fast_value, fast_gradients = _gradients(fast, batch)
        agree = (fast_value - value).abs() <= 0.05 * value
        if not loss.model.config.dropout:  # compiled code draws other random numbers
            tolerance = 1e-3 if loss.dtype == torch.float32 else 0.1
            agree &= (fast_gradients - gradients).norm() <= tolerance * gradients.norm()
        if not agree:
            raise ArithmeticError("its gradients differ from the plain path's")
    except Exception as failure:  # no compiler, or code that cannot be traced
        note(f"compiled training is not used: {first_line(failure)}. Running plain instead.")
        loss.zero_grad()
        return loss, "plain"
    finally:
        for weight in zeros:
            weight.zero_()
    return fast, "compiled"
