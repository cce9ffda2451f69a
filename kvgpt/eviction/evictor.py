"""Keep some rows' cache within its share or its bound: read, score, and keep the best.

A row's first and latest tokens are in an ordinary small cache, where new tokens go too. A cut
leaves a gap in it, and moves what it keeps of the rest to the Archive.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from kvgpt.cache.describe import caching, measure, row_bytes, token_bytes
from kvgpt.cache.precision import Precision
from kvgpt.common.errors import UserError
from kvgpt.eviction.archive import Archive, Entries, encode
from kvgpt.eviction.holding import FIRST, Examination, Holding
from kvgpt.eviction.layers import CutLayer
from kvgpt.eviction.policies import DEFAULT, POLICIES, Policy
from kvgpt.model import GPT, KVCache, keepers
from kvgpt.options import Shrinking
from kvgpt.tokens.tokenizer import Tokenizer

LATEST = 32  # tokens that every head keeps, where the budget allows
MOST_ROOM = 256  # new tokens between two cuts for a bound
Read = Callable[[Callable[[int], KVCache], list[int], int], Tensor]  # as Reader.read


def find_policy(name: str | None) -> Policy:
    if (name or DEFAULT) not in POLICIES:
        raise UserError(
            f"there is no policy {name!r:.60}, only {', '.join(POLICIES)}. For one of your own, "
            "name the file that adds it to POLICIES with --variant-file FILE"
        )
    return POLICIES[name or DEFAULT]


@dataclass(frozen=True)
class Budget:
    """In tokens for each head, on average."""

    keep: float
    after_a_cut: int  # at the most
    room: int  # for new tokens
    piece: int  # of a prompt, that is read between two cuts

    @classmethod
    def of(cls, options: Shrinking, prompt: int, new: int, context: int) -> "Budget | None":
        """For prompts up to this long, and then `new` tokens. None if nothing would be dropped.

        What is dropped from one text never depends on those lengths, and so not on other texts.
        """
        keep, bound = options.keep or 1.0, options.bound
        most = max(FIRST + 1, math.ceil(keep * prompt))
        if bound and bound < context:
            room = min(MOST_ROOM, bound // 4)
            if most + new > bound - room:
                return cls(keep, bound - room, room, max(bound, MOST_ROOM))
            return cls(keep, most, new, max(bound, MOST_ROOM)) if keep < 1 else None
        return cls(keep, most, new, prompt) if keep < 1 else None

    def for_prompt(self, length: int) -> int:
        return min(self.after_a_cut, max(FIRST + 1, math.ceil(self.keep * length)))

    @staticmethod
    def latest(budget: int) -> int:
        return max(1, min(LATEST, (budget - FIRST) // 4))

    @property
    def archived(self) -> int:
        return self.after_a_cut - FIRST - self.latest(self.after_a_cut)

    @property
    def slots(self) -> int:
        """In the small cache."""
        return self.after_a_cut - self.archived + self.room

    def bytes_needed(self, model: GPT, rows: int, bits: int, prompt: int) -> int:
        """While a row is cut, what it has just read is held whole, and what it keeps twice."""
        kept = self.archived * token_bytes(model, bits) * 9 // 8
        reading = measure(model, 1, min(prompt, self.piece))
        return measure(model, rows, self.slots, bits) + (rows + 2) * kept + reading


class Evictor:
    def __init__(
        self,
        model: GPT,
        tokenizer: Tokenizer,
        policy: Policy,
        precision: Precision,
        budget: Budget,
        rows: int,
        length: int,
    ) -> None:
        self.model, self.tokenizer, self.policy = model, tokenizer, policy
        self.precision, self.budget = precision, budget
        self.inner = precision.new_cache(model, rows, budget.slots)
        self.places = [keepers(model).index(attn) for attn in caching(model)]
        first = self.inner.layers[self.places[0]]
        like = getattr(first, "inner", first).buffers
        self.archive = Archive(
            like, precision.bits, len(self.places), rows, budget.archived, length
        )
        self.shifts = [0] * rows  # how many positions each row's gap spans
        self.shift = torch.zeros(rows, 1, dtype=torch.int64, device=like[0].device)
        self.row_bytes = row_bytes(model, precision.bits)
        self.cuts = 0

        layers = list(self.inner.layers)
        for layer, place in enumerate(self.places):
            spans = self.archive.spans(layer)
            layers[place] = CutLayer(layers[place], self.shift, self.archive.streams, spans)
        layers[self.places[0]].buffers = first.buffers + self.archive.tensors  # to be counted once
        self.cache = KVCache(layers)

    def room(self, row: int, length: int) -> int:
        """How many more tokens a row of this length can take before its next cut."""
        return self.budget.slots - (length - self.shifts[row])

    def gaps(self) -> list[tuple[int, int]]:
        """For each row, the tokens that its gap spans, and the bytes that are kept of them."""
        size = self.archive.entry_bytes
        return [(shift, n * size) for shift, n in zip(self.shifts, self.archive.used, strict=True)]

    def set_shift(self, row: int, shift: int) -> None:
        self.shifts[row] = shift
        self.shift[row] = shift

    def holding(self, row: int, length: int) -> Holding:
        if not length:
            self.archive.clear(row)
            self.set_shift(row, 0)
        inner = self.inner.view(length - self.shifts[row], slice(row, row + 1))
        return Holding(self.model, self.precision, self.archive, row, inner, self.shifts[row])

    def read(self, read: Read, row: int, text: list[int], known: int, to_share: bool) -> Tensor:
        """Read text[known:] whole, and cut the row to its share or else to its bound.

        Returns the last token's logits.
        """
        by_share = to_share and self.budget.keep < 1
        budget = self.budget.for_prompt(len(text)) if by_share else self.budget.after_a_cut
        for start in range(known, len(text), self.budget.piece):
            piece = text[start : start + self.budget.piece]
            held, new = self.holding(row, start), self.model.new_cache(1, len(piece))
            cache = held.before(new, start, start) if start else new
            logits = read(cache.view, piece, start)
            held.add(new, len(piece))
            self.cut(row, held, text[: held.end], budget, by_share)
        return logits

    def make_room(self, row: int, text: list[int]) -> None:
        self.cut(row, self.holding(row, len(text)), text, self.budget.after_a_cut, False)

    def cut(self, row: int, held: Holding, text: list[int], budget: int, by_share: bool) -> None:
        common = len(held.common)
        first = min(FIRST, common)
        latest = min(self.budget.latest(budget), common - first)
        heads = self.archive.bounds[:, 0, :, 0].numel()
        allowed = min(self.archive.capacity, (budget - first - latest) * heads)
        if by_share:
            # A share is of bytes, and an archived token also has a position and a score. But a
            # short text keeps half of its tokens' worth, whatever the fixed bytes take.
            spare = self.row_bytes(budget) - self.row_bytes(first + latest)
            spare -= round((1 - self.budget.keep) * self.row_bytes(0))
            allowed = max(allowed // 2, min(allowed, spare // self.archive.entry_bytes))
        scores = self.scores(held, text, first, latest, allowed)

        # One budget for all heads and layers.
        every = torch.cat([x.flatten() for x in scores])
        best = every.argsort(descending=True, stable=True)[:allowed]
        chosen = torch.zeros_like(every, dtype=torch.bool).index_fill_(0, best, True)
        chosen &= every > -torch.inf

        dtype, entries, counts = self.model.embed.weight.dtype, [], []
        slots = torch.arange(first + latest, device=every.device)[None]
        for layer, kept in enumerate(chosen.split([x.numel() for x in scores])):
            place, kept = self.places[layer], kept.view_as(scores[layer])
            streams, positions = held.streams(layer), held.positions(layer)
            stored = (x[0] for x in encode(streams, self.precision, place, dtype))
            entries.append([x[kept] for x in (positions, scores[layer], *stored)])
            counts.append(kept.sum(dim=1))

            S = positions.shape[1]
            ends = [*range(S - common, S - common + first), *range(S - latest, S)]
            inner = self.inner.layers[place].view(first + latest, slice(row, row + 1))
            inner.update(slots, *(x[:, :, ends] for x in streams))
        joined = [torch.cat(each) for each in zip(*entries, strict=True)]
        self.archive.put(row, Entries(joined, torch.stack(counts)))
        self.set_shift(row, len(text) - first - latest)

    def scores(
        self, held: Holding, text: list[int], first: int, latest: int, allowed: int
    ) -> list[Tensor]:
        """For each layer, (KV, S). They are -inf for padding, and for what stays anyway."""
        candidates = []
        for layer in range(len(self.places)):
            positions = held.positions(layer)
            candidates.append((positions >= first) & (positions < len(text) - latest))
        too_many = sum(int(x.sum()) for x in candidates) > allowed
        self.cuts += too_many
        examination, scores = Examination(held, text, self.tokenizer, latest), []
        for layer, eligible in enumerate(candidates):
            # With room for everything, the policy is still asked: a later cut uses its scores.
            given = self.policy(examination.stored(layer)) if eligible.any() else eligible.float()
            if not isinstance(given, Tensor) or given.shape != eligible.shape:
                raise UserError(
                    f"a policy must give one score for each of `positions`, {(*eligible.shape,)}, "
                    f"and this one gave {getattr(given, 'shape', given)!s:.60}"
                )
            if not (~given.isnan() | ~eligible).all():
                raise UserError(
                    "the policy's scores hold NaN. If it is built in, try --dtype float32"
                )
            scores.append(given.float().clamp(-1e38, 1e38).where(eligible, -torch.inf))
        return scores

    def saved(self, row: int) -> Callable[[int], None]:
        """A function that gives any row what this one's archive holds now."""
        tensors, counts = self.archive.get(row)
        entries = Entries([x.clone() for x in tensors], counts.clone())
        return partial(self._restore, entries, self.shifts[row])

    def _restore(self, entries: Entries, shift: int, row: int) -> None:
        self.archive.put(row, entries)
        self.set_shift(row, shift)
