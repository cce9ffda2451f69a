"""Speed up the training loss, where that pays and its gradients agree with the plain ones.

plain      model.py as it is, through PyTorch
fused      on a GPU, with a causal mask left to flash attention or its like
compiled   with the blocks and the loss compiled too
"""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from kvgpt.common.console import note
from kvgpt.common.device import clock
from kvgpt.fast import gpu
from kvgpt.fast.calls import attention_call
from kvgpt.fast.gpu.fused import backends
from kvgpt.fast.gpu.steer import steering
from kvgpt.fast.paths import FUSED, PLAIN, SECONDS_TO_COMPILE, Paths
from kvgpt.model import GPT
from kvgpt.options import TrainOptions
from kvgpt.training.loss import Loss, TokenLoss
from kvgpt.training.memory import TrainingMemory
from kvgpt.training.metrics import flops_per_token

Gradients = tuple[Tensor, list[Tensor]]  # a loss, and its gradient for each weight of the blocks
COMPILED = "compiled"
CPU_FLOPS_THAT_PAY = 3e13  # several minutes of training, against half a minute of compiling
TRIAL_TOKENS = 256  # of each row, when the fused path is compared with one that builds masks
SHARE_SAVED_ON_A_GPU = 0.25  # of a pass's time, roughly, by compiling


class _MaskWatcher(TorchFunctionMode):
    """Sees whether every attention mask is the plain causal one, which has a faster kernel."""

    causal = True

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if found := attention_call(func, args, kwargs):
            q, k, _, mask, _ = found
            at = torch.arange(q.shape[2], device=q.device) % k.shape[2]
            rule = at[:, None] >= torch.arange(k.shape[2], device=q.device)
            # A mask with a row per sequence may depend on the text, so it is left alone.
            self.causal &= (
                mask.dtype == torch.bool and len(mask) == 1 and bool((mask == rule).all())
            )
        return func(*args, **kwargs)


def _fused(loss: Loss) -> Loss:
    fast = copy.copy(loss)
    fast.kernels = partial(steering, "causal")
    return fast


def _all_at_once(token_loss: TokenLoss, model: GPT, features: Tensor, targets: Tensor) -> Tensor:
    return token_loss(model, features.flatten(0, 1), targets.flatten(0, 1))


def _compiled(loss: Loss, batch: Tensor) -> Loss:
    from kvgpt.fast import compiler

    with torch.no_grad(), _MaskWatcher() as masks:
        loss.model.features(batch[:2, :-1])
    masked = compiler.use_masked_kernel if batch.is_cuda else None
    rewrite = compiler.use_causal_kernel if masks.causal else masked
    fast = copy.copy(loss)
    fast._modules = {"model": compiler.compile_blocks(loss.model, rewrite)}
    # Compiled code widens the logits as it reads them, so it needs no chunks.
    fast.mean_over_tokens = compiler.compile_function(_all_at_once)
    if batch.is_cuda:
        fast.kernels = partial(backends, fixed_shapes=True)
    return fast


def _gradients(loss: Loss, batch: Tensor) -> Gradients:
    value = loss.forward(batch)
    (value * 1024).backward()  # scaled, as small gradients vanish in float16
    found = [w.grad for w in loss.model.blocks.parameters() if w.grad is not None]
    loss.zero_grad()
    return value.detach(), found


def _distance(found: Gradients, expected: Gradients, dropout: bool) -> Tensor:
    """Between two runs' losses and gradients, as a share of their size."""
    loss_gap = (found[0] - expected[0]).abs() / expected[0]
    if dropout:  # the runs draw other random numbers, so only a gross difference counts
        return loss_gap.where(~(loss_gap <= 0.05), 0)
    torch._foreach_sub_(found[1], expected[1])
    error, size = map(torch.nn.utils.get_total_norm, (found[1], expected[1]))
    return torch.maximum(loss_gap, error / size.clamp(min=1e-30))


@contextmanager
def _no_zeros(loss: Loss) -> Iterator[None]:
    """A new model's zeros would hide any disagreement, so they are noise for a while."""
    zeros = [weight.data for weight in loss.parameters() if not weight.any()]
    for weight in zeros:
        weight.normal_(std=0.02)
    try:
        yield
    finally:
        for weight in zeros:
            weight.zero_()


def compiling_pays(loss: Loss, batch: Tensor, passes: float, flops: float) -> bool:
    """For a run of this many passes like `batch`, and this many operations in all."""
    if not batch.is_cuda:  # by a fixed rule, so that a resumed run repeats an unbroken one
        return batch.is_cpu and flops > CPU_FLOPS_THAT_PAY
    seconds = []
    for _ in range(3):  # the first also starts the GPU's libraries
        start = clock(batch.device)
        _gradients(loss, batch)
        seconds.append(clock(batch.device) - start)
    pays = SHARE_SAVED_ON_A_GPU * min(seconds) * passes > SECONDS_TO_COMPILE
    return pays and not gpu.triton_problem()


def speed_up(loss: Loss, batch: Tensor, path: str, otherwise: str = PLAIN) -> Loss | None:
    """`loss` on this path, or None if that fails or gives other gradients."""
    paths = Paths(loss.model, [path, otherwise], dtype=loss.dtype)
    distance = partial(_distance, dropout=bool(loss.model.config.dropout))
    with _no_zeros(loss), paths.trial(lambda: _gradients(loss, batch), distance) as compare:
        fast = _compiled(loss, batch) if path == COMPILED else _fused(loss)
        compare(_gradients(fast, batch))
    loss.zero_grad()
    return fast if paths.path == path else None


class Choice(NamedTuple):
    loss: Loss
    path: str
    micro_batch: int
    estimated_bytes: int


def choose_path(
    loss: Loss, batch: Tensor, options: TrainOptions, memory: TrainingMemory, steps: int, done: int
) -> Choice:
    """How to train on batches like this one, which is one process's share of a step."""
    rows, device, path = len(batch), memory.device, PLAIN
    if device.type == "cuda":
        sample = batch[:2, : TRIAL_TOKENS + 1].to(device)
        if options.compile is not False and (fused := speed_up(loss, sample, FUSED)):
            loss, path = fused, FUSED
        memory = memory.corrected(loss, batch)

    compile = False if loss.chats else options.compile
    if compile is None:
        part = batch[: memory.micro_batch(rows, compiled=False)].to(device)
        passes = (steps - done) * rows / len(part)
        tokens = steps * options.batch_size * memory.context
        flops = tokens * flops_per_token(loss.model, memory.context)
        compile = compiling_pays(loss, part, passes, flops)
    micro_batch = memory.micro_batch(rows, compile)
    if compile:
        note("compiling the training step")
        if compiled := speed_up(loss, batch[:micro_batch].to(device), COMPILED, path):
            loss, path = compiled, COMPILED
    return Choice(loss, path, micro_batch, memory.peak(micro_batch, path == COMPILED))
