"""Go through a converted model layer by layer, steering each back to the original's results.

Each layer is fitted on what the converted layers before it really give, so it also makes up for
their errors.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kvgpt.console import progress
from kvgpt.model import GPT, Rotary

RIDGE = 0.03  # how firmly least squares holds on to the weights that it starts from
STEP_SIZE = 0.01  # of a weight matrix's typical number
STEP_TOKENS = 512


def _first_input(model: GPT, tokens: Tensor) -> Tensor:
    found = []

    def catch(_: Any, args: Any) -> None:
        found.append(args[0])
        raise StopIteration

    with model.blocks[0].register_forward_pre_hook(catch):
        try:
            model.features(tokens)
        except StopIteration:
            return found[0]  # type: ignore[no-any-return]
    raise AssertionError("the model never ran its first block")


def _descend(attn: Any, x: Tensor, target: Tensor, weight: Tensor, steps: int, *where: Any) -> None:
    """A few steps of Adam on one layer's attention, which is how the softmax gets a say."""
    weights = [attn.qkv.weight, attn.out.weight]
    sizes = [STEP_SIZE * float(w.square().mean().sqrt()) for w in weights]
    adam = torch.optim.Adam(
        [{"params": [w], "lr": 0.0} for w in weights], betas=(0.8, 0.95), fused=True
    )
    rows = max(1, STEP_TOKENS // x.shape[1])
    with torch.enable_grad():
        for step in range(steps):
            at = torch.arange(step * rows, (step + 1) * rows) % len(x)
            for group, size in zip(adam.param_groups, sizes, strict=True):
                group["lr"] = size * min((step + 1) / 3, 1) * (1 - step / steps)
                group["params"][0].requires_grad_()
            error = ((attn(x[at], *where) - target[at]) * weight[at]).square().mean()
            if error < 1e-9:  # already exact, and Adam would only magnify the rounding
                break
            error.backward()
            adam.step()
            adam.zero_grad()


def _solve_output(attn: Any, x: Tensor, target: Tensor, weight: Tensor, *where: Any) -> Tensor:
    """The output weights, by least squares. Returns the layer's output with them."""
    mixed = []
    with attn.out.register_forward_pre_hook(lambda _, args: mixed.append(args[0])):
        result = torch.cat([attn(rows, *where) for rows in x.split(4)])
    inputs = F.pad(torch.cat(mixed), (0, attn.out.bias is not None), value=1.0)
    a, b = (inputs * weight).flatten(0, 1), ((target - result) * weight).flatten(0, 1)
    gram = (a.T @ a).double()
    gram += torch.diag(RIDGE * gram.diagonal() + 1e-6 * gram.diagonal().mean() + 1e-30)
    change: Tensor = torch.linalg.solve(gram, (a.T @ b).double()).float()
    attn.out.weight += change[: attn.out.in_features].T
    if attn.out.bias is not None:
        attn.out.bias += change[-1]
    return result + inputs @ change


@torch.no_grad()
def refit(model: GPT, original: GPT, tokens: Tensor, steps: int) -> None:
    model.requires_grad_(False)
    pos = torch.arange(tokens.shape[1], device=tokens.device)[None]
    where = pos, Rotary(model.config, pos), None
    ours = theirs = _first_input(original, tokens)
    blocks: Any = zip(model.blocks, original.blocks, strict=True)
    with progress("refitting", len(model.blocks)) as advance:
        for block, source in blocks:
            theirs = theirs + torch.cat(
                [source.attn(source.attn_norm(x), *where) for x in theirs.split(4)]
            )
            weight = (theirs.square().mean(-1, keepdim=True) + 1e-12).rsqrt()  # a norm comes next
            x, target = block.attn_norm(ours), theirs - ours
            _descend(block.attn, x, target, weight, steps, *where)
            ours = ours + _solve_output(block.attn, x, target, weight, *where)
            if source is not original.blocks[-1]:
                ours, theirs = (
                    torch.cat([x + block.mlp(block.mlp_norm(x)) for x in y.split(4)])
                    for y in (ours, theirs)
                )
            advance(1, "")
    model.requires_grad_(True)
