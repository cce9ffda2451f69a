"""`check` names the true cause of a mistake in each kind of variant."""

import pytest
import torch
from edits import LearnedSinks

from kvgpt import model as m
from kvgpt.lab import check, contract
from kvgpt.options import CheckOptions
from kvgpt.variants import DeltaAttention, SharedAttention, SinkAttention


class NoInverse(SinkAttention):
    occupant = m.Attention.occupant


class TooFewSlots(SinkAttention):
    def __init__(self, config, layer):
        super().__init__(config, layer)
        self.window = self.recent


class SeesDroppedSinks(SinkAttention):
    slot, occupant = m.Attention.slot, m.Attention.occupant


class RunningSum(m.Attention):
    """A right variant with a state, which the next few spoil."""

    def __init__(self, config, layer):
        super().__init__(config, layer)
        self.total = m.State(config.n_embd)
        self.out = torch.nn.Linear(config.n_embd, config.n_embd)

    def sums(self, x, pos, cache):
        return self.total.read(cache, pos)[:, None] + x.cumsum(1)

    def keep(self, sums, pos, cache):
        self.total.write(cache, pos, sums[:, -1])

    def forward(self, x, pos, rope, cache, dtype=None):
        self.keep(sums := self.sums(x, pos, cache), pos, cache)
        return self.out((sums / (pos[..., None] + 1)).to(dtype or x.dtype))


class NeverWrites(RunningSum):
    def keep(self, sums, pos, cache):
        pass


class WritesTooEarly(RunningSum):
    def keep(self, sums, pos, cache):
        self.total.write(cache, pos, sums[:, 0])


class WritesAnotherShape(RunningSum):
    def keep(self, sums, pos, cache):
        self.total.write(cache, pos, sums)


class KeepsItOnSelf(RunningSum):
    def keep(self, sums, pos, cache):
        super().keep(sums, pos, cache)
        self.last = sums.mean((0, 1))


class CountsItsSteps(RunningSum):
    steps = 0

    def sums(self, x, pos, cache):
        self.steps += cache is not None and x.shape[1] == 1
        return super().sums(x + self.steps, pos, cache)


class StaysInFloat32(RunningSum):
    def forward(self, x, pos, rope, cache):
        return super().forward(x, pos, rope, cache, torch.float32)


class ForgetsTheConvolution(DeltaAttention):
    def convolve(self, new, pos, cache):
        return super().convolve(new, pos, None)


class StillDeclares(SharedAttention):
    def __init__(self, config, layer):
        super().__init__(config, layer)
        self.streams = {"keys": m.Stream(2, 16), "values": m.Stream(2, 16)}


class LendsOnlyTheNew(SharedAttention):
    def forward(self, x, pos, rope, cache):
        out = super().forward(x, pos, rope, cache)
        if not self.borrows:
            _, k, v = self.project(x)
            rope.notes["keys and values"] = (rope(k), v), pos
        return out


class ScalesByAllTheKeys(LearnedSinks):
    def change(self, scores):
        return super().change(scores / scores.abs().amax(-1, keepdim=True))


class ScalesByTheSlots(LearnedSinks):
    def change(self, scores):
        return super().change(scores * scores.shape[-1] ** 0.5)


class ReadsTheBuffers(m.GroupedAttention):
    def remember(self, cache, pos, *new):
        streams, key_pos = super().remember(cache, pos, *new)
        return cache.buffers if cache and not self.window else streams, key_pos


class DecaysTheCache(m.GroupedAttention):
    def remember(self, cache, pos, *new):
        (k, v), key_pos = super().remember(cache, pos, *new)
        return (k, v.mul_(0.9) if cache and pos.shape[1] == 1 else v), key_pos


class CallsItsInnerTwice(m.Attention):
    def __init__(self, config, layer):
        super().__init__(config, layer)
        self.inner = m.GroupedAttention(config, layer)

    def forward(self, x, *rest):
        return self.inner(x + self.inner(x, *rest), *rest)


MISTAKES = [
    (NoInverse, "slot_rule", "must undo `slot`"),
    (TooFewSlots, "slot_rule", "number of slots"),
    (SeesDroppedSinks, "window_kept", "see `slot`"),
    (NeverWrites, "states_carried", "`write` it once"),
    (WritesAnotherShape, "states_carried", "in the shape"),
    (WritesTooEarly, "cached_chunks", "layer 0. A state is carried wrongly"),
    (KeepsItOnSelf, "nothing_on_self", "belongs in a stream or a State"),
    (CountsItsSteps, "repeated_step", "Count by `pos`"),
    (ForgetsTheConvolution, "cached_chunks", "layer 0. A state is carried wrongly"),
    (StaysInFloat32, "sixteen_bits", "Cast"),
    (StillDeclares, "declared_bytes", "stores nothing has"),
    (LendsOnlyTheNew, "cached_chunks", "layer 1. It borrows"),
    (ScalesByAllTheKeys, "causality", "depends on other keys"),
    (ScalesByTheSlots, "cached_chunks", "or on S"),
    (ReadsTheBuffers, "cached_paged", "reaches into `cache`"),
    (DecaysTheCache, "repeated_step", "in place"),
    (CallsItsInnerTwice, "declared_bytes", "`remember`"),
]


def first_failure(monkeypatch, variant):
    monkeypatch.setitem(m.VARIANTS, "mine", variant)
    monkeypatch.setattr(check, "CHECKS", check.CHECKS[: check.CHECKS.index(contract.gradients)])
    window = 7 if issubclass(variant, SinkAttention) else 0
    result = check.check(CheckOptions(attention="mine", window=window, device="cpu"))
    return next((row for row in result["results"] if row["problem"]), None)


@pytest.mark.parametrize(("mistake", "caught_by", "cause"), MISTAKES)
def test_the_first_failure_names_the_mistake(monkeypatch, mistake, caught_by, cause):
    found = first_failure(monkeypatch, mistake)
    assert (found["check"], cause in found["cause"]) == (caught_by, True), found


@pytest.mark.parametrize("variant", [RunningSum, LearnedSinks])
def test_what_the_mistakes_start_from_is_right(monkeypatch, variant):
    assert first_failure(monkeypatch, variant) is None
