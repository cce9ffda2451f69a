"""All that one row holds just before a cut, gathered one layer at a time."""

from collections.abc import Callable
from functools import cached_property, partial

import torch
import torch.nn.functional as F
from torch import Tensor

from kvgpt.cache.describe import caching
from kvgpt.cache.four_bits import Int4Cache
from kvgpt.cache.layout import FIRST_WHOLE
from kvgpt.cache.parts import Coded, Part, attend_to_parts
from kvgpt.cache.precision import Precision
from kvgpt.eviction.archive import Archive
from kvgpt.eviction.layers import AfterThePast, Attend, Forgetful
from kvgpt.eviction.probing import rereadings, watching
from kvgpt.eviction.stored import Stored
from kvgpt.fast.eager import good_kernels
from kvgpt.model import GPT, Int8Cache, KVCache, LayerCache, keepers, read_stream
from kvgpt.tokens.tokenizer import Tokenizer

FIRST = FIRST_WHOLE  # the attention sinks, which are never dropped


def _unrounded(layer: LayerCache) -> list[Tensor]:
    """The streams of a cache that is cut to what it holds."""
    if isinstance(layer, Int4Cache):
        return layer.everything()
    if isinstance(layer, Int8Cache):
        count = len(layer.buffers) // 2
        pairs = zip(layer.buffers[:count], layer.buffers[count:], strict=True)
        return [read_stream(data, scales.float()) for data, scales in pairs]
    return layer.read()


class Holding:
    """A head's archived tokens come first. The rest are the same in every head, and in order."""

    def __init__(
        self,
        model: GPT,
        precision: Precision,
        archive: Archive,
        row: int,
        inner: KVCache,
        shift: int,
    ) -> None:
        """`inner` is the row's part of the cache's latest tokens, cut to what it holds."""
        self.model, self.precision, self.archive = model, precision, archive
        self.places = [keepers(model).index(attn) for attn in caching(model)]
        self.archived = [archive.padded(layer, row) for layer in range(len(self.places))]
        self.caches = [inner]
        slots = torch.arange(inner.layers[self.places[0]].length, device=archive.bounds.device)
        self.common = torch.where(slots < FIRST, slots, slots + shift)  # their positions
        self.end = len(slots) + shift

    def add(self, cache: KVCache, length: int) -> None:
        """Tokens that have just been read into a cache of their own."""
        self.caches.append(cache)
        new = torch.arange(self.end, self.end + length, device=self.common.device)
        self.common, self.end = torch.cat([self.common, new]), self.end + length

    def positions(self, layer: int) -> Tensor:
        _, positions, _ = self.archived[layer]
        return torch.cat([positions, self.common.expand(len(positions), -1)], dim=1)

    def earlier_scores(self, layer: int) -> Tensor:
        _, _, scores = self.archived[layer]
        return F.pad(scores, (0, len(self.common)), value=-torch.inf)

    def streams(self, layer: int) -> list[Tensor]:
        """Each is (1, KV, S, D)."""
        place, (index, _, _) = self.places[layer], self.archived[layer]
        pieces = [_unrounded(x.layers[place]) for x in self.caches if x.layers[place].length]
        if index.numel():
            archived = self.archive.decoded(index)
            if self.precision.bits == 4:
                pairs = zip(self.precision.bases[place], archived, strict=True)
                archived = [basis.leave(x) for basis, x in pairs]
            pieces.insert(0, archived)
        if len(pieces) == 1:
            return pieces[0]
        return [torch.cat([x.float() for x in each], dim=2) for each in zip(*pieces, strict=True)]

    def before(
        self, cache: KVCache, shift: int, until: int, attend: Callable[[int], Attend] | None = None
    ) -> KVCache:
        """`cache`, behind which every query also sees what is held of positions below `until`."""

        def past(layer: int, k: int, v: int) -> Part:
            streams, positions = self.streams(layer), self.positions(layer)
            seen = (positions >= 0) & (positions < until)
            return Part(Coded(streams[k]), Coded(streams[v]), seen[None, :, None])

        layers = list(cache.layers)
        for layer, place in enumerate(self.places):
            attention = attend(layer) if attend else attend_to_parts
            layers[place] = AfterThePast(layers[place], shift, partial(past, layer), attention)
        return KVCache(layers)


class Examination:
    """Gives policies each layer in turn. The model is run for them only if one asks, and once."""

    def __init__(self, held: Holding, text: list[int], tokenizer: Tokenizer, latest: int) -> None:
        self.held, self.text, self.tokenizer, self.latest = held, text, tokenizer, latest

    def stored(self, layer: int) -> Stored:
        return Stored(
            layer,
            self.held.positions(layer),
            self.held.earlier_scores(layer),
            lambda: [x[0] for x in self.held.streams(layer)],
            lambda: self.seen[layer],
            lambda: self.reread[layer],
        )

    def run(
        self, tokens: list[int], start: int, until: int, found: Callable[[int, Tensor], None]
    ) -> None:
        model = self.held.model
        nothing = KVCache([Forgetful([]) for _ in keepers(model)])
        cache = self.held.before(nothing, 0, until, lambda layer: watching(partial(found, layer)))
        with good_kernels(model):
            model.features(torch.tensor([tokens], device=self.held.common.device), start, cache)

    def zeros(self) -> list[Tensor]:
        layers = range(len(self.held.places))
        return [torch.zeros_like(self.held.positions(i), dtype=torch.float32) for i in layers]

    @cached_property
    def seen(self) -> list[Tensor]:
        totals, queries = self.zeros(), [0] * len(self.held.places)

        def found(layer: int, weights: Tensor) -> None:
            totals[layer] += weights.float().sum(dim=1)
            queries[layer] += weights.shape[1]

        start = len(self.text) - self.latest
        self.run(self.text[start:], start, start, found)
        return [total / count for total, count in zip(totals, queries, strict=True)]

    @cached_property
    def reread(self) -> list[Tensor]:
        most = self.zeros()

        def found(layer: int, weights: Tensor) -> None:
            most[layer] = torch.maximum(most[layer], weights.amax(dim=1))

        new = self.held.end - (len(self.held.common) - FIRST)
        config = self.held.model.config
        for tokens, start in rereadings(self.text, new, self.tokenizer, config):
            self.run(tokens, start, len(self.text), found)
        return most
