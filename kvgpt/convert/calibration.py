"""The text that a conversion is fitted on, and other text to measure it with."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kvgpt.common import samples
from kvgpt.common.console import note
from kvgpt.common.errors import UserError
from kvgpt.data.corpus import Split, prepare
from kvgpt.evaluate import evaluate
from kvgpt.generate import generate
from kvgpt.model import GPT
from kvgpt.options import ConvertOptions
from kvgpt.tokens.tokenizer import Tokenizer

HELD_OUT_TOKENS = 2048
FOREIGN = 1.0  # a kind of text whose loss is this much above the model's own is not one it knows
BUILT_IN = {"Python source": samples.code, "technical prose": samples.prose}


class Calibration(NamedTuple):
    text: Tensor  # (rows, context + 1)
    held_out: Split
    kinds: list[str]


def as_split(tokens: Tensor | list[int]) -> Split:
    flat = torch.as_tensor(tokens).flatten().numpy()
    return Split.of(flat, [0], [len(flat)])


def _spread_rows(text: Split, rows: int, context: int, tokenizer: Tokenizer) -> Tensor:
    starts = np.linspace(0, len(text) - context - 1, rows, dtype=int)
    return torch.from_numpy(text.windows(starts, context + 1, tokenizer.prefix))


def calibration_text(
    model: GPT, tokenizer: Tokenizer, options: ConvertOptions, rows: int, context: int
) -> Calibration:
    shuffle = np.random.default_rng(options.seed).permutation
    if options.data:
        train, val = prepare(options, tokenizer).split()
        if min(len(train), len(val)) <= context:
            needed = 10 * context + 10
            raise UserError(f"too little text: calibration needs {needed:,} tokens or more")
        return Calibration(
            _spread_rows(train, rows, context, tokenizer)[shuffle(rows)], val, ["--data"]
        )

    # Half is what the model writes by itself. The rest is the built-in kinds that it knows.
    note("there is no --data, so the calibration text mixes the model's own with built-in kinds")
    spare = -(-HELD_OUT_TOKENS // context)
    each, each_spare = rows // (2 * len(BUILT_IN)), max(1, spare // (2 * len(BUILT_IN)))

    def written(count: int, seed: int) -> Tensor:
        report = generate(
            model, tokenizer, "", num_samples=count, temperature=1.0, max_new_tokens=context,
            ignore_eos=True, seed=seed,
        )  # fmt: skip
        return torch.tensor([row.tokens[: context + 1] for row in report.completions])

    def loss(text: Tensor) -> float:
        return evaluate(model, tokenizer, as_split(text), context).loss

    own_spare = max(1, spare - each_spare * len(BUILT_IN))
    own = written(own_spare + rows - each * len(BUILT_IN), options.seed)
    fitted, held_out, kinds = [own[own_spare:]], [own[:own_spare]], ["the model's own"]
    limit = loss(held_out[0]) + FOREIGN
    for kind, source in BUILT_IN.items():
        text = _spread_rows(
            as_split(tokenizer.encode(source())), each_spare + each, context, tokenizer
        )
        if loss(text[:each_spare]) <= limit:
            fitted.append(text[each_spare:])
            held_out.append(text[:each_spare])
            kinds.append(kind)
    if missing := rows - sum(map(len, fitted)):
        fitted.append(written(missing, options.seed + 1))
    return Calibration(torch.cat(fitted)[shuffle(rows)], as_split(torch.cat(held_out)), kinds)


def unseen_text(tokenizer: Tokenizer) -> tuple[str, Split]:
    """A kind that is not among the built-in calibration texts."""
    return "software licences", as_split(tokenizer.encode(samples.legal()[:20_000]))
