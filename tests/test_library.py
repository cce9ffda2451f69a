"""kvgpt inside someone else's program."""

import csv
import os
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import process, quick_options, random_tokens, tiny

from kvgpt import ROOT
from kvgpt.batch import batch
from kvgpt.common.tidy import evaluating
from kvgpt.fast.cpu import instructions as ops
from kvgpt.fast.cpu.launch import Instruction, encode
from kvgpt.fast.tape import record
from kvgpt.generate import generate
from kvgpt.load import load
from kvgpt.size import size
from kvgpt.tokens.tokenizer import Tokenizer
from kvgpt.train import train


def both_ways(model, tokenizer, **changes):
    settings = {"max_new_tokens": 12, "seed": 1, "compile": True, "ignore_eos": True} | changes
    prompt = "the cache grows " * 3
    alone = generate(model, tokenizer, prompt, **settings)
    served = batch(model, tokenizer, [{"prompt": prompt}], **settings)
    assert alone.path == served["path"] == "cpu-graph"
    return alone.completions[0].token_ids, served["completions"][0]["token_ids"]


def whole_job(out):
    Path("a.csv").write_text("text\n" + "the cache grows with every token\n" * 300)
    loss = train(quick_options("a.csv", out, steps=3, set=["dropout=0.1"]))["val_loss"]
    return loss, both_ways(*load(out, dtype="float32"))


@pytest.mark.parametrize("setting", ["bfloat16", "float64", "meta", "no_grad", "inference"])
def test_the_caller_s_defaults_change_no_result(request, setting):
    expected = whole_job("a")
    if setting in ("no_grad", "inference"):
        with torch.no_grad() if setting == "no_grad" else torch.inference_mode():
            assert whole_job("b") == expected
        return
    if setting == "meta":
        request.addfinalizer(lambda: torch.set_default_device(None))
        torch.set_default_device(setting)
    else:
        request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
        torch.set_default_dtype(getattr(torch, setting))
    assert whole_job("b") == expected
    assert setting in str((torch.get_default_dtype(), torch.get_default_device()))


def test_our_calls_leave_the_process_as_it_was():
    def state():
        random = torch.get_rng_state().tolist(), np.random.get_state()[1].tolist()
        modes = torch.get_num_threads(), torch.is_grad_enabled()
        return random, modes, dict(os.environ), list(warnings.filters), csv.field_size_limit()

    whole_job("a")  # libraries change some of these as they are imported
    torch.manual_seed(5)
    csv.field_size_limit(131_072)
    before = state()
    whole_job("b")
    assert state() == before


def test_each_module_keeps_its_mode_and_dropout_is_off_meanwhile():
    model = tiny(dropout=0.5)
    expected = both_ways(model, Tokenizer())
    model.train().blocks[1].eval()
    modes = [module.training for module in model.modules()]
    assert both_ways(model, Tokenizer()) == expected
    assert [module.training for module in model.modules()] == modes


@pytest.mark.parametrize(
    "start",
    [
        np.int64(10),
        torch.tensor(10),
        torch.tensor([10]),
        torch.tensor([[10], [10]]),
        torch.arange(10, 20),
    ],
)
@torch.no_grad()
def test_a_start_position_may_be_a_tensor(start):
    model, tokens = tiny(), random_tokens(2, 20)
    cache = model.new_cache(2, 32)
    model(tokens[:, :10], 0, cache)
    torch.testing.assert_close(model(tokens[:, 10:], start, cache), model(tokens)[:, 10:])
    with pytest.raises(ValueError, match="shape"):
        model(tokens[:, 10:], torch.tensor([10, 10]), cache)


def test_numpy_numbers_are_settings_like_any_others(text):
    numbers = {"max_new_tokens": np.int64(12), "top_k": np.uint8(5), "ignore_eos": np.True_}
    numbers |= {"temperature": np.float32(0.5), "seed": torch.tensor(1), "stop": np.array(["zz"])}
    expected = both_ways(tiny(), Tokenizer(), top_k=5, temperature=0.5, stop="zz")
    assert both_ways(tiny(), Tokenizer(), **numbers) == expected
    shape = {"n_layer": np.int32(1), "n_embd": np.int64(16), "context": np.int64(16)}
    assert train(quick_options(text, "a", steps=np.int64(2), architecture=shape))["step"] == 2
    assert (
        size(n_layer=np.int64(2), n_head=2, head_dim=8, tokens=np.int64(9))["bytes_per_token"]
        == 128
    )


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork here")
def test_a_forked_worker_answers_as_its_parent_does():
    code = """
import multiprocessing
from conftest import tiny
from test_library import Tokenizer, both_ways
model = tiny(n_embd=384, vocab_size=2000)
def job(_):
    return both_ways(model, Tokenizer())
expected = job(0)
with multiprocessing.get_context("fork").Pool(1) as pool:
    assert pool.map_async(job, [0]).get(60) == [expected]
"""
    done = process("-c", code, env={"PYTHONPATH": f"{ROOT}{os.pathsep}{ROOT / 'tests'}"})
    assert done.returncode == 0, done.stderr


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork here")
def test_a_worker_may_import_us_after_the_fork():
    code = """
import multiprocessing, torch
torch.ones(999, 999) @ torch.ones(999, 999)
def job(_):
    from conftest import tiny
    from test_library import Tokenizer, both_ways
    return both_ways(tiny(), Tokenizer())
with multiprocessing.get_context("fork").Pool(1) as pool:
    assert pool.map_async(job, [0]).get(60) == [job(0)]
"""
    done = process("-c", code)
    assert done.returncode == 0, done.stderr


def test_dropout_stays_off_until_the_last_of_two_overlapping_calls_ends():
    model = tiny(dropout=0.3).train()
    first, second = evaluating(model), evaluating(model)
    first.__enter__()
    with second:
        first.__exit__(None, None, None)
        assert not model.drop.training
    assert model.drop.training


def test_a_caller_s_autocast_stays_outside(run):
    expected = both_ways(*load(run, "cpu", "float32"))
    with torch.autocast("cpu", torch.bfloat16):
        assert both_ways(*load(run, "cpu", "float32")) == expected
        assert torch.is_autocast_enabled("cpu")


@torch.inference_mode()
def test_a_replay_checks_its_indices_as_pytorch_would():
    model, tokens, pos = tiny(), random_tokens(1, 1), torch.tensor([[3]])
    cache = model.new_cache(1, 8)
    replay = record(lambda: model(tokens, pos, cache))
    pos.fill_(-1)
    replay()
    assert cache.layers[0].buffers[0][:, :, 7].any()
    pos.fill_(8)
    with pytest.raises(IndexError, match="index 8"):
        replay()


@pytest.mark.parametrize("out", [torch.empty(1, 8).bfloat16(), torch.empty(1, 8, device="meta")])
def test_a_kernel_refuses_a_buffer_that_it_would_overrun(out):
    merging = Instruction([ops.MERGE, 0, 1, 1, 1, 8], [out])
    with pytest.raises(TypeError, match="operand 0"):
        encode([merging])
