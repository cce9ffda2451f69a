"""Later calls on one model, short turns, and cores that other programs are using."""

import copy
import gc
import weakref
from types import SimpleNamespace

import pytest
import torch
from conftest import tiny
from edits import SHAPES, VARIANT_SHAPES

from kvgpt import model as model_py
from kvgpt.common import cores
from kvgpt.fast import tape
from kvgpt.generate import generate
from kvgpt.tokens.tokenizer import Tokenizer

SETTINGS = {"max_new_tokens": 10, "ignore_eos": True, "seed": 1, "temperature": 1}


@pytest.fixture
def recordings(monkeypatch):
    made, record = [], tape.record
    monkeypatch.setattr(tape, "record", lambda *x, **y: made.append(1) or record(*x, **y))
    return made


def write(model, prompt="the cache", compile=True, **more):
    report = generate(model, Tokenizer(), prompt, compile=compile, **SETTINGS | more)
    assert report.path == ("cpu-graph" if compile else "plain")
    return report.completions[0].tokens


@pytest.mark.parametrize("cache", [{}, {"int8_cache": True}, {"int4_cache": True}])
@pytest.mark.parametrize("shape", SHAPES + VARIANT_SHAPES)
def test_a_later_call_records_nothing_and_equals_a_first_one(shape, cache, recordings):
    model, prompts = tiny(**shape | {"head_dim": 16}), ["a much longer prompt than the next", "b"]
    expected = write(copy.deepcopy(model), prompts[1], **cache)
    write(model, prompts[0], **cache)
    recordings.clear()
    assert write(model, prompts[1], **cache) == expected
    assert not recordings


def test_growing_prompts_are_not_recorded_again_each_time(recordings):
    model = tiny(torch.bfloat16)
    expected = [write(copy.deepcopy(model), "x" * length) for length in range(1, 9)]
    found = [write(model, "x" * length) for length in (1, 2)]
    recordings.clear()
    assert found + [write(model, "x" * length) for length in range(3, 9)] == expected
    assert not recordings
    report = generate(model, Tokenizer(), "x", compile=True, **SETTINGS)
    assert report.cache_bytes_allocated == 11 * report.cache_bytes_per_token


def in_place(model, _):
    with torch.no_grad():
        model.blocks[0].mlp.out.weight.mul_(-2)


def behind_autograd_s_back(model, _):
    model.blocks[0].mlp.out.weight.data[:8].mul_(-8)


def replaced(model, _):
    model.norm.weight = torch.nn.Parameter(-model.norm.weight.detach())


def hooked(model, _):
    model.blocks[0].register_forward_hook(lambda module, inputs, output: -output)


def with_a_window(model, _):
    model.blocks[1].attn.window = 2


def patched(_, monkeypatch):
    monkeypatch.setattr(model_py.MLP, "forward", lambda self, x: -3 * x)


def patched_function(_, monkeypatch):
    monkeypatch.setattr(model_py, "attend", lambda q, *_: 3 * q)


@pytest.mark.parametrize("exact_in_bf16", [False, True])
@pytest.mark.parametrize(
    "change",
    [in_place, behind_autograd_s_back, replaced, hooked, with_a_window, patched, patched_function],
)
def test_a_later_call_follows_a_change_to_the_model(change, exact_in_bf16, monkeypatch):
    model = tiny(torch.bfloat16).float() if exact_in_bf16 else tiny()
    before = write(model)
    change(model, monkeypatch)
    assert before != write(model) == write(model, compile=False)


def test_what_is_kept_goes_with_the_model():
    model = tiny()
    write(model)
    alive = weakref.ref(model), weakref.ref(model.embed.weight)
    del model
    gc.collect()
    assert [reference() for reference in alive] == [None, None]


@pytest.mark.parametrize("length", [1, 2, 8, 9, 15, 16, 17, 24, 33, 48, 49, 57, 100])
def test_a_prompt_read_in_recorded_pieces_equals_one_pass(length):
    model, prompt = tiny(), ("the cache grows " * 7)[:length]
    assert write(model, prompt) == write(model, prompt, compile=False)
    assert (
        generate(model, Tokenizer(), prompt, compile=True, **SETTINGS).prefill_path == "cpu-graph"
    )


def test_a_variant_that_counts_its_new_tokens_is_not_read_in_pieces(monkeypatch, capsys):
    class Counting(model_py.GroupedAttention):
        def forward(self, x, pos, rope, cache):
            return super().forward(x, pos[:, :1] + torch.arange(x.shape[1]), rope, cache)

    monkeypatch.setitem(model_py.VARIANTS, "counting", Counting)
    model = tiny(attention="counting")
    assert write(model) == write(model, compile=False)
    assert "is not used" in capsys.readouterr().err


@pytest.mark.parametrize(("others", "free"), [(0.0, 4), (0.3, 4), (0.6, 3), (2.0, 2), (4.0, 1)])
def test_cores_that_others_use_are_not_counted(monkeypatch, others, free):
    now = SimpleNamespace(seconds=0.0)
    monkeypatch.setattr(cores.time, "monotonic", lambda: now.seconds)
    monkeypatch.setattr(cores.Load, "read", staticmethod(lambda: (4, others * now.seconds)))
    load = cores.Load()
    now.seconds = 1.0
    assert load.free_cores() == free


def test_giving_way_changes_no_token_and_is_undone(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    model, threads, seen = tiny(torch.bfloat16, n_embd=192), torch.get_num_threads(), []
    monkeypatch.setattr(cores._load, "free_cores", lambda: threads)
    expected = write(model)
    monkeypatch.setattr(cores._load, "free_cores", lambda: 1)
    assert write(model, watch=lambda *_: seen.append(torch.get_num_threads())) == expected
    assert (set(seen), torch.get_num_threads()) == ({1}, threads)


@pytest.mark.parametrize("length", [3, 12, 20])
def test_a_later_prompt_s_logits_are_replayed_too(length, monkeypatch):
    model, calls, linear = tiny(), [], torch.nn.functional.linear
    monkeypatch.setattr(torch.nn.functional, "linear", lambda *x: calls.append(1) or linear(*x))
    write(model, "a longer prompt than the next")
    assert calls
    calls.clear()
    write(model, "b" * length)
    assert not calls
