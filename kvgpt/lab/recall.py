"""A long-range recall task. Text loss mostly rewards the last few tokens; this does not.

Facts, each one token that pairs a key with a value, are planted in the first quarter of a
sequence. After a long stretch of filler every key is asked for, and the answer is its value.
"""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from kvgpt.common.errors import UserError
from kvgpt.model import GPT, GPTConfig
from kvgpt.options import TrainOptions
from kvgpt.training.optim import Optimizer, schedule

KEYS, VALUES, ROWS = 8, 8, 8
CHANCE = 1 / VALUES
QUESTIONS, FILLER = KEYS * VALUES, KEYS * VALUES + KEYS  # where those tokens' ids begin


def examples(rows: int, length: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Tokens (rows, length), and the answers (rows, KEYS) for their last KEYS positions."""

    def shuffled(n: int) -> Tensor:
        return torch.rand(rows, n, generator=generator).argsort()[:, :KEYS]

    values, asked = torch.randint(VALUES, (rows, KEYS), generator=generator), shuffled(KEYS)
    tokens = torch.full((rows, length), FILLER)
    tokens.scatter_(1, shuffled(length // 4), torch.arange(KEYS) * VALUES + values)
    tokens[:, -KEYS:] = QUESTIONS + asked
    return tokens, values.gather(1, asked)


def recall(config: GPTConfig, steps: int, seed: int, int8: bool, device: torch.device) -> float:
    """Train a fresh model of this design on the task, and return its accuracy on new examples."""
    length = config.context
    if length < 4 * KEYS:
        raise UserError(f"the recall task needs a context of at least {4 * KEYS}")
    generator = torch.manual_seed(seed)
    model = GPT(replace(config, vocab_size=FILLER + 8, dropout=0.0)).to(device)
    optimizer = Optimizer(model, TrainOptions(muon_lr=0.01, adam_lr=0.02), torch.float32)
    for step in range(steps):
        tokens, answers = (x.to(device) for x in examples(ROWS, length, generator))
        logits = model.logits(model.features(tokens)[:, -KEYS:])[..., :VALUES]
        F.cross_entropy(logits.flatten(0, 1), answers.flatten()).backward()
        torch.nn.utils.clip_grad_norm_(optimizer.weights, 1.0)
        optimizer.lr_multiplier = schedule(step, steps, None, 0.5)
        optimizer.step()
        optimizer.zero_grad()
    tokens, answers = (x.to(device) for x in examples(128, length, torch.manual_seed(2**32 - 1)))
    with torch.no_grad():  # through the cache, as generation would
        logits = model.eval()(tokens, 0, model.new_cache(len(tokens), length, int8=int8))
    return float((logits[:, -KEYS:, :VALUES].argmax(-1) == answers).float().mean())
