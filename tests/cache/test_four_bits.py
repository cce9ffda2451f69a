"""The 4-bit cache: its packing, its kernels, and the rule of which tokens are whole."""

import pytest
import torch
from conftest import random_tokens, tiny
from edits import VARIANT_SHAPES
from hypothesis import given
from hypothesis import strategies as st

from kvgpt import model as m
from kvgpt.batch import batch
from kvgpt.cache.describe import measure
from kvgpt.cache.nibbles import pack, unpack
from kvgpt.cache.paged import scattered
from kvgpt.cache.parts import Coded, Part, Spans, attend_to_parts
from kvgpt.decoding.prefill import choose_precision
from kvgpt.fast.tape import record
from kvgpt.generate import generate
from kvgpt.lab.bench import SHAPES
from kvgpt.storage.weights import skeleton
from kvgpt.tokens.tokenizer import Tokenizer

BYTES = Tokenizer()


@given(st.integers(0, 99), st.integers(1, 40), st.sampled_from([1e-3, 1.0, 1e3]))
def test_packing_is_within_half_a_level_and_stays_put(seed, half, size):
    x = size * torch.randn(5, 2 * half, generator=torch.Generator().manual_seed(seed))
    data, scales = pack(x, torch.float32)
    back = unpack(data, torch.float32) * scales
    assert (data.nbytes, ((back - x).abs() <= 0.501 * scales).all()) == (5 * half, True)
    assert pack(back, torch.float32)[0].equal(data)


@pytest.mark.parametrize("bits", [16, 8, 4])
@pytest.mark.parametrize("G", [1, 3, 5])
@pytest.mark.parametrize("D", range(16, 161, 16))
@torch.inference_mode()
def test_the_cpu_kernel_reads_uneven_heads_of_any_width(bits, G, D):
    torch.manual_seed(0)
    counts = torch.tensor([[0, 1, 130], [17, 64, 33]])
    starts = counts.flatten().cumsum(0).view(2, 3) - counts

    def stream():
        x = torch.randn(int(counts.sum()), D)
        if bits == 8:
            return Coded((x * 20).to(torch.int8), torch.rand(len(x), 1) / 20)
        return Coded(*pack(x, torch.float32), True) if bits == 4 else Coded(x.bfloat16())

    k, v, (q, k2, v2) = stream(), stream(), (torch.randn(2, 3, n, D) for n in (G, 3, 3))
    step = q.abs().amax(-1, keepdim=True) / 32_767
    q = (q / step).round() * step  # so a kernel that rounds queries to 16 bits loses nothing
    spans, mask = Spans(torch.stack([starts, counts], -1), 130), torch.ones(1, 1, 1, 3).bool()
    parts = [Part(k, v, spans=spans), Part(Coded(k2), Coded(v2), mask)]
    replay = record(lambda: attend_to_parts(q, parts, None))
    q.mul_(2)
    found, keys, values = replay(), k.decoded(torch.float64), v.decoded(torch.float64)
    for b, h in torch.cartesian_prod(torch.arange(2), torch.arange(3)).tolist():
        own = slice(starts[b, h], starts[b, h] + counts[b, h])
        weights = (q[b, h].double() @ torch.cat([keys[own], k2[b, h]]).T / D**0.5).softmax(-1)
        expected = weights @ torch.cat([values[own], v2[b, h]])
        torch.testing.assert_close(found[b, h].double(), expected, atol=1e-4, rtol=0)
    assert replay.pytorch_calls == 0


@torch.no_grad()
def test_each_query_reads_its_first_and_latest_tokens_whole_and_the_rest_rounded():
    model, tokens = tiny(n_layer=1, head_dim=16), random_tokens(1, 70)
    precision, attn = choose_precision(4, model, BYTES), model.blocks[0].attn
    x, pos = model.blocks[0].attn_norm(model.embed(tokens)), torch.arange(70)[None]
    rope = m.Rotary(model.config, pos)
    q, k, v = attn.project(x)

    def rounded(basis, x):
        data, scales = pack(basis.enter(x), torch.float32)
        return basis.leave(unpack(data, torch.float32) * scales)

    whole = [rope(k), v]
    rough = list(map(rounded, precision.bases[0], whole))
    outputs = []
    for t in range(70):
        exact = ((pos < 4) | (pos > t - 32)).mT
        k, v = (torch.where(exact, *pair)[:, :, : t + 1] for pair in zip(whole, rough, strict=True))
        outputs.append(m.attend(rope(q)[:, :, t : t + 1], k, v, torch.ones(1, 1, 1, t + 1).bool()))
    expected = attn.join_heads(torch.cat(outputs, 2))
    found = attn(x, pos, rope, precision.new_cache(model, 1, 70).layers[0])
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    assert not torch.allclose(found, attn(x, pos, rope, None), atol=1e-3)


@pytest.mark.parametrize("shape", [{}, {"window": 45}, {"window": 5}, {"attention": "latent"}])
@torch.no_grad()
def test_prefill_decode_and_pages_give_one_result(shape):
    model, tokens = tiny(n_layer=1, head_dim=16, **shape), random_tokens(2, 90)
    precision = choose_precision(4, model, BYTES)
    pool, tables = scattered(model, 2, 90, 8, precision)
    found = []
    for sizes, paged in [(90, False), (1, False), ([40, 1, 3, 46], True)]:
        cache, start, logits = precision.new_cache(model, 2, 90), 0, []
        for chunk in tokens.split(sizes, 1):
            end = start + chunk.shape[1]
            logits.append(
                model(chunk, start, pool.view(end, *tables) if paged else cache.view(end))
            )
            start = end
        found.append(torch.cat(logits, 1))
    for other in found[1:]:
        torch.testing.assert_close(other, found[0], atol=1e-3, rtol=0)


@pytest.mark.parametrize("shape", [{}, {"window": 50}, *VARIANT_SHAPES], ids=str)
def test_generate_and_batch_agree_on_every_path(shape):
    model, prompts = (
        tiny(head_dim=16, **shape),
        ["a prompt that outgrows the whole tokens, too", "b"],
    )
    settings = {"max_new_tokens": 20, "temperature": 0, "int4_cache": True, "ignore_eos": True}
    found = []
    for fast in (False, True):
        report = generate(model, BYTES, prompts, compile=fast, **settings)
        served = batch(model, BYTES, [{"prompt": x} for x in prompts], compile=fast, **settings)
        assert report.path == served["path"] == ("cpu-graph" if fast else "plain")
        found += [
            [row["token_ids"] for row in x["completions"]] for x in (report.as_json(), served)
        ]
        if fast and shape.get("attention") not in ("sinks", "softcap"):
            assert served["layers_read_in_place"] == served["attention_layers"]
    assert found[1:] == found[:1] * 3


def test_it_takes_under_a_third_of_16_bits():
    model = skeleton(SHAPES["smollm2"])
    small, whole = (measure(model, 1, 4096, bits, torch.bfloat16) for bits in (4, 0))
    assert small == 30 * 2 * 3 * (4096 * (32 + 2) + 36 * 128) < 0.32 * whole


def test_two_precisions_are_refused(kvgpt, run):
    assert "contradict" in kvgpt.refuses("generate", run, "--int4-cache", "--int8-cache")
    assert "contradict" in kvgpt.refuses("generate", run, "--int4-cache", "--no-cache")
