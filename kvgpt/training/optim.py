"""Muon or AdamW for the matrices inside the blocks, AdamW for the rest, and the schedule.

The AdamW is torch's, through its functional form. Making any `torch.optim.Optimizer` imports the
compiler, which takes 1.2 s of a 6 s run. And torch's Muon works on one matrix at a time in bf16,
which most CPUs emulate very slowly.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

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


def block_matrices(model: GPT) -> list[nn.Parameter]:
    return [weight for weight in model.blocks.parameters() if weight.ndim >= 2]


class Optimizer:
    """It has as much of a `torch.optim.Optimizer` as train.py and torch's GradScaler use."""

    def __init__(
        self,
        model: GPT,
        options: TrainOptions,
        dtype: torch.dtype,
        saved: dict[str, Tensor] | None = None,
    ) -> None:
        self.options = options
        self.lr_multiplier = 1.0  # the schedule's
        self.muon_dtype = torch.bfloat16 if dtype == torch.bfloat16 else torch.float32
        self.weights = list(model.parameters())
        self.param_groups = [{"params": self.weights}]

        # What a checkpoint stores: running means of the gradients, and of their squares.
        self.state = {"steps": torch.zeros((), device=model.embed.weight.device)}
        self.adam: dict[str, Tensor] = {}
        self.adam_matrices: dict[str, Tensor] = {}  # only matrices have weight decay
        self.muon: dict[torch.Size, dict[str, Tensor]] = defaultdict(dict)  # batched by shape
        matrices = set(block_matrices(model))
        for name, weight in model.named_parameters():
            self.state[f"mean.{name}"] = torch.zeros_like(weight)
            if weight in matrices and options.optimizer != "adamw":
                self.muon[weight.shape][name] = weight
            else:
                (self.adam_matrices if weight in matrices else self.adam)[name] = weight
                self.state[f"square.{name}"] = torch.zeros_like(weight)
        if saved:
            for name, value in self.state.items():
                value.copy_(saved[name])

    @torch.no_grad()
    def step(self) -> None:
        for shape, group in self.muon.items():
            self.muon_step(shape, group)
        self.adam_step(self.adam_matrices, self.options.weight_decay)
        self.adam_step(self.adam, weight_decay=0.0)
        self.state["steps"] += 1

    def zero_grad(self) -> None:
        for weight in self.weights:
            weight.grad = None

    def with_gradients(
        self, group: dict[str, Tensor]
    ) -> tuple[list[str], list[Tensor], list[Tensor]]:
        """The names, weights and gradients of those that have one."""
        grads = {name: weight.grad for name, weight in group.items() if weight.grad is not None}
        return list(grads), [group[name] for name in grads], list(grads.values())

    def muon_step(self, shape: torch.Size, group: dict[str, Tensor]) -> None:
        names, weights, grads = self.with_gradients(group)
        if not names:
            return
        means = [self.state[f"mean.{name}"] for name in names]
        torch._foreach_lerp_(means, grads, 1 - MOMENTUM)
        torch._foreach_lerp_(grads, means, MOMENTUM)  # Nesterov's momentum looks one step ahead
        stacked = torch.stack(grads).flatten(0, -3).to(self.muon_dtype)
        updates = orthogonalize(stacked).float().contiguous().view(-1, *shape).unbind()

        lr = (self.options.muon_lr or 0.0) * self.lr_multiplier
        tallness = max(1, shape[-2] / shape[-1])
        torch._foreach_mul_(weights, 1 - lr * self.options.weight_decay)
        torch._foreach_add_(weights, updates, alpha=-lr * tallness**0.5)

    def adam_step(self, group: dict[str, Tensor], weight_decay: float) -> None:
        names, weights, grads = self.with_gradients(group)
        if not names:
            return
        adamw(
            weights,
            grads,
            exp_avgs=[self.state[f"mean.{name}"] for name in names],
            exp_avg_sqs=[self.state[f"square.{name}"] for name in names],
            max_exp_avg_sqs=[],
            state_steps=list(self.state["steps"].repeat(len(names))),  # it adds one to each
            fused=True,
            amsgrad=False,
            beta1=ADAM_BETAS[0],
            beta2=ADAM_BETAS[1],
            lr=(self.options.adam_lr or 0.0) * self.lr_multiplier,
            weight_decay=weight_decay,
            eps=1e-10,
            maximize=False,
        )


def new_scaler(
    device: torch.device, dtype: torch.dtype, saved: dict[str, Tensor] | None = None
) -> Any:
    """torch's GradScaler, for float16. It halves its scale at an overflow, and skips that step."""
    scaler = torch.amp.GradScaler(
        device.type, 2.0**14, growth_interval=1000, enabled=dtype == torch.float16
    )
    if saved and scaler.is_enabled():
        stored = {
            "scale": float(saved["loss_scale"]),
            "_growth_tracker": int(saved.get("calm_steps", 0)),
        }
        scaler.load_state_dict(scaler.state_dict() | stored)
    return scaler


def scaler_state(scaler: Any) -> dict[str, Tensor]:
    state = scaler.state_dict()
    return {
        "loss_scale": torch.tensor(state.get("scale", 2.0**14)),
        "calm_steps": torch.tensor(state.get("_growth_tracker", 0)),
    }
