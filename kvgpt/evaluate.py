"""How surprised a model is by some text, read through its cache as generation would read it."""

import math
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from kvgpt.console import note, progress, quiet
from kvgpt.corpus import Split
from kvgpt.errors import UserError
from kvgpt.fast.eager import good_kernels
from kvgpt.fast.paths import Paths, choose_paths
from kvgpt.loss import rows_per_chunk
from kvgpt.model import GPT
from kvgpt.prefill import Reader
from kvgpt.tidy import leaving_no_trace
from kvgpt.tokenizer import Ids, Tokenizer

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


def _features(reader: Reader, tokens: Tensor, int8: bool, steps: int) -> Tensor:
    """(B, T, C). The last `steps` tokens are decoded one by one, after the rest are prefilled."""
    rows, length = tokens.shape
    cache, prompt = reader.model.new_cache(rows, length, int8=int8), max(0, length - steps)
    features = list(reader.chunks(cache.view, tokens[:, :prompt], 0))
    for end in range(prompt + 1, length + 1):
        with good_kernels(reader.model, rows):
            features.append(
                reader.model.features(tokens[:, end - 1 : end], end - 1, cache.view(end))
            )
    return torch.cat(features, dim=1)


def _decodes_as_it_prefills(reader: Reader, row: Tensor, prefilled: Tensor, int8: bool) -> bool:
    """A cache that treats old tokens and new ones differently shows its cost only in decoding."""
    decoded = _features(reader, row, int8, TRIAL_STEPS)[:, -TRIAL_STEPS:].float()
    error = (decoded - prefilled[:, -TRIAL_STEPS:]).norm()
    return bool((error <= reader.paths.tolerance * decoded.norm()) | ~error.isfinite())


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
            features = _features(reader, inputs, int8_cache, length if stepwise else 0)
            if index == 0 and not _decodes_as_it_prefills(
                reader, inputs[:1], features[:1], int8_cache
            ):
                note("decoding and prefill give different results here, so each token is decoded")
                features, stepwise = _features(reader, inputs, int8_cache, length), True
            nats += _nats(model, features, targets)
            size += tokenizer.count_bytes(text.windows(starts, length + 1))
            advance(targets.numel(), "")
    loss, path = nats / tokens, "plain, token by token" if stepwise else reader.ran
    return Score(loss, nats / math.log(2) / max(size, 1), math.exp(min(loss, 700)), tokens, path)
