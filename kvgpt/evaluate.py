"""How surprised a model is by some text."""

import math
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F

from kvgpt.console import progress, quiet
from kvgpt.corpus import Split
from kvgpt.errors import UserError
from kvgpt.fast.eager import good_kernels
from kvgpt.fast.paths import Paths, choose_paths
from kvgpt.fast.prompts import PromptPath
from kvgpt.loss import rows_per_chunk
from kvgpt.model import GPT
from kvgpt.tokenizer import Tokenizer


@dataclass(frozen=True)
class Score:
    loss: float  # nats per token
    bits_per_byte: float  # comparable between tokenizers
    perplexity: float
    tokens: int
    path: str


def tokens_per_batch(device: torch.device) -> int:
    return 2048 if device.type == "cpu" else 16_384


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
    whole, rest = divmod(len(text) - 1, context)
    starts = np.arange(whole) * context
    if max_tokens and whole * context > max_tokens:
        starts, rest = starts[np.linspace(0, whole - 1, -(-max_tokens // context), dtype=int)], 0
    rows = max(1, tokens_per_batch(device) // context)
    batches = [(starts[i : i + rows], context) for i in range(0, len(starts), rows)]
    batches += [(np.array([whole * context]), rest)] * bool(rest)
    tokens, nats, size, was_training = len(starts) * context + rest, 0.0, 0, model.training
    model.eval()
    # The windows cost as much as this one prompt.
    paths = Paths(model, choose_paths(model, compile, 0, prompt=math.isqrt(tokens * context)))
    prompts = PromptPath(model, paths, compile)
    prompts.warm_up()
    with quiet(not show_progress), progress("evaluating", tokens) as advance:
        for at, length in batches:
            window = text.windows(at, length + 1)
            batch = torch.from_numpy(window).to(device)
            cache = model.new_cache(len(at), length, int8=True) if int8_cache else None
            with prompts.kernels(batch.numel()):
                features = model.features(batch[:, :-1], 0, cache).flatten(0, 1)
            step = rows_per_chunk(model.config, device)
            for x, y in zip(features.split(step), batch[:, 1:].flatten().split(step), strict=True):
                with good_kernels(model):
                    nats += F.cross_entropy(model.logits(x).float(), y, reduction="sum").item()
            size += tokenizer.count_bytes(window[:, 1:].ravel().tolist())
            advance(len(features), "")
    model.train(was_training)
    loss = nats / tokens
    return Score(
        loss, nats / math.log(2) / max(size, 1), math.exp(min(loss, 700)), tokens, prompts.ran
    )
