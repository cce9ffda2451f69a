"""Weights in 8 bits, against an ordinary model that holds the same rounded numbers."""

import copy
import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from conftest import random_tokens, tiny
from edits import SHAPES, VARIANT_SHAPES
from hypothesis import given
from hypothesis import strategies as st

from kvgpt.fast.cpu.launch import multiply_by_int8
from kvgpt.fast.tape import record
from kvgpt.generate import generate
from kvgpt.load import load
from kvgpt.storage import checkpoint
from kvgpt.storage.int8_weights import padded_width, quantise
from kvgpt.storage.weights import copied, weight_bytes
from kvgpt.tokens.tokenizer import Tokenizer

GREEDY = {"temperature": 0, "max_new_tokens": 12, "ignore_eos": True}


def in_8_bits(model, dtype=torch.float32):
    return copied(model, dtype, int8=True)


def expanded(model):
    return copied(model, torch.float32)


def rounded(matrix, dtype=torch.float32):
    room = torch.empty(len(matrix), padded_width(matrix.shape[1]), dtype=torch.int8)
    return quantise([matrix], room, dtype)


def tokens(report):
    return [row.tokens for row in report.completions]


def test_each_number_is_within_half_a_step_of_its_row():
    matrix = torch.randn(40, 50, generator=torch.Generator().manual_seed(0))
    matrix *= torch.logspace(-3, 3, 40)[:, None]
    matrix[7] = 0
    error = (rounded(matrix).clone() - matrix).abs().amax(dim=1)
    assert (error <= 0.51 * matrix.abs().amax(dim=1) / 127).all()


@given(
    st.sampled_from([1, 2, 5, 8, 12, 16, 19, 80]),
    st.integers(3, 70),
    st.sampled_from([8, 32, 50, 96]),
    st.sampled_from([torch.float32, torch.bfloat16, torch.float16]),
)
@torch.inference_mode()
def test_every_product_matches_float64(rows, outputs, width, dtype):
    random = torch.Generator().manual_seed(rows)
    weight = rounded(torch.randn(outputs, width, generator=random), dtype)
    x, bias = (torch.randn(n, generator=random).to(dtype) for n in [(rows, width), outputs])
    exact = F.linear(x.double(), weight.numbers * weight.scales[:, None].double(), bias.double())
    slack = exact.abs().max() * (2e-4 if dtype == torch.float32 else 2e-2)
    replayed = record(lambda: F.linear(x, weight, bias))()
    for y in (F.linear(x, weight, bias), multiply_by_int8(x, weight, bias), replayed):
        assert (y - exact).abs().max() <= slack


@pytest.mark.parametrize("rows", [1, 3, 16])
def test_a_long_row_of_large_numbers_does_not_overflow_and_nan_is_not_lost(rows):
    weight, x = rounded(torch.ones(8, 16_384)), torch.ones(rows, 16_384)
    torch.testing.assert_close(multiply_by_int8(x, weight, None), x @ weight.T, rtol=1e-3, atol=0)
    for bad in (torch.nan, torch.inf):
        x[0, 5] = bad
        assert not multiply_by_int8(x, weight, None)[0].isfinite().any()


@pytest.mark.parametrize("shape", SHAPES + VARIANT_SHAPES)
def test_every_path_writes_what_the_rounded_model_would(shape):
    model, prompts = in_8_bits(tiny(**shape)), ["a prompt that is longer than one piece", "b"]
    for some in (prompts, prompts[:1]):
        expected = tokens(generate(expanded(model), Tokenizer(), some, compile=False, **GREEDY))
        for fast in (False, True):
            report = generate(model, Tokenizer(), some, compile=fast, **GREEDY)
            assert tokens(report) == expected
            assert report.path == ("cpu-graph" if fast else "plain")


def test_the_memory_is_halved_and_stays_so():
    whole = tiny(torch.bfloat16, n_embd=256, n_head=4, tie_embeddings=True)
    model = in_8_bits(whole, torch.bfloat16)
    report = generate(model, Tokenizer(), "a", compile=True, **GREEDY).as_json()
    assert report["weight_bytes"] < 0.52 * weight_bytes(whole)
    assert report["cache_bytes_per_token"] == 2 * 2 * 2 * 64 * 2
    assert all(getattr(weight, "dense", None) is None for weight in model.parameters())


@torch.no_grad()
def test_they_can_be_copied_and_not_changed():
    model, text = in_8_bits(tiny()), random_tokens(1, 9)
    assert copy.deepcopy(model)(text).equal(model(text))
    with pytest.raises(TypeError, match="cannot be changed"):
        model.embed.weight.mul_(2)


@pytest.mark.parametrize("cache", [[], ["--int8-cache"], ["--int4-cache"]])
def test_the_commands_take_the_flag(kvgpt, text, cache):
    checkpoint.save(Path("run"), tiny(head_dim=16), Tokenizer())
    checkpoint.save(
        Path("same"), expanded(load("run", "cpu", "float32", False, True)[0]), Tokenizer()
    )
    Path("r.jsonl").write_text(json.dumps({"prompt": "the cache"}))
    flags = ["--temperature", 0, "--max-new-tokens", 8, "--compile"]
    for command, *rest in (
        ["generate", "--prompt", "the cache", *flags],
        ["batch", "r.jsonl", *flags],
    ):
        rest += ["--dtype", "float32", *cache]
        found = kvgpt.json(command, "run", *rest, "--int8-weights")
        expected = kvgpt.json(command, "same", *rest)
        assert found["path"] == "cpu-graph"
        assert found["weight_bytes"] < 0.4 * expected["weight_bytes"]
        assert found["completions"][0]["token_ids"] == expected["completions"][0]["token_ids"]
    flags = ["--data", text, "--max-tokens", 300, "--compile", *cache, "--keep", 0.5]
    found = kvgpt.json("eval", "run", *flags, "--int8-weights")["loss"]
    assert found == pytest.approx(kvgpt.json("eval", "same", *flags)["loss"], rel=3e-3)
