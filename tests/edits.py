"""Model shapes and edits to model.py that every fast path must handle, and ways to run them."""

import torch

from kvgpt import model as model_py
from kvgpt.batch import batch
from kvgpt.cache.paged import scattered
from kvgpt.cache.precision import Precision
from kvgpt.generate import generate
from kvgpt.tokens.tokenizer import Tokenizer

SHAPES = [
    {"qk_norm": True, "mlp": "swiglu"},
    {"attention": "latent", "head_dim": 16, "window": 9},
    {"mlp": "gelu", "norm": "layer", "bias": "all", "positions": "learned", "n_kv_head": 6},
    {"n_kv_head": 1, "window": 7, "full_layers": (1,)},
]
# The shipped variants, with settings that make a short text show what each one changes.
VARIANT_SHAPES = [
    {"attention": "sinks", "window": 5, "variant": {"sinks": 2}},
    {"attention": "shared", "window": 6, "full_layers": (2, 3), "n_layer": 4},
    {"attention": "delta", "n_layer": 4},
    {"attention": "softcap", "variant": {"cap": 1.5}},
]


def paged_cache(model, rows, length, int8=False):
    """Its rows as a function of how much of them is filled."""
    pool, tables = scattered(model, rows, length, 4, Precision(8 * int8))
    return lambda filled: pool.view(filled, *tables)


def ids(model, **settings):
    report = generate(
        model, Tokenizer(), ["hello there", "a"], max_new_tokens=12, temperature=0, **settings
    )
    return [row.token_ids for row in report.completions], report.path


def batch_ids(model, force=True):
    settings = {"max_new_tokens": 12, "temperature": 0, "compile": force, "cache_memory": "1MB"}
    served = batch(model, Tokenizer(), [{"prompt": "hello there"}, {"prompt": "a"}], **settings)
    return [row["token_ids"] for row in served["completions"]], served["path"]


def without_inductor(monkeypatch):
    """The traced and rewritten graph runs as it is, which is far quicker to prepare."""
    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", lambda module, *_, **__: module)
    torch.compiler.reset()


def biased_scores(monkeypatch):
    """An edit to model.py: each head prefers nearer keys by its own amount."""
    rule = model_py.Attention.visible

    def visible(self, pos, key_pos):
        distance = (pos[:, None, :, None] - key_pos[:, None, None, :]).float()
        slopes = torch.arange(1, self.config.n_head + 1, device=pos.device)[:, None, None] / 4
        return torch.where(rule(self, pos, key_pos), -slopes * distance, -torch.inf)

    monkeypatch.setattr(model_py.Attention, "visible", visible)


class LearnedSinks(model_py.GroupedAttention):
    """As in gpt-oss: each head has one more score, which takes weight and has no value."""

    def __init__(self, config, layer):
        super().__init__(config, layer)
        self.sinks = torch.nn.Parameter(torch.zeros(config.n_head))

    def change(self, scores):
        sinks = (10 * self.sinks)[:, None, None].expand(*scores.shape[:3], 1)
        return torch.cat([scores, sinks.float()], dim=-1)

    def forward(self, x, pos, rope, cache):
        q, k, v = self.project(x)
        (k, v), key_pos = self.remember(cache, pos, rope(k), v)
        scores = self.change(model_py.score(rope(q), k))
        return self.join_heads(model_py.average(scores, v, self.visible(pos, key_pos)))
