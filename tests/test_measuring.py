"""A measurement must notice what was changed: in the cache, or anywhere in the context."""

from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from conftest import random_tokens, tiny

from kvgpt import model as model_py
from kvgpt.common.errors import UserError
from kvgpt.data.corpus import Split
from kvgpt.evaluate import evaluate
from kvgpt.storage import checkpoint, huggingface
from kvgpt.storage.stock import is_stock
from kvgpt.tokens.tokenizer import Tokenizer


def zeros(streams, key_pos, pos):
    return [x * 0 for x in streams]


def only_in_decoding(streams, key_pos, pos):
    return [x * (pos.shape[1] > 1) for x in streams]


def only_the_past(streams, key_pos, pos):
    """As quantised caches often do, it leaves the tokens that it was just given as they are."""
    old = (key_pos < pos[:, :1])[:, None, :, None]
    return [x.where(~old, x.round()) for x in streams]


@pytest.mark.parametrize("harm", [None, zeros, only_in_decoding, only_the_past])
@pytest.mark.parametrize("shape", [{}, {"window": 5}])
@torch.no_grad()
def test_eval_gives_the_loss_that_decoding_has(monkeypatch, harm, shape):
    model, tokens, update = tiny(**shape), random_tokens(65), model_py.LayerCache.update
    whole = F.cross_entropy(model(tokens[:-1].view(2, 32)).flatten(0, 1), tokens[1:]).item()

    def edited(self, pos, *new):
        streams, key_pos = update(self, pos, *new)
        return harm(streams, key_pos, pos) if harm else streams, key_pos

    monkeypatch.setattr(model_py.LayerCache, "update", edited)
    cache, rows = model.new_cache(2, 32), tokens[:-1].view(2, 32)
    logits = torch.cat([model(rows[:, at : at + 1], at, cache) for at in range(32)], dim=1)
    decoded = F.cross_entropy(logits.flatten(0, 1), tokens[1:]).item()
    score = evaluate(model, Tokenizer(), Split.of(tokens.numpy(), [0], [65]), 32)
    assert score.loss == pytest.approx(decoded, abs=1e-5)
    assert (abs(decoded - whole) > 1e-3) == bool(harm)
    # A ring's prefill does not go through the edited method.
    alike = harm is None or (harm is zeros and not shape)
    assert ("token by token" in score.path) != alike


def edit_rule(monkeypatch, keeps):
    rule = model_py.Attention.visible

    def visible(self, pos, key_pos):
        return rule(self, pos, key_pos) & keeps(pos[:, None, :, None], key_pos[:, None, None, :])

    monkeypatch.setattr(model_py.Attention, "visible", visible)


@pytest.mark.parametrize(
    ("context", "keeps"),
    [
        (256, lambda query, key: query - key < 64),
        (256, lambda query, key: (query - key < 100) | (query - key > 120)),
        (1024, lambda query, key: (query < 1000) | (key > 500)),
        (8192, lambda query, key: query - key < 4096),
        (131_072, lambda query, key: (query - key < 32_768) | (key < 4)),
    ],
)
def test_an_edit_far_into_the_context_stops_loading_and_export(monkeypatch, context, keeps):
    model = tiny(context=context, mlp="swiglu")
    checkpoint.save(Path("run"), model, Tokenizer())
    assert checkpoint.read_model(Path("run")).config == model.config
    edit_rule(monkeypatch, keeps)
    with pytest.raises(UserError, match="no longer computes"):
        checkpoint.read_model(Path("run"))
    with pytest.raises(UserError, match="has been edited"):
        huggingface.export(model, Tokenizer(), Path("out"))


def test_an_edit_beyond_the_context_stops_nothing(monkeypatch):
    checkpoint.save(Path("run"), tiny(context=64, mlp="swiglu"), Tokenizer())
    edit_rule(monkeypatch, lambda query, key: query - key < 200)
    huggingface.export(checkpoint.read_model(Path("run")), Tokenizer(), Path("out"))
    assert Path("out/config.json").exists()


@pytest.mark.parametrize("context", [256, 8192, 131_072])
def test_another_machine_s_rounding_is_no_edit(monkeypatch, context):
    model, power = tiny(context=context, head_dim=64), torch.Tensor.__rpow__
    for block in model.blocks:
        block.attn.qkv.weight.data *= 3  # sharp attention, which feels an angle's error most
    checkpoint.save(Path("run"), model, Tokenizer())

    def off_by_a_digit(exponent, base):
        exact = power(exponent, base)
        return exact.nextafter(exact * 2).where(exponent > 0, exact)

    monkeypatch.setattr(torch.Tensor, "__rpow__", off_by_a_digit)
    assert checkpoint.read_model(Path("run")).config.context == context


def flush_now_and_then(monkeypatch):
    update = model_py.LayerCache.update

    def edited(self, pos, *new):
        if pos.shape[1] == 1 and pos[0, 0] == 12:
            self.buffers[1].zero_()
        return update(self, pos, *new)

    monkeypatch.setattr(model_py.LayerCache, "update", edited)


def cap_the_logits(monkeypatch):
    forward = model_py.GPT.forward
    monkeypatch.setattr(model_py.GPT, "forward", lambda *args: forward(*args).tanh())


def nan_in_decoding(monkeypatch):
    forward = model_py.MLP.forward
    monkeypatch.setattr(model_py.MLP, "forward", lambda s, x: forward(s, x) / (x.shape[1] > 1))


@pytest.mark.parametrize("edit", [flush_now_and_then, cap_the_logits, nan_in_decoding])
@torch.no_grad()
def test_eval_feels_an_edit_that_only_a_decode_step_meets(monkeypatch, edit):
    model, tokens = tiny(), random_tokens(33)
    edit(monkeypatch)
    cache = model.new_cache(1, 32)
    logits = torch.cat([model(tokens[None, at : at + 1], at, cache)[0] for at in range(32)])
    score = evaluate(model, Tokenizer(), Split.of(tokens.numpy(), [0], [33]), 32)
    expected = F.cross_entropy(logits, tokens[1:]).item()
    assert score.loss == pytest.approx(expected, abs=1e-5, nan_ok=True)


def window_in_later_layers(monkeypatch):
    build = model_py.Attention.__init__

    def edited(self, config, layer):
        build(self, config, layer)
        self.window = 4 if layer == 3 else self.window

    monkeypatch.setattr(model_py.Attention, "__init__", edited)


def forbid_a_token(monkeypatch):
    logits = model_py.GPT.logits

    def edited(self, features):
        return logits(self, features) - 20 * (torch.arange(self.config.vocab_size) == 32)

    monkeypatch.setattr(model_py.GPT, "logits", edited)


@pytest.mark.parametrize("edit", [cap_the_logits, window_in_later_layers, forbid_a_token])
def test_an_edit_to_any_layer_or_logit_is_not_stock(monkeypatch, edit):
    assert is_stock(tiny(n_layer=4))
    edit(monkeypatch)
    assert not is_stock(tiny(n_layer=4))
