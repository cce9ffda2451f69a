"""These need a GPU, and no network. All but those marked `needs_values` hold on a null GPU too."""

import gc
import json
import os
import random
import subprocess
import sys
import weakref
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from conftest import process, quick_options, tiny
from edits import SHAPES, VARIANT_SHAPES, batch_ids, biased_scores, ids
from gpu_tools import (
    CUDA,
    PeakMemory,
    attention_blocks,
    compilations,
    kernel_count,
    launches,
    needs_triton,
    needs_values,
    recorded_steps,
    unfused,
)

from kvgpt import ROOT
from kvgpt import model as model_py
from kvgpt.batch import batch
from kvgpt.common.device import choose_dtype
from kvgpt.decoding.memory import workspace_bytes
from kvgpt.fast import gpu, stepper
from kvgpt.fast.gpu import graphs, race
from kvgpt.fast.paths import CUDA_COMPILED, CUDA_GRAPH, CUDA_TRITON
from kvgpt.generate import generate
from kvgpt.lab import bench
from kvgpt.options import TrainOptions
from kvgpt.storage.huggingface import export
from kvgpt.storage.weights import copied, random_model, weight_bytes
from kvgpt.tokens.tokenizer import Tokenizer
from kvgpt.train import train

pytestmark = pytest.mark.cuda
GB = 10**9


@pytest.fixture(autouse=True)
def _nothing_left_over():
    gc.collect()
    torch.cuda.reset_peak_memory_stats()


@pytest.fixture
def unraced(monkeypatch):
    """An older card takes our kernel as a newer one does, and not whichever path is faster."""
    pytest.importorskip("triton")
    monkeypatch.setattr(race, "is_open", lambda _: False)


@pytest.fixture
def without_triton(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    monkeypatch.setattr(gpu, "triton_problem", gpu.triton_problem.__wrapped__)


def shaped(name, **changes):
    config = replace(bench.SHAPES[name], context=131_072, **changes)
    return random_model(config, CUDA, choose_dtype(None, CUDA))


def small(**shape):
    return tiny(choose_dtype(None, CUDA), CUDA, **{"context": 4096, "head_dim": 16} | shape)


def write(model, prompt_length, new=4, **settings):
    prompt = "a" * prompt_length
    return generate(model, Tokenizer(), prompt, max_new_tokens=new, ignore_eos=True, **settings)


def usual_paths():
    if gpu.triton_problem():
        return {CUDA_GRAPH}
    return {CUDA_TRITON, CUDA_GRAPH} if race.is_open(CUDA) else {CUDA_TRITON}


# ---------------------------------------------------------------------------------- values


@needs_values
@needs_triton
def test_the_kernel_matches_float64():
    from gpu_free_checks import int8_products_match_float64, kernel_matches_float64

    dtypes = {torch.float32, torch.float16, choose_dtype(None, CUDA)}
    kernel_matches_float64(CUDA, dtypes, [(3, 200, 24), (4, 32_001, 128)])
    int8_products_match_float64(CUDA, dtypes)


@needs_values
@pytest.mark.parametrize("triton", [True, False])
@pytest.mark.parametrize("shape", [*SHAPES, *VARIANT_SHAPES, {"attention": "latent"}])
def test_a_long_prompt_gives_the_cpu_s_tokens(request, shape, triton):
    request.getfixturevalue("unraced" if triton else "without_triton")
    model = tiny(context=2400, **shape)
    prompt = "".join(random.Random(0).choices("abcdefgh ", k=2300))
    cpu, cuda = (
        generate(model.to(device), Tokenizer(), prompt, max_new_tokens=12, temperature=0)
        for device in ("cpu", CUDA)
    )
    assert cuda.path == (CUDA_TRITON if triton else CUDA_GRAPH)
    assert cuda.completions[0].tokens == cpu.completions[0].tokens


@needs_triton
@pytest.mark.parametrize("shape", VARIANT_SHAPES, ids=lambda shape: shape["attention"])
def test_a_variant_is_captured_with_its_cache_read_in_place(shape, unraced):
    model, rows = small(**shape), [{"prompt": "a" * 40}, {"prompt": "b"}]
    for force, path in [(None, CUDA_TRITON), (True, CUDA_COMPILED)]:
        alone = write(model, 40, compile=force).paths
        settings = {"max_new_tokens": 4, "int8_cache": True, "cache_memory": "1MB"}
        for found in (alone, batch(model, Tokenizer(), rows, compile=force, **settings)):
            assert found["path"] == path
            assert found["layers_read_in_place"] == found["attention_layers"] > 0


@needs_triton
def test_8_bit_weights_take_half_the_memory_and_are_read_in_place(unraced):
    whole = small(n_embd=384)
    before = torch.cuda.memory_allocated()
    model = copied(whole, int8=True)
    assert torch.cuda.memory_allocated() - before < 0.55 * weight_bytes(whole)
    with recorded_steps() as steps:
        assert write(model, 200, compile=True).path == CUDA_TRITON
    assert [name for name, _ in steps[0]].count("multiply") == 4 * model.config.n_layer + 1
    served = batch(model, Tokenizer(), [{"prompt": "a"}], max_new_tokens=4, cache_memory="1MB")
    assert served["path"] == CUDA_TRITON


def test_a_later_call_captures_nothing():
    model = small()
    first = write(model, 30)
    with recorded_steps() as steps:
        assert write(model, 20).path == first.path
    assert steps == []


SHRUNK = [{"int4_cache": True}, {"keep": 0.25}, {"bound": 48, "int4_cache": True, "evict": "keys"}]


@pytest.mark.parametrize("triton", [True, False])
@pytest.mark.parametrize("flags", SHRUNK, ids=str)
def test_a_4_bit_or_cut_cache_is_captured(request, flags, triton):
    request.getfixturevalue("unraced" if triton else "without_triton")
    found = write(small(), 200, 40, num_samples=2, **flags).paths
    assert found["path"] == (CUDA_TRITON if triton else CUDA_GRAPH)
    assert found["layers_read_in_place"] == 2 * triton


@needs_values
@pytest.mark.parametrize("flags", SHRUNK, ids=str)
def test_a_4_bit_or_cut_cache_gives_the_plain_tokens(flags):
    model = tiny(device=CUDA, head_dim=16, context=512)
    fast, plain = (write(model, 200, 40, temperature=0, compile=x, **flags) for x in (None, False))
    assert fast.completions[0].tokens == plain.completions[0].tokens


def test_an_edit_reaches_every_path(monkeypatch, unraced):
    biased_scores(monkeypatch)
    model = tiny(device=CUDA)
    expected, _ = ids(model, cache=False)
    assert ids(model) == (expected, CUDA_TRITON)
    assert ids(model, compile=True) == (expected, CUDA_COMPILED)
    assert batch_ids(model, None) == (expected, CUDA_TRITON)
    assert batch_ids(model) == (expected, CUDA_COMPILED)


@needs_values
@pytest.mark.parametrize(
    ("dtype", "compile_", "path"),
    [
        (None, None, "fused"),
        pytest.param(None, True, "compiled", marks=needs_triton),
        ("float16", False, "plain"),
    ],
)
def test_training_learns(text, dtype, compile_, path):
    result = train(quick_options(text, "a", steps=60, device="cuda", dtype=dtype, compile=compile_))
    assert result["path"] == path
    assert result["val_loss"] < 1.5


# ---------------------------------------------------------------------------------- decode


@pytest.mark.parametrize("triton", [True, False])
@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize("kv_heads", [32, 8, 1])
def test_one_row_s_attention_fills_the_chip(request, kv_heads, int8, triton):
    if not triton:
        request.getfixturevalue("without_triton")
    model = shaped("llama-8b", n_layer=1, vocab_size=512, n_kv_head=kv_heads)
    with recorded_steps() as steps:
        report = write(model, 32_000, int8_cache=int8)
    assert report.path in (usual_paths() if triton else {CUDA_GRAPH})
    assert min(attention_blocks(steps[-1])) >= min(100, gpu.multiprocessors(CUDA))


def test_an_8_bit_cache_is_read_as_it_is_stored(unraced, monkeypatch):
    model, record, peak = shaped("smollm2", n_layer=2), graphs.Graphs.record, PeakMemory()

    def measured(*args):
        with peak:
            record(*args)

    monkeypatch.setattr(graphs.Graphs, "record", measured)
    report = write(model, 32_000, int8_cache=True)
    assert peak.bytes < report.cache_bytes_allocated / 8


@pytest.mark.parametrize(("compile_", "most"), [(None, 760), (True, 300)])
def test_a_step_of_smollm2_is_few_kernels(unraced, compile_, most):
    with recorded_steps() as steps:
        report = write(shaped("smollm2"), 100, compile=compile_)
    assert report.path == (CUDA_COMPILED if compile_ else CUDA_TRITON)
    assert 200 < kernel_count(steps[0]) <= most


@pytest.mark.parametrize("compile_", [None, True])
def test_later_calls_compile_and_load_nothing(unraced, compile_):
    shape = {"n_embd": 64 + 16 * bool(compile_), "head_dim": 32, "n_kv_head": 3}  # no other's
    requests = [
        {"prompt": "a" * n, "max_new_tokens": n // 300 + 2, "ignore_eos": True}
        for n in (1021, 5, 700)
    ]
    with compilations() as first:
        write(small(**shape), 10, compile=compile_)
        batch(small(**shape), Tokenizer(), requests, cache_memory="9MB", compile=compile_)
    write(small(n_kv_head=1), 10, compile=compile_)  # another model must not disturb them
    with compilations() as later:
        for prompt, new in [(10, 4), (1020, 30), (3001, 7)]:
            write(small(**shape), prompt, new, compile=compile_)
        more = requests * 3 + [{"prompt": "b" * 2500, "max_new_tokens": 3}]
        batch(small(**shape), Tokenizer(), more, cache_memory="20MB", compile=compile_)
    assert first
    assert later == []


@pytest.mark.parametrize("compile_", [None, True])
def test_a_path_holds_as_the_text_crosses_buckets(unraced, compile_):
    requests = [{"prompt": "a" * 1000, "max_new_tokens": 60, "ignore_eos": True, "top_p": 0.9}]
    with recorded_steps() as steps:
        result = batch(small(), Tokenizer(), requests, int8_cache=True, compile=compile_)
    assert result["path"] == (CUDA_COMPILED if compile_ else CUDA_TRITON)
    assert (len(steps), len(result["completions"][0]["token_ids"])) == (2, 60)


@needs_triton
@pytest.mark.parametrize("faster", [0, 1])
def test_an_open_race_is_timed_once_and_remembered(monkeypatch, tmp_path, faster):
    times = iter([[1.0, 2.0], [2.0, 1.0]][faster])
    monkeypatch.setenv("KVGPT_CACHE", str(tmp_path))
    monkeypatch.setattr(race, "is_open", lambda _: True)
    monkeypatch.setattr(stepper, "seconds_for", lambda replay: next(times))
    winner = [CUDA_GRAPH, CUDA_TRITON][faster]
    assert write(small(), 10).path == winner
    with recorded_steps() as steps:
        assert (write(small(), 20).path, len(steps)) == (winner, 1)


@needs_triton
def test_a_later_race_replays_the_step_in_hand_and_no_older_one(monkeypatch, tmp_path):
    fed, call = [], stepper._Recording.__call__

    def timed(replay):
        fed.clear()
        replay()
        assert len(fed) == 1
        return 1.0

    monkeypatch.setenv("KVGPT_CACHE", str(tmp_path))
    monkeypatch.setattr(race, "is_open", lambda _: True)
    monkeypatch.setattr(stepper, "seconds_for", timed)
    monkeypatch.setattr(stepper._Recording, "__call__", lambda s, x: fed.append(x) or call(s, x))
    assert write(small(window=16), 2040, new=20).path == CUDA_GRAPH
    assert len(list(tmp_path.glob("fastest-*"))) == 2


def test_a_graph_s_workspace_outlives_other_graphs():
    x, kept = torch.ones(64, 64, device=CUDA), graphs.Graphs()
    replay = kept.capture(lambda: x @ x)
    graphs.Graphs().capture(lambda: x @ x)
    torch.cuda.empty_cache()
    own = [s for s in torch.cuda.memory_snapshot() if tuple(s["segment_pool_id"]) == kept.pool]
    assert max(segment["total_size"] for segment in own) >= workspace_bytes(CUDA) / 2
    assert replay().shape == (64, 64)


@pytest.mark.parametrize("seen_early", [True, False])
def test_a_step_that_cannot_be_captured_leaves_the_gpu_usable(monkeypatch, capsys, seen_early):
    forward, stream = model_py.Block.forward, torch.cuda.current_stream()

    def waiting(self, x, *rest):
        if seen_early or torch.cuda.is_current_stream_capturing():
            x.sum().item()
        return forward(self, x, *rest)

    with monkeypatch.context() as patch:
        patch.setattr(model_py.Block, "forward", waiting)
        assert write(small(), 10).path == "plain"
    assert (".item()" in capsys.readouterr().err) == seen_early
    assert torch.cuda.current_stream() == stream
    assert write(small(), 10).path in usual_paths()  # which also draws random weights


@pytest.mark.parametrize("compile_", [None, True])
def test_a_deleted_model_is_freed_at_once(compile_):
    write(small(), 10, compile=compile_)  # tracing leaves garbage, which is collected in time
    model = small()
    weights = [weakref.ref(weight) for weight in model.parameters()]
    gc.disable()
    try:
        write(model, 10, compile=compile_)
        del model
        assert not any(weight() is not None for weight in weights)
    finally:
        gc.enable()


# --------------------------------------------------------------------------------- prefill


@pytest.mark.parametrize("shape", [{}, {"n_kv_head": 1}, {"attention": "latent", "head_dim": 24}])
def test_a_causal_prompt_has_a_fused_kernel_and_no_mask(shape):
    model = small(context=20_000, **shape)
    write(model, 10)
    with launches() as kernels, PeakMemory() as peak:
        report = write(model, 16_384, new=1)
    assert report.prefill_path == "fused"
    assert not unfused(kernels)
    assert len(attention_blocks(kernels)) >= 16
    assert peak.bytes - report.cache_bytes_allocated < 2048 * 16_384  # one mask, at a byte a pair


@pytest.mark.parametrize(("kv_heads", "int8"), [(8, False), (1, False), (32, True)])
def test_128_000_tokens_are_read_in_little_memory(kv_heads, int8):
    model = shaped("llama-8b", n_layer=1, n_kv_head=kv_heads)
    with PeakMemory() as peak:
        report = write(model, 128_000, int8_cache=int8)
    assert peak.bytes - report.cache_bytes_allocated < GB
    measured = weight_bytes(model) + peak.bytes
    assert report.as_json()["estimated_memory_bytes"] == pytest.approx(measured, rel=0.2)


def test_an_edited_rule_s_mask_is_budgeted(monkeypatch):
    biased_scores(monkeypatch)
    model = random_model(
        replace(bench.SHAPES["smollm2"], n_layer=1, context=40_000), CUDA, torch.float32
    )
    with PeakMemory() as peak:
        report = write(model, 32_000)
    assert (report.prefill_path, report.path in usual_paths()) == ("plain", True)
    assert peak.bytes - report.cache_bytes_allocated < GB


@pytest.mark.parametrize(("triton", "int8"), [(True, False), (True, True), (False, False)])
def test_one_long_request_among_many_short_ones_stays_near_the_pool(request, triton, int8):
    if not triton:
        request.getfixturevalue("without_triton")
    model, pick = shaped("llama-8b", n_layer=1), random.Random(0)
    prompts = ["".join(pick.choices("abcdefgh", k=n)) for n in [32_000] + [8] * 255]
    settings = {"max_new_tokens": 6, "ignore_eos": True, "top_p": 0.9, "int8_cache": int8}
    with PeakMemory() as peak:
        result = batch(
            model, Tokenizer(), [{"prompt": p} for p in prompts], cache_memory="250MB", **settings
        )
    assert result["peak_concurrency"] == 256
    assert peak.bytes - result["cache_bytes_allocated"] < GB
    measured = weight_bytes(model) + peak.bytes
    assert result["estimated_memory_bytes"] == pytest.approx(measured, rel=0.2)


# -------------------------------------------------------------------------------- training


def gpt2(text, out, **changes):
    offline = {"data": text, "tokenizer": "bytes", "set": ["vocab_size=50304"], "plot": False}
    return TrainOptions.from_file("gpt2-124m", out=out, steps=2, **offline | changes)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        pytest.param({"compile": True, "n_layer": 4}, marks=needs_triton),
        {"n_kv_head": 3, "window": 64, "dtype": "float32"},
    ],
)
def test_training_s_memory_is_as_estimated(text, changes):
    result = train(gpt2(text, "a", batch_size=4, **changes))
    assert result["path"] == ("compiled" if "compile" in changes else "fused")
    assert result["estimated_memory_bytes"] == pytest.approx(result["peak_memory_bytes"], rel=0.2)


@pytest.mark.parametrize("keeps_scores", [False, True])
def test_the_micro_batch_fits_the_card(monkeypatch, text, keeps_scores):
    def by_hand(q, k, v, mask):
        return (q @ k.mT / 8).masked_fill(~mask, -1e4).softmax(-1) @ v

    if keeps_scores:
        monkeypatch.setattr(model_py, "attend", by_hand)
    monkeypatch.setattr("kvgpt.training.setup.free_memory", lambda _: 8 * GB)
    result = train(gpt2(text, "a", batch_size=16))
    assert result["micro_batch"] == (2 if keeps_scores else 4)
    assert result["peak_memory_bytes"] < 8 * GB


@pytest.mark.parametrize("compile_", [None, pytest.param(True, marks=needs_triton)])
@pytest.mark.parametrize(
    "changes", [{"dtype": "float32"}, {"dtype": None, "attention": "latent", "n_embd": 96}]
)
def test_training_never_falls_to_unfused_attention(text, changes, compile_):
    options = quick_options(text, "a", steps=1, device="cuda", compile=compile_, **changes)
    with launches() as kernels:
        assert train(options)["path"] == ("compiled" if compile_ else "fused")
    assert attention_blocks(kernels)
    assert not unfused(kernels)


def test_unfused_attention_would_be_noticed():
    x = torch.ones(1, 1, 8, 12, device=CUDA, dtype=torch.float16)
    with launches() as kernels:
        F.scaled_dot_product_attention(x, x, x, x[..., :8] > 0)
    assert unfused(kernels)


# -------------------------------------------------------------------------------- commands


def test_loading_takes_little_of_the_host_s_memory():
    config = replace(bench.SHAPES["smollm2"], vocab_size=512)
    export(random_model(config, torch.device("cpu"), torch.bfloat16), Tokenizer(), Path("model"))
    code = """
import torch
from kvgpt.common.device import HOST, peak_memory
from kvgpt.load import load
torch.ones(2**20, dtype=torch.bfloat16).to("cuda", torch.float16)
before = peak_memory(HOST)
load("model", dtype="float16")
print(peak_memory(HOST) - before)
"""
    done = process("-c", code)
    assert done.returncode == 0, done.stderr
    assert int(done.stdout) < Path("model/model.safetensors").stat().st_size / 3


def test_check_passes_without_triton():
    """In a new process: PyTorch uses Triton itself, if it was there when PyTorch was imported."""
    code = "import sys; sys.modules['triton'] = None; import kvgpt.cli.main as m; m.script('check')"
    env = os.environ | {"PYTHONPATH": f"{ROOT}{os.pathsep}{os.environ.get('PYTHONPATH', '')}"}
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, env=env)
    assert done.returncode == 0, done.stdout + done.stderr


def test_every_command_runs_on_its_tuned_path_with_no_flags(kvgpt, text):
    data, short = ["--data", text], ["--steps", 3]
    Path("r.jsonl").write_text(json.dumps({"prompt": "the", "num_beams": 2, "max_new_tokens": 9}))
    assert kvgpt.json("train", "llama", *data, *short, "--out", "runs/a")["path"] == "fused"
    for line in [("generate", "--ignore-eos"), ("batch", "r.jsonl", "--ignore-eos")]:
        result = kvgpt.json(*line)
        assert (result["path"] in usual_paths(), result["prefill_path"]) == (True, "fused")
    assert kvgpt.json("eval", *data)["path"] == "fused"
    rows = kvgpt.json("bench", "--new-tokens", 2, "--contexts", 300, "--batches", 2)["rows"]
    assert {row["path"] for row in rows} <= usual_paths()
    experiment = [*data, *short, "--seeds", 1]
    with compilations() as compiled:
        for line in [
            ("train", "--init", "runs/a", *short),
            ("export", "runs/a", "--out", "exported"),
            ("size", "runs/a"),
            ("convert", "runs/a", "--n-kv-head", 1, *data),
            ("compare", *experiment, "--recall-steps", 2),
            ("paper", *experiment),
            ("rush", "--chats", 1),
        ]:
            code, _, err = kvgpt(*line)
            assert (code, "not used" in err) == (0, False), err
    assert "a graph" not in compiled


def test_check_passes_and_names_the_cause_of_a_wait(kvgpt, monkeypatch):
    flags = ["check", "--attention", "grouped", "--window", 0]
    assert kvgpt.json(*flags)["ok"]
    forward = model_py.Block.forward
    monkeypatch.setattr(
        model_py.Block,
        "forward",
        lambda s, x, pos, *a: forward(s, x + 0 * pos.max().item(), pos, *a),
    )
    code, out, _ = kvgpt(*flags)
    assert (code, "likely cause: A step is recorded once" in out) == (1, True)
