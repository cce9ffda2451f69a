"""The values of the CUDA paths, with no GPU.

The steering runs on CPU tensors. PyTorch's three CUDA attention kernels are replaced by float64
arithmetic that follows their source: its layouts, its alignment rules and its causal masks.
"""

import pytest
import torch
import torch.nn.functional as F
from conftest import random_tokens, tiny
from edits import SHAPES, biased_scores, paged_cache
from hypothesis import given
from hypothesis import strategies as st

from kvgpt import model as model_py
from kvgpt.batch.passes import into_passes, padded_rows
from kvgpt.common.errors import root_cause
from kvgpt.decoding import prefill
from kvgpt.decoding.prefill import Reader
from kvgpt.fast import packed, prompts
from kvgpt.fast.gpu import fused
from kvgpt.fast.gpu.steer import steering
from kvgpt.fast.paths import Paths
from kvgpt.fast.sharing import SharedResultChangedError, SharedResults
from kvgpt.train import batch_loss
from kvgpt.training.loss import Loss
from kvgpt.training.speed import speed_up


def by_formula(q, k, v, bias, scale):
    assert q.shape[-1] % 8 == v.shape[-1] % 8 == 0
    assert all(x.stride(-1) == 1 for x in (q, k, v))
    scores = q.double() @ k.double().mT * scale + bias
    return (scores.softmax(-1) @ v.double()).to(q.dtype), scores.logsumexp(-1).float()


def from_bottom_right(q, k):
    T, S = q.shape[2], k.shape[2]
    return torch.full((T, S), -torch.inf).triu(S - T + 1)


def flash(q, k, v, dropout=0.0, is_causal=False, debug=False, *, scale):
    assert is_causal
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    y, sums = by_formula(q, k, v, from_bottom_right(q, k), scale)
    return y, sums, y, y, 0, 0, y, y, y


def efficient_forward(q, k, v, bias, *rest, scale):
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    assert (bias, rest[5], k.shape[:2]) == (None, 2, q.shape[:2])
    y, sums = by_formula(q, k, v, from_bottom_right(q, k), scale)
    return y.transpose(1, 2), sums, y, y, 0, 0


def efficient(q, k, v, bias, with_sums, *rest, scale):
    assert (with_sums, bias.dtype, bias.shape) == (True, q.dtype, (*q.shape[:3], k.shape[2]))
    assert [step % 8 for step in bias.stride()] == [0, 0, 0, 1]
    y, sums = by_formula(q, k, v, bias, scale)
    return y, F.pad(sums, (0, -sums.shape[-1] % 32), value=torch.inf), y, y


@pytest.fixture(autouse=True, scope="module")
def _stand_in_kernels():
    with (
        torch.library._scoped_library("aten", "IMPL") as library,
        pytest.MonkeyPatch.context() as patch,
    ):
        library.impl("_scaled_dot_product_flash_attention", flash, "CPU")
        library.impl("_efficient_attention_forward", efficient_forward, "CPU")
        library.impl("_scaled_dot_product_efficient_attention", efficient, "CPU")
        for module in (fused, prompts):
            patch.setattr(module, "has_fused_kernels", lambda _: True)
        yield


def new_cache(model, rows, length, int8, paged):
    if not paged:
        return model.new_cache(rows, length, int8=int8).view
    return paged_cache(model, rows, length, int8)


def in_steered_chunks(model, tokens, cache, sizes):
    """The logits, and for each chunk whether it ran with no mask."""
    start, logits, maskless = 0, [], []
    for chunk in tokens.split(sizes, 1):
        with steering("causal") as steer:
            logits.append(model(chunk, start, cache(start + chunk.shape[1])))
        maskless.append(steer.built_no_mask)
        start += chunk.shape[1]
    return torch.cat(logits, 1), maskless


@pytest.mark.parametrize("has_flash", [True, False])
@pytest.mark.parametrize(("int8", "paged"), [(False, False), (True, False), (True, True)])
@pytest.mark.parametrize("shape", [*SHAPES, {"attention": "latent"}])
@torch.inference_mode()
def test_a_steered_prompt_equals_the_plain_one(monkeypatch, shape, int8, paged, has_flash):
    monkeypatch.setattr(fused, "has_flash", lambda *_: has_flash)
    monkeypatch.setattr(packed, "scratch_budget", lambda _: 4000)  # so that copies come in parts
    model, tokens = tiny(**shape), random_tokens(2, 40)
    found, maskless = in_steered_chunks(
        model, tokens, new_cache(model, 2, 40, int8, paged), [11, 1, 28]
    )
    expected = model(tokens, 0, model.new_cache(2, 40, int8=int8))
    torch.testing.assert_close(found, expected, atol=0.02 if int8 else 1e-4, rtol=0)
    assert maskless == ["window" not in shape] * 3


def in_place(query, key):
    mask = key <= query
    mask &= key % 5 != 4
    return mask


@pytest.mark.parametrize(
    ("rule", "causal"),
    [
        (lambda query, key: query >= key, True),
        (lambda query, key: torch.logical_and(torch.le(key, query), key >= 0), True),
        (lambda query, key: (key >= 0) & (key // 4 <= query // 4), False),
        (lambda query, key: key <= query + 1, False),
        (lambda query, key: (key != 20) & (key <= query), False),
        (lambda query, key: (key <= query) & ((key > query - 25) | (key < 2)), False),
        (in_place, False),
    ],
)
@torch.inference_mode()
def test_only_a_rule_that_is_causal_loses_its_mask(monkeypatch, rule, causal):
    def visible(self, pos, key_pos):
        return rule(pos[:, None, :, None], key_pos[:, None, None, :])

    monkeypatch.setattr(model_py.Attention, "visible", visible)
    model, tokens = tiny(), random_tokens(1, 40)
    found, maskless = in_steered_chunks(model, tokens, model.new_cache(1, 40).view, [12, 28])
    cache = model.new_cache(1, 40)
    expected = [model(tokens[:, a:b], a, cache.view(b)) for a, b in [(0, 12), (12, 40)]]
    torch.testing.assert_close(found, torch.cat(expected, 1), atol=1e-4, rtol=0)
    assert maskless[-1] == causal


@torch.inference_mode()
def test_slots_that_are_not_filled_keep_their_mask():
    model, tokens = tiny(), random_tokens(1, 10)
    found, maskless = in_steered_chunks(model, tokens, lambda _: model.new_cache(1, 30), [10])
    torch.testing.assert_close(found, model(tokens), atol=1e-4, rtol=0)
    assert maskless == [False]


@pytest.mark.parametrize("has_flash", [True, False])
@pytest.mark.parametrize("shape", [{}, {"attention": "latent"}, {"window": 5}])
def test_fused_training_has_the_plain_gradients(monkeypatch, shape, has_flash):
    monkeypatch.setattr(fused, "has_flash", lambda *_: has_flash)
    plain, tokens = Loss(tiny(**shape), torch.float32, batch_loss), random_tokens(2, 17)
    found, expected = (
        torch.autograd.grad(loss(tokens.flip(1)), list(plain.parameters()))
        for loss in (speed_up(plain, tokens, "fused"), plain)
    )
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-3)


@given(
    st.tuples(st.integers(1, 2), st.integers(1, 3), st.integers(1, 5), st.integers(200, 1500)),
    st.integers(1, 20),
    st.booleans(),
)
def test_split_attention_for_any_shape_and_mask(shape, D, biased):
    torch.manual_seed(0)
    B, KV, G, S = shape
    q, k, v = torch.randn(B, KV, G, D), *torch.randn(2, B, KV, S + 5, D)[..., :S, :]
    mask = torch.arange(S) < torch.tensor([S, 3])[:B, None, None, None]
    bias = torch.where(mask, 0.0, -torch.inf) + torch.randn(KV, G, S) * biased
    found = fused.split_attention(q, k, v, bias if biased else mask, None, SharedResults())
    expected = (q @ k.mT / D**0.5 + bias).softmax(-1) @ v
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("edit", [False, True])
@pytest.mark.parametrize(("int8", "paged"), [(False, False), (True, True)])
@pytest.mark.parametrize("shape", SHAPES)
@torch.inference_mode()
def test_a_split_step_equals_the_plain_one(monkeypatch, shape, int8, paged, edit):
    monkeypatch.setattr(fused, "SHORTEST_SPLIT", 3)
    monkeypatch.setattr(fused, "multiprocessors", lambda _: 20)
    if edit:
        biased_scores(monkeypatch)
    model, tokens = tiny(**shape), random_tokens(2, 30)
    cache = new_cache(model, 2, 40, int8, paged)(37)
    model(tokens, 0, cache)
    step = tokens[:, :1], torch.tensor([[30], [29]]), cache
    with steering("split"):
        found = model(*step)
    torch.testing.assert_close(found, model(*step), atol=0.02 if int8 else 1e-4, rtol=0)


def test_a_shared_result_is_never_changed_behind_its_owner():
    with steering("split"):
        first = torch.arange(4)
        first += 1
        second, third = torch.arange(4), torch.arange(4)
        with pytest.raises(SharedResultChangedError):
            third[1:] *= 2
    assert first.tolist() == [1, 2, 3, 4]
    assert second is third


@pytest.mark.parametrize("edit", [False, True])
@torch.inference_mode()
def test_chunks_shrink_so_that_their_masks_fit_the_budget(monkeypatch, edit):
    if edit:
        biased_scores(monkeypatch)
    model, tokens, masks = tiny(context=600, n_kv_head=1), random_tokens(1, 600), []
    expected, attend = model(tokens)[:, -1], model_py.attend

    def watched(q, k, v, mask):
        masks.append(6 * mask[0, 0].nbytes)  # once it is stacked for the group of 6
        return attend(q, k, v, mask)

    monkeypatch.setattr(model_py, "attend", watched)
    monkeypatch.setattr(prefill, "MASK_BUDGET", 500_000)
    reader = Reader(model, Paths(model, ["plain"]), force=False)
    found = reader.read(model.new_cache(1, 600).view, tokens[0].tolist(), 0)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    assert 40_000 < max(masks) < 500_000


@given(st.lists(st.integers(1, 5000), min_size=1, max_size=300), st.integers(1, 100_000))
def test_every_row_is_in_one_pass_and_no_pass_is_too_large(lengths, room):
    passes = into_passes(lengths, lambda length: length + 7, room)
    assert sorted(row for rows in passes for row in rows) == list(range(len(lengths)))
    for rows in passes:
        assert (
            len(rows) == 1 or padded_rows(len(rows)) * (max(lengths[r] for r in rows) + 7) <= room
        )
    if padded_rows(len(lengths)) * (max(lengths) + 7) <= room:
        assert len(passes) == 1


def test_a_compiler_s_real_complaint_is_found():
    wrapper = RuntimeError("backend='inductor' raised:\nmore")
    wrapper.__cause__ = OSError("C++ compile error\n\nOutput:\nmain.c:1: fatal error: Python.h\n1")
    assert root_cause(wrapper) == "C++ compile error: main.c:1: fatal error: Python.h"
