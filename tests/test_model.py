import ast
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from conftest import random_tokens, tiny
from edits import SHAPES, biased_scores
from hypothesis import given
from hypothesis import strategies as st

from kvgpt import ROOT
from kvgpt.lab.contract import in_chunks
from kvgpt.model import GPT, GPTConfig, Rotary

shapes = st.builds(
    lambda kv, group, **rest: {"n_kv_head": kv, "n_head": kv * group, "head_dim": 8} | rest,
    kv=st.integers(1, 3),
    group=st.integers(1, 4),
    attention=st.sampled_from(["grouped", "latent"]),
    window=st.sampled_from([0, 1, 3, 8]),
    full_layers=st.sampled_from([(), (1,)]),
    positions=st.sampled_from(["rope", "learned"]),
)


def turned(x, theta=10_000.0):
    """RoPE on (T, D), by complex numbers."""
    half = x.shape[1] // 2
    angle = np.arange(len(x))[:, None] * theta ** (-np.arange(half) / half)
    z = (x[:, :half] + 1j * x[:, half:]) * np.exp(1j * angle)
    return np.hstack([z.real, z.imag])


def one_head(q, k, v, window):
    rows = []
    for t in range(len(q)):
        seen = slice(max(0, t + 1 - window) if window else 0, t + 1)
        weights = np.exp(k[seen] @ q[t] / np.sqrt(q.shape[1]))
        rows.append(weights / weights.sum() @ v[seen])
    return np.array(rows)


def attention_of(model):
    attn, x = model.blocks[0].attn, torch.randn(1, 11, 48, generator=torch.manual_seed(0))
    pos = torch.arange(11)[None]
    weights = {name: w.double().numpy() for name, w in attn.state_dict().items()}
    return attn(x, pos, Rotary(model.config, pos), None)[0].detach(), x[0].double().numpy(), weights


@pytest.mark.parametrize("window", [0, 4])
@pytest.mark.parametrize(("H", "KV"), [(4, 4), (9, 3), (32, 4), (6, 1)])
def test_attention_equals_a_float64_loop_over_heads(H, KV, window):
    actual, x, w = attention_of(tiny(n_head=H, n_kv_head=KV, head_dim=8, window=window))
    parts = np.split(x @ w["qkv.weight"].T, H + 2 * KV, axis=1)
    heads = []
    for h in range(H):
        shared = h // (H // KV)
        k, v = parts[H + shared], parts[H + KV + shared]
        heads.append(one_head(turned(parts[h]), turned(k), v, window))
    np.testing.assert_allclose(actual, np.hstack(heads) @ w["out.weight"].T, atol=1e-5)


def test_latent_attention_equals_its_expanded_keys_and_values():
    actual, x, w = attention_of(tiny(attention="latent", head_dim=8, latent_dim=12))
    latent, rotary = np.split(x @ w["compress.weight"].T, [12], axis=1)
    latent = latent / np.sqrt((latent**2).mean(1, keepdims=True) + 1e-5) * w["latent_norm.weight"]
    heads = []
    for h, q in enumerate(np.split(x @ w["query.weight"].T, 6, axis=1)):
        k = np.hstack([latent @ w["to_key"][h].T, turned(rotary)])
        heads.append(
            one_head(np.hstack([q[:, :8], turned(q[:, 8:])]), k, latent @ w["to_value"][h], 0)
        )
    np.testing.assert_allclose(actual, np.hstack(heads) @ w["out.weight"].T, atol=1e-5)


def test_gqa_equals_mha_with_repeated_heads():
    gqa = tiny(n_head=6, n_kv_head=2)
    mha, weights = GPT(replace(gqa.config, n_kv_head=6)), gqa.state_dict()
    for name in [name for name in weights if "qkv" in name]:
        q, kv = weights[name].unflatten(0, (-1, 8)).split([6, 4])
        weights[name] = torch.cat([q, kv.repeat_interleave(3, dim=0)]).flatten(0, 1)
    mha.load_state_dict(weights)
    tokens = random_tokens(2, 20)
    torch.testing.assert_close(gqa(tokens), mha(tokens), atol=1e-5, rtol=0)


@given(shapes, st.lists(st.integers(1, 12), min_size=1, max_size=6))
def test_cached_logits_equal_uncached_for_any_chunking(shape, sizes):
    model, tokens = tiny(**shape), random_tokens(2, sum(sizes))
    cache = model.new_cache(2, sum(sizes))
    places = [x.data_ptr() for layer in cache.layers for x in layer.buffers]
    torch.testing.assert_close(
        in_chunks(model, tokens, sizes, cache.view), model(tokens), atol=1e-4, rtol=0
    )
    assert places == [x.data_ptr() for layer in cache.layers for x in layer.buffers]


@given(shapes, st.lists(st.integers(1, 20), min_size=2, max_size=4), st.integers(1, 5))
@torch.no_grad()
def test_rows_of_different_lengths_equal_their_solo_runs(shape, lengths, new):
    model, tokens = tiny(**shape), random_tokens(len(lengths), 25)
    cache = model.new_cache(len(lengths), 25)
    for row, n in enumerate(lengths):
        model(tokens[row : row + 1, :n], 0, cache.view(n, slice(row, row + 1)))
    pos = torch.tensor(lengths)[:, None] + torch.arange(new)
    logits = model(tokens.gather(1, pos), pos, cache)
    for row, n in enumerate(lengths):
        solo = model(tokens[row : row + 1, : n + new])[0, n:]
        torch.testing.assert_close(logits[row], solo, atol=1e-4, rtol=0)


@pytest.mark.parametrize(("dtype", "size"), [(torch.float32, 4), (torch.bfloat16, 2)])
@pytest.mark.parametrize("KV", [6, 2, 1])
def test_allocated_bytes_equal_the_formula(KV, dtype, size):
    model = tiny(dtype, n_kv_head=KV)
    assert model.new_cache(3, 50).nbytes == 3 * 50 * 2 * 2 * KV * 8 * size
    assert model.new_cache(3, 50, int8=True).nbytes == 3 * 50 * 2 * 2 * KV * (8 + size)


def test_windows_and_latents_really_take_less():
    assert tiny(window=8, full_layers=(0,)).new_cache(1, 100).nbytes == (100 + 8) * 2 * 2 * 8 * 4
    assert tiny(attention="latent").new_cache(1, 100).nbytes == 100 * 2 * (8 + 4) * 4


@pytest.mark.parametrize("window", [0, 5])
def test_an_8_bit_cache_is_close_and_the_same_in_any_chunks(window):
    model, tokens = tiny(window=window), random_tokens(2, 20)
    whole, steps = (
        in_chunks(model, tokens, s, model.new_cache(2, 20, int8=True).view)
        for s in ([20], [1] * 20)
    )
    assert 0 < (whole - model(tokens)).abs().max() < 0.1
    torch.testing.assert_close(whole, steps, atol=5e-3, rtol=0)


def test_writing_past_the_end_fails_instead_of_wrapping():
    model = tiny()
    with pytest.raises(IndexError):
        model(random_tokens(1, 1), torch.tensor([[8]]), model.new_cache(1, 8))


def test_a_cache_needs_positions():
    with pytest.raises(ValueError, match="no cursor"):
        tiny()(random_tokens(1, 1), cache=tiny().new_cache(1, 8))


def test_rope_tells_far_positions_apart_in_16_bits():
    rope = Rotary(tiny(torch.bfloat16).config, torch.tensor([[30_000, 30_001]]))
    x = rope(torch.ones(1, 1, 2, 8, dtype=torch.bfloat16))
    np.testing.assert_allclose(x[0, 0].float(), turned(np.ones((30_002, 8)))[-2:], atol=0.02)


@pytest.mark.parametrize(
    ("shape", "words"),
    [
        ({"n_head": 4, "n_kv_head": 3}, r"\[1, 2, 4\]"),
        ({"n_head": 3}, "must divide n_embd"),
        ({"n_layer": 0}, "positive"),
        ({"head_dim": 7}, "even"),
        ({"dropout": float("nan")}, "dropout"),
        ({"attention": "other"}, "grouped"),
    ],
)
def test_impossible_shapes_are_explained(shape, words):
    with pytest.raises(ValueError, match=words):
        GPTConfig(**shape)


@pytest.mark.parametrize("biased", [False, True])
@pytest.mark.parametrize("shape", SHAPES)
def test_the_four_steps_equal_the_fused_call(monkeypatch, shape, biased):
    if biased:
        biased_scores(monkeypatch)
    model, tokens = tiny(**shape), random_tokens(2, 20)
    fused = model(tokens)
    monkeypatch.setattr("kvgpt.model.FUSED_ATTENTION", False)
    monkeypatch.setattr("torch.nn.functional.scaled_dot_product_attention", None)
    torch.testing.assert_close(model(tokens), fused)


def test_attention_weights_are_shares_of_the_visible_tokens():
    windowed, full = tiny(window=3, full_layers=(1,)).attention_weights(random_tokens(2, 9))
    causal = torch.ones(2, 6, 9, 9).tril()
    assert (full > 0).equal(causal.bool())
    assert (windowed > 0).equal(causal.triu(-2).bool())
    torch.testing.assert_close(full.sum(-1), torch.ones(2, 6, 9))


def test_a_flat_list_of_one_position_for_each_row_is_refused():
    with pytest.raises(ValueError, match="shape"):
        tiny()(random_tokens(3, 3), torch.tensor([0, 0, 0]))


def test_model_py_can_be_copied_out_alone():
    nodes = list(ast.walk(ast.parse((ROOT / "model.py").read_text(encoding="utf-8"))))
    names = [a.name for n in nodes if isinstance(n, ast.Import) for a in n.names]
    names += [n.module for n in nodes if isinstance(n, ast.ImportFrom)]
    assert {name.split(".")[0] for name in names} - sys.stdlib_module_names == {"torch"}
