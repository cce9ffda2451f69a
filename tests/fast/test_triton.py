"""All that can be checked of the CUDA path with no GPU."""

from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from conftest import process, tiny
from edits import SHAPES, VARIANT_SHAPES, paged_cache
from torch._subclasses import FakeTensorMode

from kvgpt.generate import sample
from kvgpt.options import Sampling
from kvgpt.train import batch_loss
from kvgpt.training.loss import in_chunks


@pytest.mark.parametrize(("job", "interpreted"), [("interpret", "1"), ("build", "0")])
def test_the_kernel_is_right_in_the_interpreter_and_builds_for_sm_75_86_and_90(job, interpreted):
    pytest.importorskip("triton")
    done = process(
        Path(__file__).with_name("gpu_free_checks.py"), job, env={"TRITON_INTERPRET": interpreted}
    )
    assert done.returncode == 0, done.stderr[-4000:]


@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize("shape", SHAPES + VARIANT_SHAPES)
def test_a_step_stays_on_its_device_and_never_reads_a_value(shape, int8, monkeypatch):
    """Meta tensors have no values, so whatever would break a CUDA graph fails here."""
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())  # it knows no meta
    model = tiny(vocab_size=264, **shape).to("meta")
    caches = model.new_cache(2, 32, int8=int8), paged_cache(model, 2, 32, int8)(32)
    with FakeTensorMode(allow_non_fake_inputs=True):
        tokens = torch.zeros(2, 9, dtype=torch.long, device="meta")
        for cache in caches:
            with torch.no_grad():
                logits = model(tokens[:, :1], tokens[:, :1], cache)[:, 0]
            picked = sample(logits, logits[:, :1], Sampling(top_p=0.9, top_k=5 * int8))
            assert (picked.shape, picked.device.type) == ((2, 1), "meta")
        loss = batch_loss(model, tokens, in_chunks)
        assert all(g.is_meta for g in torch.autograd.grad(loss, list(model.parameters())))
