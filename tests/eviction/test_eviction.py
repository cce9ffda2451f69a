"""A cut cache against a whole one whose dropped keys are masked."""

import pytest
import torch
from conftest import random_tokens, tiny
from edits import biased_scores
from hypothesis import given, settings
from hypothesis import strategies as st

from kvgpt import model as m
from kvgpt.cache.describe import measure
from kvgpt.common.errors import UserError
from kvgpt.data.corpus import Split
from kvgpt.decoding.session import Session
from kvgpt.decoding.texts import Texts
from kvgpt.evaluate import evaluate
from kvgpt.eviction.policies import POLICIES
from kvgpt.generate import decode_step, generate, generation_loop
from kvgpt.options import Generating
from kvgpt.tokens.tokenizer import Tokenizer

BYTES = Tokenizer()
PROMPT = BYTES.decode(random_tokens(400, vocab=128).tolist())


def ids(report):
    return [row.token_ids for row in report.completions]


def uneven(layer):
    """Random, but some heads of some layers want far more than others."""
    noise = torch.rand(layer.positions.shape, generator=torch.Generator().manual_seed(layer.layer))
    return noise * torch.tensor([[1.0], [0.8]]) * (1 + layer.layer / 10)


def kept_positions(evictor, length, layer):
    """For each head, (KV, length): whether it still holds that token."""
    _, positions, _ = evictor.archive.padded(layer, 0)
    kept = torch.zeros(len(positions), length + 1, dtype=torch.bool).scatter_(
        1, positions + 1, True
    )
    kept[:, 1:5] = kept[:, 5 + evictor.shifts[0] :] = True
    return kept[:, 1:]


@pytest.mark.parametrize("fast", [False, True])
@pytest.mark.parametrize("shape", [{}, {"attention": "shared"}, {"positions": "learned"}])
@torch.inference_mode()
def test_it_equals_a_whole_cache_with_the_dropped_keys_masked(shape, fast, monkeypatch):
    monkeypatch.setitem(POLICIES, "uneven", uneven)
    model, tokens = tiny(context=512, **shape), random_tokens(1, 206)
    options = Generating(keep=0.3, evict="uneven", max_new_tokens=6, compile=fast)
    session = Session(model, BYTES, options, 1, 206, decode_step)
    session.cached = [[]]
    session.prefill([tokens[0, :200].tolist()])
    steps = [(tokens[:, t : t + 1], torch.tensor([[t]])) for t in range(200, 206)]
    found = [session.decode(*step, 206).clone() for step in steps]

    whole, counts = model.new_cache(1, 206), []
    model(tokens[:, :200], 0, whole)
    for layer, attn in enumerate(model.attentions()):
        kept = kept_positions(session.evictor, 206, layer * (shape != {"attention": "shared"}))
        counts += kept.sum(1).tolist()
        mask = kept.repeat_interleave(3, 0)[None, :, None]
        attn.visible = lambda *at, mask=mask, attn=attn: m.Attention.visible(attn, *at) & mask
    for logits, step in zip(found, steps, strict=True):
        torch.testing.assert_close(logits, model(*step, whole)[:, 0], atol=1e-4, rtol=0)
    assert max(counts) > 1.3 * min(counts)
    assert session.runner.stepper.coverage.layers_read_in_place == 2 * fast


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("bits", [{}, {"int8_cache": True}, {"int4_cache": True}])
def test_the_memory_really_goes(policy, bits):
    model, settings = tiny(context=2048, head_dim=32), {"max_new_tokens": 2} | bits
    whole = generate(model, BYTES, PROMPT * 5, **settings)
    cut = generate(model, BYTES, PROMPT * 5, keep=0.25, evict=policy, **settings)
    assert cut.cache_bytes_used / whole.cache_bytes_used == pytest.approx(0.25, abs=0.03)
    assert cut.cache_bytes_used <= cut.cache_bytes_allocated < 0.45 * whole.cache_bytes_allocated


@pytest.mark.parametrize("flags", [{"keep": 1}, {"bound": 500}, {"keep": 1, "evict": "keys"}])
def test_with_room_for_everything_the_tokens_are_the_whole_cache_s(flags):
    model, settings = tiny(context=512), {"max_new_tokens": 30, "seed": 1}
    prompts = [PROMPT[:330], "a", "abcde"]
    assert ids(generate(model, BYTES, prompts, **settings, **flags)) == ids(
        generate(model, BYTES, prompts, **settings)
    )


@settings(max_examples=20)
@given(
    st.lists(st.integers(0, 150), min_size=1, max_size=3),
    st.sampled_from([{"keep": 0.3}, {"keep": 0.01}, {"bound": 16}, {"bound": 40, "keep": 0.5}]),
    st.sampled_from(list(POLICIES)),
    st.sampled_from([64, 256]),
)
def test_each_row_gets_the_tokens_that_it_gets_alone(lengths, flags, policy, context):
    model, prompts = tiny(context=context), [PROMPT[:n] for n in lengths]
    usual = {"max_new_tokens": 45, "seed": 0, "evict": policy, "num_samples": 2} | flags
    alone = [row for prompt in prompts for row in ids(generate(model, BYTES, prompt, **usual))]
    assert ids(generate(model, BYTES, prompts, compile=True, **usual)) == alone


@pytest.mark.parametrize("policy", POLICIES)
def test_a_bound_holds_through_long_generation_and_a_chat(policy):
    model, held = tiny(context=1024), []
    options = Generating(bound=40, evict=policy, max_new_tokens=70, ignore_eos=True)
    session, text = Session(model, BYTES, options, 1, 1024, decode_step), []
    for turn in (300, 5, 90):
        text = text + BYTES.encode(PROMPT[:turn])
        texts = Texts(session, [text], lambda report, *_: held.append(report.cache_bytes_used))
        report = generation_loop(session, texts)
        assert report.prefill_tokens <= turn + 1
        text = report.completions[0].tokens
    assert 0.95 * measure(model, 1, 40) < max(held) <= session.cache.nbytes < measure(model, 1, 44)


@torch.inference_mode()
def test_the_attention_that_policies_see_is_the_model_s(monkeypatch):
    model, tokens, seen = tiny(context=512), random_tokens(1, 100), []

    def spy(layer):
        seen.append((layer.attention_seen(), layer.attention_in_rereading(), layer.keys))
        return layer.positions.float()

    monkeypatch.setitem(POLICIES, "spy", spy)
    session = Session(model, BYTES, Generating(keep=0.5, evict="spy"), 1, 356, decode_step)
    session.cached = [[]]
    session.prefill(tokens.tolist())
    cue = BYTES.encode("\n\nRepeat the text above exactly.\n\n")[-32:]
    twice = torch.cat([tokens, torch.tensor([cue]), tokens], 1)
    for (latest, reread, keys), weights in zip(seen, model.attention_weights(twice), strict=True):
        grouped = weights[0].unflatten(0, (2, 3))
        torch.testing.assert_close(latest[:, :89], grouped[:, :, 89:100, :89].mean((1, 2)))
        torch.testing.assert_close(reread, grouped[:, :, 100:, :100].amax((1, 2)))
        assert keys.shape == (2, 100, 8)


def test_eval_feels_a_cut_and_nothing_else():
    model, text = tiny(), Split.of(random_tokens(257).numpy(), [0], [257])
    whole, roomy, cut = (
        evaluate(model, BYTES, text, **flags) for flags in ({}, {"keep": 0.999}, {"keep": 0.25})
    )
    assert abs(roomy.loss - whole.loss) < 0.2 * abs(cut.loss - whole.loss)
    assert 0.25 < cut.cache_bytes_used / whole.cache_bytes_used < 0.32


def test_eval_under_a_bound_scores_with_no_more_than_the_bound(monkeypatch):
    model, text, widths = tiny(), Split.of(random_tokens(129).numpy(), [0], [129]), []
    monkeypatch.setitem(
        POLICIES, "spy", lambda x: widths.append(x.positions.shape[1]) or x.positions.float()
    )
    found = evaluate(model, BYTES, text, bound=16, evict="spy")
    assert (max(widths), found.cache_bytes_used < measure(model, 1, 18)) == (16, True)


@pytest.mark.parametrize(
    ("shape", "reason"),
    [
        ({"window": 9}, "--window 0"),
        ({"attention": "delta", "n_layer": 4}, "fixed state"),
        ({"attention": "softcap"}, "other than `attend`"),
        ({}, "hides or weighs"),
    ],
)
def test_a_model_whose_cache_cannot_be_cut_says_why(shape, reason, monkeypatch):
    if not shape:
        biased_scores(monkeypatch)
    with pytest.raises(UserError, match=reason):
        generate(tiny(**shape), BYTES, PROMPT, keep=0.5)


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        *((["--keep", share], "keep cannot be") for share in ("0", "1.5", "25", "nan", "-0.1")),
        (["--bound", "3"], "bound cannot be"),
        (["--evict", "keys"], "--keep or --bound"),
        (["--keep", "0.5", "--evict", "best"], "only reread"),
        (["--keep", "0.5", "--no-cache"], "contradict"),
    ],
)
def test_bad_flags_are_refused(kvgpt, run, flags, said):
    assert said in kvgpt.refuses("generate", run, *flags)


def test_a_policy_from_a_user_s_file(kvgpt, run, monkeypatch, tmp_path):
    monkeypatch.setitem(POLICIES, "short", None)  # so that it is forgotten afterwards
    flags = ["generate", run, "--prompt", "x" * 20, "--keep", 0.5, "--max-new-tokens", 2]
    flags += ["--evict", "short", "--variant-file", "mine.py"]
    code = "from kvgpt.eviction.policies import POLICIES\nPOLICIES['short'] = lambda layer: "
    (tmp_path / "mine.py").write_text(code + "-layer.keys.norm(dim=-1)")
    assert kvgpt.json(*flags)["cuts"] == 1
    (tmp_path / "mine.py").write_text(code + "layer.keys")
    assert "one score for each" in kvgpt.refuses(*flags)
