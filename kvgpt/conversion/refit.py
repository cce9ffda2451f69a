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
# Many models park spare attention on the first token, and every later token depends on it. Without
# this extra weight, SmolLM2's loss after conversion is more than twice as high.
FIRST_TOKEN = 30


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


def _run(layer: Any, x: Tensor, *where: Any) -> Tensor:
    return torch.cat([layer(rows, *where) for rows in x.split(4)])


def _importance(x: Tensor) -> Tensor:
    """How much an error in each token counts. A norm comes next, so errors are relative."""
    weight = (x.square().mean(-1, keepdim=True) + 1e-12).rsqrt()
    weight[:, 0] *= FIRST_TOKEN
    return weight


def _solve_output(attn: Any, x: Tensor, target: Tensor, weight: Tensor, *where: Any) -> Tensor:
    """The output weights, by least squares. Returns the layer's output with them."""
    mixed = []
    with attn.out.register_forward_pre_hook(lambda _, args: mixed.append(args[0])):
        result = _run(attn, x, *where)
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
def refit(model: GPT, original: GPT, tokens: Tensor) -> None:
    pos = torch.arange(tokens.shape[1], device=tokens.device)[None]
    where = pos, Rotary(model.config, pos), None
    ours = theirs = _first_input(original, tokens)
    blocks: Any = zip(model.blocks, original.blocks, strict=True)
    with progress("refitting", len(model.blocks)) as advance:
        for block, source in blocks:
            theirs = theirs + _run(source.attn, source.attn_norm(theirs), *where)
            x, target = block.attn_norm(ours), theirs - ours
            ours = ours + _solve_output(block.attn, x, target, _importance(theirs), *where)
            ours, theirs = (y + _run(block.mlp, block.mlp_norm(y)) for y in (ours, theirs))
            advance(1, "")
