"""Run train.py's loss in 16 bits, without ever holding all of a large vocabulary's logits."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from kvgpt.data.replies import is_scored, plain
from kvgpt.evaluate import rows_per_chunk
from kvgpt.fast.gpu.steer import steering
from kvgpt.model import GPT

TokenLoss = Callable[[GPT, Tensor, Tensor], Tensor]  # of features and targets, a row for each token
MeanOverTokens = Callable[[TokenLoss, GPT, Tensor, Tensor], Tensor]
BatchLoss = Callable[[GPT, Tensor, MeanOverTokens], Tensor]


def in_chunks(token_loss: TokenLoss, model: GPT, features: Tensor, targets: Tensor) -> Tensor:
    """Each chunk's logits are dropped, and made again for the backward pass."""
    features, targets = features.flatten(0, 1), targets.flatten(0, 1)
    rows = rows_per_chunk(model.config, features.device)
    if len(features) <= rows:
        return token_loss(model, features, targets)
    losses = [
        checkpoint(token_loss, model, some, their_targets, use_reentrant=False) * len(some)
        for some, their_targets in zip(features.split(rows), targets.split(rows), strict=True)
    ]
    return torch.stack(losses).sum() / len(features)


def distillation(teacher: GPT) -> BatchLoss:
    """A loss against the teacher's predictions, in place of the text's next tokens."""
    teacher.eval().requires_grad_(False)

    def token_loss(model: GPT, features: Tensor, teacher_features: Tensor) -> Tensor:
        predictions = teacher.logits(teacher_features).float().softmax(dim=-1)
        return F.cross_entropy(model.logits(features).float(), predictions)

    def batch_loss(model: GPT, batch: Tensor, mean_over_tokens: MeanOverTokens) -> Tensor:
        inputs = batch[:, :-1]
        return mean_over_tokens(token_loss, model, model.features(inputs), teacher.features(inputs))

    return batch_loss


class Loss(nn.Module):
    """Call it with a batch. It is a module, so that several processes can share its gradients."""

    def __init__(
        self,
        model: GPT,
        dtype: torch.dtype,
        batch_loss: BatchLoss,
        teacher: GPT | None = None,
        chats: bool = False,
    ) -> None:
        super().__init__()
        self.model, self.dtype, self.chats = model, dtype, chats
        self.batch_loss = distillation(teacher) if teacher else batch_loss
        # A fast path replaces these two.
        self.mean_over_tokens: MeanOverTokens = in_chunks
        self.kernels: Callable[[], AbstractContextManager[object]] = nullcontext
        if model.embed.weight.is_cuda:
            self.kernels = partial(steering, "masked")

    def autocast(self, device: torch.device) -> torch.autocast:
        return torch.autocast(device.type, self.dtype, enabled=self.dtype != torch.float32)

    def forward(self, batch: Tensor) -> Tensor:
        def over_replies(loss: TokenLoss, model: GPT, features: Tensor, targets: Tensor) -> Tensor:
            scored = is_scored(batch[:, 1:])
            return self.mean_over_tokens(loss, model, features[scored][None], targets[scored][None])

        with self.autocast(batch.device), self.kernels():
            if self.chats:
                return self.batch_loss(self.model, plain(batch), over_replies)
            return self.batch_loss(self.model, batch, self.mean_over_tokens)
