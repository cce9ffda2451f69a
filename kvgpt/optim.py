"""Muon for the matrices inside the blocks, AdamW for the rest, and the schedule.

This is not a `torch.optim.Optimizer`: that class costs over a second of imports, and torch's
Muon works on one matrix at a time, in bf16, which most CPUs emulate very slowly.
"""

from collections import defaultdict

import torch
from torch import Tensor

from kvgpt.model import GPT
from kvgpt.options import TrainOptions

ADAM_BETAS = (0.8, 0.95)
MOMENTUM = 0.9
# Odd polynomials that, one after another, take singular values from 0.01 up to within 2% of 1.
# Each is the closest fit to 1 over what the last one leaves, with a margin for rounding.
NEWTON_SCHULZ = [
    (7.5738, -20.8914, 14.7576), (3.7331, -2.9046, 0.5937), (2.6672, -1.9188, 0.4200),
    (1.9522, -1.3083, 0.3621),
]  # fmt: skip


def schedule(step: int, steps: int, warmup: int | None, decay: float) -> float:
    """The learning rate's multiplier: up for `warmup` steps, down over the last `decay` share."""
    warmup = steps // 50 if warmup is None else warmup
    return min(1.0, (step + 1) / max(warmup, 1), (steps - step) / max(decay * steps, 1))


def orthogonalize(x: Tensor) -> Tensor:
    """Keep each matrix's directions, and bring all their strengths near 1. x is (n, rows, cols)."""
    if x.shape[1] > x.shape[2]:
        return orthogonalize(x.mT).mT
    x = x / (x.norm(dim=(1, 2), keepdim=True) + 1e-12)
    for a, b, c in NEWTON_SCHULZ:
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def uses_muon(name: str, weight: Tensor) -> bool:
    return name.startswith("blocks.") and weight.ndim >= 2


class Optimizer:
    def __init__(
        self, model: GPT, options: TrainOptions, dtype: torch.dtype,
        saved: dict[str, Tensor] | None = None,
    ) -> None:  # fmt: skip
        self.weight_decay = options.weight_decay
        self.muon_lr, self.adam_lr = options.muon_lr or 0.0, options.adam_lr or 0.0
        self.dtype = torch.bfloat16 if dtype == torch.bfloat16 else torch.float32
        self.scaled, device = dtype == torch.float16, model.embed.weight.device
        self.state = {"steps": torch.zeros((), device=device)}
        self.state["loss_scale"] = torch.tensor(2.0**14, device=device)
        self.adam: dict[str, Tensor] = {}
        self.muon: dict[torch.Size, dict[str, Tensor]] = defaultdict(dict)  # batched by shape
        for name, weight in model.named_parameters():
            self.state[f"mean.{name}"] = torch.zeros_like(weight)
            if uses_muon(name, weight):
                self.muon[weight.shape][name] = weight
            else:
                self.adam[name] = weight
                self.state[f"square.{name}"] = torch.zeros_like(weight)
        for name, value in (saved or {}).items():
            self.state[name].copy_(value)
        self.weights = list(model.parameters())

    def backward(self, loss: Tensor) -> None:
        """In float16 small gradients vanish, so the loss is scaled up first."""
        (loss * self.state["loss_scale"] if self.scaled else loss).backward()

    def _with_gradients(self, weights: dict[str, Tensor], kind: str) -> list[list[Tensor]]:
        rows = [(w, w.grad, self.state[f"{kind}.{name}"]) for name, w in weights.items()]
        return [list(column) for column in zip(*(r for r in rows if r[1] is not None), strict=True)]

    @torch.no_grad()
    def step(self, multiplier: float) -> None:
        """Clip the gradients, update the weights, and clear the gradients."""
        grads = [weight.grad for weight in self.weights if weight.grad is not None]
        if self.scaled:
            torch._foreach_div_(grads, self.state["loss_scale"])
        norm = torch.stack(torch._foreach_norm(grads)).norm()
        overflowed = self.scaled and not norm.isfinite()
        if self.scaled:  # halve the scale at an overflow; double it over a thousand calm steps
            self.state["loss_scale"] *= 0.5 if overflowed else 2**0.001
        if not overflowed:
            torch._foreach_div_(grads, norm.clamp(min=1))
            self._update(multiplier)
        for weight in self.weights:
            weight.grad = None

    def _update(self, multiplier: float) -> None:
        self.state["steps"] += 1
        lr = self.muon_lr * multiplier
        for shape, group in self.muon.items():
            if not (found := self._with_gradients(group, "mean")):
                continue
            weights, grads, means = found
            torch._foreach_lerp_(means, grads, 1 - MOMENTUM)
            torch._foreach_lerp_(grads, means, MOMENTUM)  # Nesterov: look one step ahead
            update = orthogonalize(torch.stack(grads).flatten(0, -3).to(self.dtype))
            updates = update.float().contiguous().view(-1, *shape).unbind()
            torch._foreach_mul_(weights, 1 - lr * self.weight_decay)
            torch._foreach_add_(weights, updates, alpha=-lr * max(1, shape[-2] / shape[-1]) ** 0.5)
        weights, grads, means = self._with_gradients(self.adam, "mean")
        squares = self._with_gradients(self.adam, "square")[2]
        torch._fused_adamw_(
            weights, grads, means, squares, [], [self.state["steps"]] * len(weights),
            lr=self.adam_lr * multiplier, beta1=ADAM_BETAS[0], beta2=ADAM_BETAS[1],
            weight_decay=0.0, eps=1e-10, amsgrad=False, maximize=False,
        )  # fmt: skip
