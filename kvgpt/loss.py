"""The training loss, computed without ever holding a large vocabulary's logits in fp32."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from kvgpt.fast.gpu.steer import steering
from kvgpt.model import GPT, GPTConfig


def rows_per_chunk(config: GPTConfig, device: torch.device) -> int:
    """How many tokens' logits to make at a time."""
    return max(64, 2 ** (24 if device.type == "cpu" else 27) // config.vocab_size)


class Loss(nn.Module):
    """The mean loss of a (B, T + 1) batch: against its next tokens, or a teacher's predictions."""

    def __init__(self, model: GPT, dtype: torch.dtype, teacher: GPT | None = None) -> None:
        super().__init__()
        self.model, self.dtype = model, dtype
        self.teachers = [teacher.eval().requires_grad_(False)] if teacher else []  # not a child
        # What the blocks run under. A fast path puts its own choice of kernels here.
        self.kernels: Callable[[], AbstractContextManager[object]] = nullcontext
        if model.embed.weight.is_cuda:
            self.kernels = partial(steering, "masked")
        self.fused: Callable[[Tensor, Tensor], Tensor] | None = None  # `score`, compiled

    def score(self, features: Tensor, targets: Tensor) -> Tensor:
        for teacher in self.teachers:  # the targets are then its features
            targets = teacher.logits(targets).float().softmax(-1)
        return F.cross_entropy(self.model.logits(features).float(), targets, reduction="sum")

    def autocast(self, device: torch.device) -> torch.autocast:
        return torch.autocast(device.type, self.dtype, enabled=self.dtype != torch.float32)

    def forward(self, batch: Tensor) -> Tensor:
        inputs, targets = batch[:, :-1], batch[:, 1:].flatten()
        with self.autocast(batch.device):
            with self.kernels():
                features = self.model.features(inputs).flatten(0, 1)
                for teacher in self.teachers:
                    targets = teacher.features(inputs).flatten(0, 1)
            rows = rows_per_chunk(self.model.config, batch.device)
            if self.fused or len(features) <= rows:  # compiled code widens logits as it reads them
                return (self.fused or self.score)(features, targets) / len(features)
            # Each chunk's logits are dropped, and made again for the backward pass.
            chunks = zip(features.split(rows), targets.split(rows), strict=True)
            losses = [checkpoint(self.score, x, y, use_reentrant=False) for x, y in chunks]
            return torch.stack(losses).sum() / len(features)
