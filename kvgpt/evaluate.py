"""How surprised a model is by some text, read through its cache as generation would read it."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from kvgpt.cache.describe import caching, measure
from kvgpt.cache.precision import Precision
from kvgpt.common.console import note, progress, quiet
from kvgpt.common.errors import UserError
from kvgpt.common.tidy import leaving_no_trace
from kvgpt.data.corpus import Split
from kvgpt.data.replies import is_scored, plain
from kvgpt.decoding.context import context_limit
from kvgpt.decoding.prefill import Reader, choose_precision
from kvgpt.eviction.evictor import Budget, Evictor, find_policy
from kvgpt.eviction.limits import require_evictable
from kvgpt.fast.eager import good_kernels
from kvgpt.fast.paths import Paths, choose_paths
from kvgpt.model import GPT, GPTConfig, KVCache, keepers
from kvgpt.options import Shrinking, build
from kvgpt.tokens.tokenizer import Ids, Tokenizer

TRIAL_STEPS = 4
SHORTEST_PIECE = 8  # tokens, of a window whose cache is cut


@dataclass(frozen=True)
class Score:
    loss: float  # nats per token
    bits_per_byte: float  # comparable between tokenizers
    perplexity: float
    tokens: int
    path: str
    cache_bytes_used: int  # by one window, at the most


def tokens_per_batch(device: torch.device) -> int:
    return 2048 if device.type == "cpu" else 16_384


def rows_per_chunk(config: GPTConfig, device: torch.device) -> int:
    """How many tokens' logits to make at a time."""
    return max(64, 2 ** (24 if device.type == "cpu" else 27) // config.vocab_size)


def _batches(text: Split, context: int, max_tokens: int | None, rows: int) -> list[tuple[Ids, int]]:
    """Where the windows of each batch start, and their length."""
    whole, rest = divmod(len(text) - 1, context)
    starts = np.arange(whole) * context
    if max_tokens and whole * context > max_tokens:
        starts, rest = starts[np.linspace(0, whole - 1, -(-max_tokens // context), dtype=int)], 0
    batches: list[tuple[Ids, int]] = [
        (starts[i : i + rows], context) for i in range(0, len(starts), rows)
    ]
    return [*batches, (np.array([whole * context]), rest)] if rest else batches


def _chat_batches(chats: Split, max_tokens: int | None, room: int) -> list[tuple[Ids, int]]:
    """Which chats are in each batch, and its length. Those of like length go together."""
    which = np.arange(len(chats.starts))
    if max_tokens and len(chats) > max_tokens:
        which = which[:: -(-len(chats) // max_tokens)]
    lengths = chats.lengths - 1
    which = which[np.argsort(-lengths[which], kind="stable")]
    batches: list[tuple[Ids, int]] = []
    while len(which):
        length = int(lengths[which[0]])
        rows = max(1, room // length)
        batches.append((which[:rows], length))
        which = which[rows:]
    return batches


def _prefilled(reader: Reader, tokens: Tensor, precision: Precision) -> Tensor:
    """The features, (B, T, C)."""
    rows, length = tokens.shape
    cache = precision.new_cache(reader.model, rows, length)
    return torch.cat(list(reader.chunks(cache.view, tokens, 0)), dim=1)


def _decoded(
    reader: Reader, tokens: Tensor, precision: Precision, start: int = 0
) -> Iterator[Tensor]:
    """The logits, (B, vocab_size), of each token from `start` on, as a decode step gives them."""
    rows, length = tokens.shape
    cache = precision.new_cache(reader.model, rows, length)
    list(reader.chunks(cache.view, tokens[:, :start], 0))
    for at in range(start, length):
        with good_kernels(reader.model, rows):
            logits = reader.model(tokens[:, at : at + 1], at, cache.view(at + 1))
        yield logits[:, 0].float()


def _stores_alike_both_ways(model: GPT, length: int, precision: Precision) -> bool:
    """Whether the first and last layers' caches, filled token by token, hold what prefill leaves.

    It needs no run of the model, so it can try every position.
    """
    caches = [model.new_cache(1, length, int8=precision.bits == 8, device="cpu") for _ in range(2)]
    dtype, pos = model.embed.weight.dtype, torch.arange(length)[None]
    places = keepers(model)
    for attn in {*caching(model)[:1], *caching(model)[-1:]}:
        layer = places.index(attn)
        shapes = [(1, x.heads, length, x.width) for x in attn.streams.values()]
        streams = [torch.randn(x, generator=torch.Generator()).to(dtype) for x in shapes]
        stepped, whole = (cache.layers[layer] for cache in caches)
        whole.update(pos, *streams)
        for at in range(length):
            stepped.update(pos[:, at : at + 1], *(x[:, :, at : at + 1] for x in streams))
        if not all(map(torch.equal, stepped.buffers, whole.buffers)):
            return False
    return True


def _decodes_as_it_prefills(
    reader: Reader, row: Tensor, features: Tensor, precision: Precision
) -> bool:
    """A cache that treats old tokens and new ones differently shows its cost only in decoding."""
    start = max(0, row.shape[1] - TRIAL_STEPS)
    prefilled = reader.model.logits(features[0, start:]).float()
    if not prefilled.isfinite().all():  # the loss will show that
        return True
    decoded = torch.cat(list(_decoded(reader, row, precision, start)))
    agree = (decoded - prefilled).norm() <= reader.paths.tolerance * prefilled.norm()
    return bool(agree) and _stores_alike_both_ways(reader.model, row.shape[1], precision)


def _nats_by_decoding(
    reader: Reader, inputs: Tensor, targets: Tensor, precision: Precision
) -> float:
    steps = zip(_decoded(reader, inputs, precision), targets.T, strict=True)
    losses = [
        F.cross_entropy(logits, right.clamp(min=-1), ignore_index=-1, reduction="sum")
        for logits, right in steps
    ]
    return sum(torch.stack(losses).tolist())


def _nats(model: GPT, features: Tensor, targets: Tensor) -> float:
    rows = rows_per_chunk(model.config, features.device)
    parts = zip(features.flatten(0, -2).split(rows), targets.flatten().split(rows), strict=True)
    with good_kernels(model):
        losses = [F.cross_entropy(model.logits(x).float(), y, reduction="sum") for x, y in parts]
    return sum(loss.item() for loss in losses)


def _cut_along_the_way(reader: Reader, evictor: Evictor, inputs: Tensor) -> tuple[Tensor, int]:
    """The features, (B, T, C), and the most bytes that a row holds.

    Each window is read in short pieces, and its cache is cut between them.
    """
    features: list[Tensor] = []

    def read(cache_for: Callable[[int], KVCache], tokens: list[int], start: int) -> Tensor:
        features.extend(reader.chunks(cache_for, reader.row(tokens), start))
        return features[-1]

    length, budget, most = inputs.shape[1], evictor.budget, 0
    step = min(budget.room, max(SHORTEST_PIECE, budget.after_a_cut // 4))
    for text in inputs.tolist():
        for start in range(0, length, step):
            ((gap, kept),) = evictor.gaps() if start else [(0, 0)]
            end = min(length, start + step)
            most = max(most, kept + evictor.row_bytes(end - gap))
            evictor.read(read, 0, text[:end], start, to_share=True)
    return torch.cat(features, dim=1).view(len(inputs), length, -1), most


@torch.no_grad()
def evaluate(
    model: GPT,
    tokenizer: Tokenizer,
    text: Split,
    context: int | None = None,
    max_tokens: int | None = None,
    show_progress: bool = False,
    compile: bool | None = False,
    **cache: Any,
) -> Score:
    """Predict every token but the first once, in windows of `context` that do not overlap.

    Of chats, only the replies are predicted. Beyond `max_tokens`, evenly spaced windows stand for
    the rest. `cache` has flags such as int8_cache=True or keep=0.25.
    """
    options = build(Shrinking, cache)
    usual = int(text.lengths.max()) - 1 if text.chats else 1024
    context, device = context or min(model.config.context, usual), model.embed.weight.device
    if context > context_limit(model, None):
        raise UserError(f"--context {context} is over this model's {model.config.context}")
    if text.chats:
        if options.evicts:
            raise UserError("to cut the cache before a reply, give the chats to --questions")
        text = text.chats_within(context)
        batches = _chat_batches(text, max_tokens, tokens_per_batch(device))
    else:
        batches = _batches(text, context, max_tokens, max(1, tokens_per_batch(device) // context))
    tokens = sum(len(starts) * length for starts, length in batches)
    nats, scored, size, held, stepwise = 0.0, 0, 0, 0, False
    with (
        leaving_no_trace(model),
        quiet(not show_progress),
        progress("evaluating", tokens) as advance,
    ):
        policy, budget, evictor = find_policy(options.evict), None, None
        precision = choose_precision(options.cache_bits, model, tokenizer)
        if options.evicts:
            require_evictable(model)
            new = max(SHORTEST_PIECE, math.ceil((options.keep or 0) * context / 4))
            budget = Budget.of(options, context, new, context)
        if budget:
            evictor = Evictor(model, tokenizer, policy, precision, budget, 1, context)
        # The windows cost as much as this one prompt.
        paths = choose_paths(model, compile, 0, prompt=math.isqrt(tokens * context))
        reader = Reader(model, Paths(model, paths, precision.bits), compile)
        for index, (starts, length) in enumerate(batches):
            if text.chats:
                rows = text.chat_rows(starts)
                replies = rows[:, 1:][is_scored(rows[:, 1:])]
                scored += len(replies)
                size += tokenizer.bytes_of(replies)
            else:
                rows = text.windows(starts, length + 1, tokenizer.prefix)
                scored += len(starts) * length
                size += tokenizer.count_bytes(text.windows(starts, length + 1))
            batch = torch.from_numpy(rows).to(device)
            inputs, targets = plain(batch[:, :-1]), batch[:, 1:]
            row_bytes = measure(model, 1, length, precision.bits)
            if evictor:
                features, row_bytes = _cut_along_the_way(reader, evictor, inputs)
            elif not stepwise:
                features = _prefilled(reader, inputs, precision)
                if not (index or _decodes_as_it_prefills(reader, inputs[:1], features, precision)):
                    note(
                        "decoding and prefill give different results here, so each token is decoded"
                    )
                    stepwise = True
            if stepwise:
                nats += _nats_by_decoding(reader, inputs, targets, precision)
            elif text.chats:
                nats += _nats(model, features[is_scored(targets)], targets[is_scored(targets)])
            else:
                nats += _nats(model, features, targets)
            held = max(held, row_bytes)
            advance(targets.numel(), "")
    loss, path = nats / scored, "plain, token by token" if stepwise else reader.ran
    bits_per_byte = nats / math.log(2) / max(size, 1)
    return Score(loss, bits_per_byte, math.exp(min(loss, 700)), scored, path, held)
