"""Variants that change what is kept, through generation, batching, sizing and the kernels."""

import json
from pathlib import Path

import pytest
import torch
from conftest import random_tokens, tiny
from edits import VARIANT_SHAPES, LearnedSinks
from hypothesis import given, settings
from hypothesis import strategies as st

from kvgpt import model as m
from kvgpt.batch import batch
from kvgpt.cache.describe import measure
from kvgpt.decoding.session import Session
from kvgpt.decoding.texts import Texts
from kvgpt.generate import decode_step, generate, generation_loop
from kvgpt.options import Generating
from kvgpt.size import size
from kvgpt.storage import checkpoint
from kvgpt.tokens.tokenizer import Tokenizer

BYTES = Tokenizer()


class NearAndFar(m.Attention):
    """Two attentions in one, with different caches."""

    def __init__(self, config, layer):
        super().__init__(config, layer)
        self.near, self.far = m.GroupedAttention(config, layer), m.LatentAttention(config, layer)
        self.near.window, self.far.window = 3, 0

    def forward(self, *inputs):
        return self.far(*inputs) + self.near(*inputs)


@pytest.fixture(autouse=True, scope="module")
def _own_variants():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(m.VARIANTS, "nested", NearAndFar)
        patch.setitem(m.VARIANTS, "learned", LearnedSinks)
        yield


SHAPES = [
    *VARIANT_SHAPES,
    {"attention": "delta"},  # too shallow to have a layer with keys and values
    {"attention": "nested", "head_dim": 16},
    {"attention": "learned"},
    {"window": 5, "full_layers": (1,)},
]
each_shape = pytest.mark.parametrize("shape", SHAPES, ids=lambda x: x.get("attention", "mixed"))


def ids(result):
    rows = result["completions"] if isinstance(result, dict) else result.as_json()["completions"]
    return [row["token_ids"] for row in rows]


@each_shape
def test_plain_fast_ragged_and_paged_tokens_are_equal_under_pausing_too(shape):
    model, settings = tiny(**shape), {"max_new_tokens": 40, "seed": 1, "ignore_eos": True}
    prompts = ["a", "the same long beginning, and then this", "the same long beginning, and that"]
    prompts += ["b" * 35, "hello"]
    expected = [ids(generate(model, BYTES, x, cache=False, **settings))[0] for x in prompts]
    rows = [{"prompt": prompt} for prompt in prompts]
    for fast in (False, True):
        ragged = generate(model, BYTES, prompts, compile=fast, **settings)
        memory = str(measure(model, 2, 80))
        paged = batch(
            model, BYTES, rows, compile=fast, cache_memory=memory, block_size=2, **settings
        )
        assert ids(ragged) == ids(paged) == expected
        assert ragged.path == paged["path"] == ("cpu-graph" if fast else "plain")
        for counts in (ragged.paths, paged):
            assert counts["layers_read_in_place"] == counts["attention_layers"] * fast


@pytest.mark.parametrize("shape", SHAPES[1:4] + SHAPES[5:], ids=str)
def test_a_paused_request_is_recomputed_exactly(shape, monkeypatch):
    monkeypatch.setattr("kvgpt.batch.scheduler.HEADROOM", 0)
    model, settings = tiny(**shape), {"max_new_tokens": 50, "seed": 1, "ignore_eos": True}
    rows = [{"prompt": str(i), "num_beams": 1 + i // 5} for i in range(6)]
    rows += [{"prompt": "short", "max_new_tokens": 1}] * 9  # for which a pool has more states
    tight, roomy = (
        batch(model, BYTES, rows, cache_memory=str(measure(model, n, 52)), block_size=2, **settings)
        for n in (4, 40)
    )
    assert (tight["preemptions"] > 0, roomy["preemptions"]) == (True, 0)
    assert ids(tight) == ids(roomy)


requests = st.fixed_dictionaries(
    {
        "prompt": st.builds(
            str.__add__, st.sampled_from(["", "a common beginning, "]), st.text("ab", max_size=9)
        ),
        "max_new_tokens": st.integers(0, 18),
        "num_samples": st.integers(1, 3),
    }
)


@settings(max_examples=25)
@given(
    st.lists(requests, min_size=1, max_size=5),
    st.sampled_from(SHAPES),
    st.sampled_from([24, 128]),
    st.integers(2, 5),
    st.booleans(),
)
def test_each_request_gets_the_tokens_that_it_gets_alone(rows, shape, context, chats, int8):
    model, usual = tiny(context=context, **shape), {"seed": 3, "int8_cache": int8, "compile": False}
    alone = [found for row in rows for found in ids(generate(model, BYTES, **row, **usual))]
    memory = str(measure(model, chats, 48, 8 * int8))
    assert ids(batch(model, BYTES, rows, cache_memory=memory, block_size=4, **usual)) == alone


@each_shape
def test_samples_read_their_prompt_once(shape):
    rows = [{"prompt": "x" * 81, "max_new_tokens": 8, "num_samples": 4}]
    assert batch(tiny(**shape), BYTES, rows, compile=False)["prefill_tokens"] == 80


@each_shape
@pytest.mark.parametrize("int8", [False, True])
def test_size_gives_the_bytes_that_are_allocated(shape, int8):
    model = tiny(**shape)
    checkpoint.save(Path("run"), model, BYTES)
    said = size("run", tokens=50, dtype="float32", int8_cache=int8)
    report = generate(model, BYTES, "x" * 40, max_new_tokens=10, int8_cache=int8).as_json()
    assert said["bytes_per_sequence"] == report["cache_bytes_allocated"]
    assert said["bytes_per_token"] == report["cache_bytes_per_token"]
    growth = said["cache_growth"]
    assert growth == report["cache_growth"]
    assert (
        50 * growth["growing"] + growth["windows"] + growth["fixed"] == said["bytes_per_sequence"]
    )


def test_a_state_is_not_charged_to_every_token(kvgpt):
    checkpoint.save(Path("run"), tiny(attention="delta", n_layer=4), BYTES)
    state = 3 * (2 * 8 * 8 + 3 * 80) * 2 * 4  # layers x numbers x slots x bytes
    found = size("run", dtype="float32")
    assert found["cache_growth"] == {"growing": 128, "windows": 0, "fixed": state}
    Path("r.jsonl").write_text(json.dumps({"prompt": "a", "max_new_tokens": 2}))
    for command in (["size", "run"], ["generate", "run"], ["batch", "run", "r.jsonl"]):
        _, out, err = kvgpt(*command, "--dtype", "float32")
        assert f"128 bytes for every token + {state:,} bytes fixed" in out + err


@each_shape
def test_batch_runs_as_many_chats_as_size_says(shape):
    model = tiny(**shape)
    checkpoint.save(Path("run"), model, BYTES)
    memory = str(measure(model, 9, 64) + 100)
    rows = [{"prompt": f"{i:<40}", "max_new_tokens": 25, "ignore_eos": True} for i in range(30)]
    said = size("run", tokens=64, dtype="float32", cache_memory=memory)["sequences"]
    ran = batch(model, BYTES, rows, cache_memory=memory, compile=False)
    assert ran["peak_concurrency"] == said == 9
    assert ran["cache_bytes_allocated"] <= int(memory)


def test_a_long_prompt_reads_only_its_window(monkeypatch):
    model, widths = tiny(attention="sinks", window=12), []
    visible = type(model.blocks[0].attn).visible

    def watched(self, pos, key_pos):
        widths.append(key_pos.shape[1] - pos.shape[1])
        return visible(self, pos, key_pos)

    monkeypatch.setattr(type(model.blocks[0].attn), "visible", watched)
    memory = str(measure(model, 1, 10**6))
    result = batch(model, BYTES, [{"prompt": "x" * 3000}], max_new_tokens=2, cache_memory=memory)
    assert (max(widths), result["completions"][0]["prompt_tokens_dropped"]) == (16, 0)


@each_shape
@pytest.mark.parametrize("second", ["a long first turn, and more", "a long first", "a long one"])
def test_a_later_turn_equals_a_fresh_start(shape, second):
    model, settings = tiny(**shape), {"max_new_tokens": 1, "temperature": 0}
    session = Session(model, BYTES, Generating(**settings), 1, 64, decode_step)
    for prompt in ("a long first turn", second):
        tokens = BYTES.encode(prompt)
        report = generation_loop(session, Texts(session, [tokens]))
    with torch.inference_mode():
        step = torch.tensor([[7]]), len(tokens), session.cache
        fresh = model(torch.tensor([[*tokens, 7]]))[:, -1:]
        torch.testing.assert_close(model(*step), fresh, atol=1e-4, rtol=0)
    assert report.prefill_tokens == 10 or "more" not in second


def changed_later(self, scores):
    sharp = scores * 4
    scores /= 4
    return sharp


RESCORINGS = {
    "its source changes": (changed_later, False),
    "a cap": (lambda self, s: 2 * torch.tanh(s / 2), True),
    "respelled": (lambda self, s: s.mul(0.4).tanh().div(0.3) * 0.5, True),
    "a scale": (lambda self, s: s * 3, True),
    "a cap and a sink": (lambda self, s: LearnedSinks.change(self, s.tanh() * 2), True),
    "three sinks": (lambda self, s: torch.cat([s, s.new_ones(*s.shape[:3], 3)], 3), True),
    "a capped sink": (lambda self, s: LearnedSinks.change(self, s).tanh(), False),
    "a clamp": (lambda self, s: s.clamp(-1, 1), False),
    "mixed heads": (lambda self, s: s + s.flip(1), False),
    "in place": (lambda self, s: s.mul_(3), False),
}


@pytest.mark.parametrize("name", RESCORINGS)
@pytest.mark.parametrize("int8", [False, True])
def test_any_change_to_the_scores_is_right_and_says_if_it_lost_the_kernel(name, int8, monkeypatch):
    change, keeps_the_kernel = RESCORINGS[name]
    monkeypatch.setitem(m.VARIANTS, "mine", type("Mine", (LearnedSinks,), {"change": change}))
    model = tiny(attention="mine")
    prompt = BYTES.decode(random_tokens(70, vocab=128).tolist())
    plain, fast = (
        generate(model, BYTES, prompt, max_new_tokens=9, temperature=0, compile=x, int8_cache=int8)
        for x in (False, True)
    )
    assert (ids(fast), fast.path) == (ids(plain), "cpu-graph")
    assert fast.paths["layers_read_in_place"] == 2 * keeps_the_kernel
    # Two prompts are read through the prompt's kernel, and not in recorded pieces.
    both = generate(
        model, BYTES, [prompt] * 2, max_new_tokens=9, temperature=0, compile=True, int8_cache=int8
    )
    assert ids(both)[0] == ids(plain)[0]
    assert both.prefill_path == ("cpu-graph" if keeps_the_kernel else "plain")
