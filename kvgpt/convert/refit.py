"""Go through a converted model layer by layer, steering each back to the original's results.

Each layer is fitted on what the converted layers before it really give, so it also makes up for
their errors.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kvgpt.common.console import progress
from kvgpt.fast.eager import good_kernels
from kvgpt.model import GPT, Rotary

RIDGE = 0.03  # how firmly least squares holds on to the weights that it starts from
# Many models park spare attention on the first token, and every later token depends on it. The
# calibration text has few first tokens, so more are added, as sequences of one.
OPENINGS = 1024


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


class _Batch:
    """Some sequences on their way through both models."""

    def __init__(self, original: GPT, tokens: Tensor) -> None:
        pos = torch.arange(tokens.shape[1], device=tokens.device)[None]
        self.where, self.rows = (pos, Rotary(original.config, pos), None), 2048 // len(pos[0]) + 1
        self.ours = self.theirs = _first_input(original, tokens)
        self.mixed = self.ours  # what our layer gives its output weights

    def attend(self, block: Any, source: Any) -> None:
        mixed = []
        with block.attn.out.register_forward_pre_hook(lambda _, args: mixed.append(args[0])):
            self.ours, self.theirs = (
                torch.cat([x + b.attn(b.attn_norm(x), *self.where) for x in y.split(self.rows)])
                for b, y in ((block, self.ours), (source, self.theirs))
            )
        self.mixed = F.pad(torch.cat(mixed), (0, block.attn.out.bias is not None), value=1.0)

    def equations(self) -> tuple[Tensor, Tensor]:
        # A norm comes next, so errors are relative.
        weight = (self.theirs.square().mean(-1, keepdim=True) + 1e-12).rsqrt()
        return (self.mixed * weight).flatten(0, 1), ((self.theirs - self.ours) * weight).flatten(
            0, 1
        )

    def finish(self, block: Any, change: Tensor) -> None:
        self.ours, self.theirs = (
            torch.cat([x + block.mlp(block.mlp_norm(x)) for x in y.split(self.rows)])
            for y in (self.ours + self.mixed @ change, self.theirs)
        )


@torch.no_grad()
def refit(model: GPT, original: GPT, tokens: Tensor) -> None:
    """Correct each layer's output weights by least squares."""
    everyday = tokens.flatten()[:: max(1, 2 * tokens.numel() // OPENINGS)]
    rare = torch.linspace(0, model.config.vocab_size - 1, OPENINGS // 2).to(tokens)
    batches = [_Batch(original, x) for x in (tokens, torch.cat([everyday, rare])[:, None])]
    blocks: Any = zip(model.blocks, original.blocks, strict=True)
    with progress("refitting", len(model.blocks)) as advance, good_kernels(model):
        for block, source in blocks:
            for batch in batches:
                batch.attend(block, source)
            a, b = map(torch.cat, zip(*(batch.equations() for batch in batches), strict=True))
            gram, out = (a.T @ a).cpu().double(), block.attn.out
            gram += torch.diag(RIDGE * gram.diagonal() + 1e-6 * gram.diagonal().mean() + 1e-30)
            change = torch.linalg.solve(gram, (a.T @ b).cpu().double()).to(a)
            out.weight += change[: out.in_features].T
            if out.bias is not None:
                out.bias += change[-1]
            for batch in batches:
                batch.finish(block, change)
            advance(1, "")
