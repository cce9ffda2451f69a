"""Fingerprints of model.py and some weights together, which show if an edit changes results."""

import math

import torch
from torch import Tensor

from kvgpt.common.tidy import evaluating
from kvgpt.model import GPT
from kvgpt.storage.manifest import LongProbe
from kvgpt.storage.weights import count_parameters

SHORT = 48  # tokens
LONGEST_RUN = 2048  # tokens in a row, in the long probe
OPERATIONS = 2e10  # that a larger model may spend on its run
SPREAD = 48  # more tokens, at positions from there to the end of the context
DRIFT = 2e-6  # in a logit, for each position: RoPE's angles lose digits as they grow


def _tokens(model: GPT, count: int) -> Tensor:
    tokens = (torch.arange(count) ** 2 * 37 + 11) % min(model.config.vocab_size, 4096)
    return tokens[None].to(model.embed.weight.device)


@torch.no_grad()
def probe(model: GPT) -> list[float]:
    """A few fp32 logits for a short fixed input."""
    with evaluating(model):
        logits = model(_tokens(model, min(model.config.context, SHORT)))[0, :, :4]
    return [float(f"{x:.6g}") for x in logits.flip(0)[::6].flatten().tolist()]


def _positions(run: int, context: int) -> list[int]:
    """A run, and then a few that are ever further apart, so that every distance has a near one."""
    spread = [run]
    while (
        len(spread) < SPREAD and spread[-1] < context
    ):  # in whole numbers, to be the same anywhere
        left = SPREAD - len(spread)
        doublings = (context // spread[-1]).bit_length()
        spread.append(
            spread[-1] + max(1, min(spread[-1] * doublings, context - spread[-1]) // left)
        )
    return sorted({*range(run), *(at for at in spread if at < context), context - 1})


def _octaves(positions: list[int]) -> list[int]:
    return [(at + 1).bit_length() - 1 for at in positions]


@torch.no_grad()
def long_probe(model: GPT, run: int | None = None) -> LongProbe:
    """It reaches the end of the context. `pos` may skip, so that takes few tokens."""
    affordable = int(OPERATIONS / (2 * count_parameters(model)))
    run = run or min(model.config.context, LONGEST_RUN, max(SHORT, affordable))
    positions = _positions(run, model.config.context)
    tokens = _tokens(model, len(positions))
    with evaluating(model):
        features = model.features(tokens, tokens.new_tensor([positions]))[0]
        logits = torch.cat([model.logits(x)[:, :2].clone() for x in features.split(256)]).cpu()
    octaves = torch.tensor(_octaves(positions))
    sums = [logits[octaves == n].double().sum(0).tolist() for n in range(int(octaves[-1]) + 1)]
    return LongProbe(run, [(float(f"{a:.7g}"), float(f"{b:.7g}")) for a, b in sums])


def octaves_agree(
    now: LongProbe, then: LongProbe, context: int, drift: float = DRIFT
) -> list[bool]:
    """Within what another machine's rounding could do."""
    octaves = _octaves(_positions(then.run, context))
    agree = []
    for n, (ours, theirs) in enumerate(zip(now.sums, then.sums, strict=False)):
        rounding = math.sqrt(octaves.count(n)) * (1e-3 + drift * 2 ** (n + 1))
        pairs = zip(ours, theirs, strict=True)
        agree.append(all(abs(a - b) <= 2e-3 + rounding + 1e-4 * abs(b) for a, b in pairs))
    return agree


def computes_the_same(model: GPT, short: list[float], long: LongProbe | None) -> bool:
    now, then = torch.tensor(probe(model)), torch.tensor(short)
    if now.shape != then.shape or not torch.allclose(now, then, rtol=1e-3, atol=2e-3):
        return False
    if long is None:
        return True
    context = model.config.context
    again = long_probe(model, max(1, min(long.run, context, LONGEST_RUN)))
    return len(again.sums) == len(long.sums) and all(octaves_agree(again, long, context))
