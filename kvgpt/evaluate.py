"""How surprised a model is by some text, read through its cache as generation would read it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from kvgpt.cache.describe import caching
from kvgpt.common.console import note, progress, quiet
from kvgpt.common.errors import UserError
from kvgpt.common.tidy import leaving_no_trace
from kvgpt.data.corpus import Split
from kvgpt.decoding.prefill import Reader
from kvgpt.fast.eager import good_kernels
from kvgpt.fast.paths import Paths, choose_paths
from kvgpt.model import GPT, GPTConfig, keepers
from kvgpt.tokens.tokenizer import Ids, Tokenizer

TRIAL_STEPS = 4


@dataclass(frozen=True)
class Score:
    loss: float  # nats per token
    bits_per_byte: float  # comparable between tokenizers
    perplexity: float
    tokens: int
    path: str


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


def _prefilled(reader: Reader, tokens: Tensor, int8: bool) -> Tensor:
    """The features, (B, T, C)."""
    rows, length = tokens.shape
    cache = reader.model.new_cache(rows, length, int8=int8)
    return torch.cat(list(reader.chunks(cache.view, tokens, 0)), dim=1)


def _decoded(reader: Reader, tokens: Tensor, int8: bool, start: int = 0) -> Iterator[Tensor]:
    """The logits, (B, vocab_size), of each token from `start` on, as a decode step gives them."""
    rows, length = tokens.shape
    cache = reader.model.new_cache(rows, length, int8=int8)
    list(reader.chunks(cache.view, tokens[:, :start], 0))
    for at in range(start, length):
        with good_kernels(reader.model, rows):
            logits = reader.model(tokens[:, at : at + 1], at, cache.view(at + 1))
        yield logits[:, 0].float()


def _stores_alike_both_ways(model: GPT, length: int, int8: bool) -> bool:
    """Whether the first and last layers' caches, filled token by token, hold what prefill leaves.

    It needs no run of the model, so it can try every position.
    """
    caches = [model.new_cache(1, length, int8=int8, device="cpu") for _ in range(2)]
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


def _decodes_as_it_prefills(reader: Reader, row: Tensor, features: Tensor, int8: bool) -> bool:
    """A cache that treats old tokens and new ones differently shows its cost only in decoding."""
    start = max(0, row.shape[1] - TRIAL_STEPS)
    prefilled = reader.model.logits(features[0, start:]).float()
    if not prefilled.isfinite().all():  # the loss will show that
        return True
    decoded = torch.cat(list(_decoded(reader, row, int8, start)))
    agree = (decoded - prefilled).norm() <= reader.paths.tolerance * prefilled.norm()
    return bool(agree) and _stores_alike_both_ways(reader.model, row.shape[1], int8)


def _nats_by_decoding(reader: Reader, inputs: Tensor, targets: Tensor, int8: bool) -> float:
    steps = zip(_decoded(reader, inputs, int8), targets.T, strict=True)
    losses = [F.cross_entropy(logits, right, reduction="sum") for logits, right in steps]
    return sum(torch.stack(losses).tolist())


def _nats(model: GPT, features: Tensor, targets: Tensor) -> float:
    rows = rows_per_chunk(model.config, features.device)
    parts = zip(features.flatten(0, 1).split(rows), targets.flatten().split(rows), strict=True)
    with good_kernels(model):
        losses = [F.cross_entropy(model.logits(x).float(), y, reduction="sum") for x, y in parts]
    return sum(loss.item() for loss in losses)


@torch.no_grad()
def evaluate(
    model: GPT,
    tokenizer: Tokenizer,
    text: Split,
    context: int | None = None,
    max_tokens: int | None = None,
    int8_cache: bool = False,
    show_progress: bool = False,
    compile: bool | None = False,
) -> Score:
    """Predict every token but the first once, in windows of `context` that do not overlap.

    Beyond `max_tokens`, evenly spaced windows stand for the rest.
    """
    context, device = context or min(model.config.context, 1024), model.embed.weight.device
    if context > model.config.context:
        raise UserError(f"--context {context} is over this model's {model.config.context}")
    batches = _batches(text, context, max_tokens, max(1, tokens_per_batch(device) // context))
    tokens = sum(len(starts) * length for starts, length in batches)
    nats, size, stepwise = 0.0, 0, False
    with (
        leaving_no_trace(model),
        quiet(not show_progress),
        progress("evaluating", tokens) as advance,
    ):
        # The windows cost as much as this one prompt.
        paths = choose_paths(model, compile, 0, prompt=math.isqrt(tokens * context))
        reader = Reader(model, Paths(model, paths, int8_cache), compile)
        for index, (starts, length) in enumerate(batches):
            batch = torch.from_numpy(text.windows(starts, length + 1, tokenizer.prefix)).to(device)
            inputs, targets = batch[:, :-1], batch[:, 1:]
            if not stepwise:
                features = _prefilled(reader, inputs, int8_cache)
            if index == 0 and not _decodes_as_it_prefills(reader, inputs[:1], features, int8_cache):
                note("decoding and prefill give different results here, so each token is decoded")
                stepwise = True
            if stepwise:
                nats += _nats_by_decoding(reader, inputs, targets, int8_cache)
            else:
                nats += _nats(model, features, targets)
            size += tokenizer.count_bytes(text.windows(starts, length + 1))
            advance(targets.numel(), "")
    loss, path = nats / tokens, "plain, token by token" if stepwise else reader.ran
    return Score(loss, nats / math.log(2) / max(size, 1), math.exp(min(loss, 700)), tokens, path)
