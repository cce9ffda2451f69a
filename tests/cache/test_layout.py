"""The description of a cache, against the tensors that are really allocated."""

import gc

import pytest
import torch
from conftest import tiny
from edits import SHAPES, VARIANT_SHAPES

from kvgpt.cache.describe import describe, measure, number_bytes
from kvgpt.decoding.session import Session
from kvgpt.generate import generate
from kvgpt.model import GPT, Attention
from kvgpt.tokens.tokenizer import Tokenizer


@pytest.mark.parametrize("length", [1, 8, 40])
@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("shape", SHAPES + VARIANT_SHAPES)
def test_the_described_bytes_are_the_allocated_bytes(shape, dtype, int8, length):
    model = tiny(dtype, **shape)
    allocated = model.new_cache(3, length, int8=int8).nbytes
    assert measure(model, 3, length, 8 * int8) == allocated
    assert 3 * describe(model).sequence_bytes(length, *number_bytes(model, 8 * int8)) == allocated


def test_the_report_follows_an_edit_to_the_cache_s_dtype(monkeypatch):
    new_cache, remember = GPT.new_cache, Attention.remember

    def narrow(*args, **options):
        return new_cache(*args, **options | {"dtype": torch.half})

    def widened(self, *args):
        streams, key_pos = remember(self, *args)
        return [x.float() for x in streams], key_pos

    monkeypatch.setattr(GPT, "new_cache", narrow)
    monkeypatch.setattr(Attention, "remember", widened)
    report = generate(tiny(), Tokenizer(), "abc", max_new_tokens=2, ignore_eos=True).as_json()
    assert report["cache_formula"].endswith("x 2 bytes = 128 bytes")
    assert (report["cache_bytes_used"], report["cache_bytes_allocated"]) == (4 * 128, 5 * 128)


def test_a_report_does_not_keep_its_session_alive():
    def sessions():
        gc.collect()
        return sum(type(x) is Session for x in gc.get_objects())

    before = sessions()
    report = generate(tiny(), Tokenizer(), "a", max_new_tokens=3, compile=True)
    assert (report.path, sessions() <= before) == ("cpu-graph", True)
