"""A test of recall. Text loss mostly rewards the last few tokens; this does not.

A sequence is N facts, each one token that pairs a key with a value, and then all N keys again in
another order. The answer to each is its value. More facts are harder to tell apart, so the N at
which a design gives out shows how much its cache can hold.
"""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kvgpt.model import GPT, GPTConfig
from kvgpt.options import TrainOptions
from kvgpt.training.optim import Optimizer, schedule

FACTS = (4, 8, 16, 32, 64)
KEYS, VALUES = 128, 256
UNKNOWN = VALUES  # in place of the value, in a question
CHANCE = 1 / VALUES
# A real model has a great many things to tell apart. With so few here, heads must be narrow too.
WIDTH, HEAD_WIDTH, MLP_WIDTH, MOST_LAYERS = 64, 4, 64, 4
BATCH_TOKENS, TEST_TOKENS = 512, 8192


class FactEmbedding(nn.Embedding):
    """A key's vector plus a value's. One vector for each fact would take far longer to learn."""

    def __init__(self) -> None:
        super().__init__(KEYS + VALUES + 1, WIDTH)
        nn.init.normal_(self.weight, std=0.3)

    def forward(self, input: Tensor) -> Tensor:
        key, value = input // (VALUES + 1), input % (VALUES + 1)
        return super().forward(key) + super().forward(KEYS + value)


def examples(rows: int, facts: int, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """Tokens (rows, 2 * facts), and the answers (rows, facts) for their second half."""
    keys = torch.rand(rows, KEYS, generator=generator).argsort()[:, :facts]
    values = torch.randint(VALUES, (rows, facts), generator=generator)
    order = torch.rand(rows, facts, generator=generator).argsort()
    stated = keys * (VALUES + 1) + values
    asked = keys.gather(1, order) * (VALUES + 1) + UNKNOWN
    return torch.cat([stated, asked], dim=1), values.gather(1, order)


def small_design(config: GPTConfig, base: GPTConfig) -> GPTConfig:
    """The same attention at the test's size. What differs from `base` stays in proportion."""
    length, n_layer = 2 * max(FACTS), min(config.n_layer, MOST_LAYERS)
    typical_length = 2 * FACTS[len(FACTS) // 2]  # a window covers the same share of this

    def narrowed(width: int) -> int:
        return max(2, 2 * round(width * HEAD_WIDTH / base.head_dim / 2))

    return replace(
        config,
        vocab_size=VALUES,
        context=length,
        n_layer=n_layer,
        n_embd=WIDTH,
        head_dim=narrowed(config.head_dim),
        latent_dim=narrowed(config.latent_dim),
        window=config.window and max(1, config.window * typical_length // config.context),
        full_layers=tuple(layer for layer in config.full_layers if layer < n_layer),
        mlp_dim=MLP_WIDTH,
        norm="layer",  # PyTorch has a fused CPU kernel for this one
        dropout=0.0,
        tie_embeddings=False,
    )


def recall(
    config: GPTConfig, steps: int, rate: float, seed: int, int8: bool, device: torch.device
) -> list[float]:
    """Train a fresh model of a `small_design`, and give its share right for each of FACTS."""
    generator = torch.manual_seed(seed)
    model = GPT(config)
    model.embed = FactEmbedding()
    model.to(device)
    optimizer = Optimizer(model, TrainOptions(muon_lr=rate, adam_lr=rate), torch.float32)
    for step in range(steps):
        facts = FACTS[step % len(FACTS)]
        batch = examples(BATCH_TOKENS // (2 * facts), facts, generator)
        tokens, answers = (x.to(device) for x in batch)
        logits = model.logits(model.features(tokens)[:, facts:])
        F.cross_entropy(logits.flatten(0, 1), answers.flatten()).backward()
        torch.nn.utils.clip_grad_norm_(optimizer.weights, 1.0)
        optimizer.lr_multiplier = schedule(step, steps, None, 0.5)
        optimizer.step()
        optimizer.zero_grad()
    return [_share_right(model.eval(), facts, int8, device) for facts in FACTS]


@torch.no_grad()
def _share_right(model: GPT, facts: int, int8: bool, device: torch.device) -> float:
    """On new examples, and through the cache, as generation would read them."""
    batch = examples(TEST_TOKENS // (2 * facts), facts, torch.Generator().manual_seed(2**32 - 1))
    tokens, answers = (x.to(device) for x in batch)
    logits = model(tokens, 0, model.new_cache(*tokens.shape, int8=int8))
    return float((logits[:, facts:].argmax(-1) == answers).float().mean())
