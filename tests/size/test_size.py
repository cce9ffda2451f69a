import csv
import json
from pathlib import Path

import pytest
import torch
from conftest import process, shared, tiny

from kvgpt.common.errors import UserError
from kvgpt.generate import generate
from kvgpt.size import size
from kvgpt.size.fields import families
from kvgpt.storage import checkpoint
from kvgpt.tokens.tokenizer import Tokenizer

SHAPE = {"n_layer": 32, "n_head": 32, "head_dim": 128, "tokens": 32_000}
USUAL = {"architectures": ["NewForCausalLM"], "model_type": "new", "num_hidden_layers": 4,
         "num_attention_heads": 8, "hidden_size": 512}  # fmt: skip


def of(raw, **settings):
    Path("config.json").write_text(json.dumps(raw))
    return size("config.json", **settings)


@pytest.mark.parametrize(
    ("kv", "per_token", "chats", "intensity"),
    [(32, 524_288, 3, 1), (8, 131_072, 14, 4), (1, 16_384, 114, 32)],
)
def test_the_worked_numbers(kv, per_token, chats, intensity):
    r = size(**SHAPE, n_kv_head=kv, cache_memory="60GB", bandwidth="3TB/s", tflops=1000)
    assert (r["bytes_per_token"], r["bytes_per_sequence"]) == (per_token, 32_000 * per_token)
    assert (r["sequences"], r["operations_per_byte"]) == (chats, intensity)
    assert r["max_tokens"] == 60 * 10**9 // chats // per_token
    assert round(r["gpu_operations_per_byte"]) == 333


@pytest.mark.parametrize(
    ("kv", "chats", "weights", "gb", "ms"),
    [(32, 3, "16GB", 66, 22), (8, 3, "14.4GB", 27, 9), (8, 14, "14.4GB", 73, 24)],
)
def test_the_least_step_time(kv, chats, weights, gb, ms):
    r = size(**SHAPE, n_kv_head=kv, chats=chats, weights=weights, bandwidth="3TB")
    assert (round(r["bytes_per_step_per_gpu"] / 1e9), round(1000 * r["min_step_seconds"])) == (
        gb,
        ms,
    )


def test_tensor_parallelism_replicates_or_refuses():
    eight, sixteen = (
        size(n_layer=80, n_head=64, n_kv_head=8, head_dim=128, tp=tp) for tp in (8, 16)
    )
    assert eight["bytes_per_token_per_gpu"] == sixteen["bytes_per_token_per_gpu"] == 40_960
    assert (eight["bytes_per_token_all_gpus"], sixteen["bytes_per_token_all_gpus"]) == (
        327_680,
        655_360,
    )
    assert ["replicated" in str(r["notes"]) for r in (eight, sixteen)] == [False, True]
    with pytest.raises(UserError, match="cannot be split"):
        size(n_layer=2, n_head=12, n_kv_head=4, head_dim=8, tp=3)


def test_every_published_config():
    folder = shared("model-configs")
    with (folder / "expected.tsv").open() as file:
        rows = list(csv.DictReader(file, delimiter="\t"))
    assert len(rows) >= 20
    for row in rows:
        path = folder / f"{row['name']}.json"
        if not row["bytes_1000"]:
            with pytest.raises(UserError, match="encoder"):
                size(path)
            continue
        for tokens in (1000, 32_000):
            r = size(path, tokens=tokens)
            assert r["bytes_per_sequence"] == int(row[f"bytes_{tokens}"]), path
        keys = ["kind", "layers", "q_heads", "kv_heads", "head_dim", "window", "sliding_layers"]
        assert [str(r[key]) for key in keys] == [row[key] for key in keys], path
        assert r["kind"] == "none" or r["parameters"] == pytest.approx(int(row["params"]), rel=0.05)


@pytest.mark.parametrize(
    ("raw", "per_token"),
    [
        (
            {
                "model_type": "RefinedWeb",
                "n_layer": 60,
                "n_head": 128,
                "n_head_kv": 8,
                "hidden_size": 8192,
            },
            122_880,
        ),
        (
            {
                "model_type": "falcon",
                "num_hidden_layers": 60,
                "num_attention_heads": 128,
                "num_kv_heads": 8,
                "hidden_size": 8192,
                "multi_query": True,
                "new_decoder_architecture": True,
            },
            122_880,
        ),
        (
            {
                "model_type": "mpt",
                "n_layers": 32,
                "n_heads": 32,
                "d_model": 4096,
                "attn_config": {"attn_type": "multihead_attention", "sliding_window_size": -1},
            },
            524_288,
        ),
        (
            {
                "model_type": "mpt",
                "n_layers": 32,
                "n_heads": 32,
                "d_model": 4096,
                "attn_config": {"attn_type": "grouped_query_attention", "kv_n_heads": 4},
            },
            65_536,
        ),
        (
            {
                "model_type": "dbrx",
                "n_layers": 40,
                "n_heads": 48,
                "d_model": 6144,
                "attn_config": {"kv_n_heads": 8},
            },
            163_840,
        ),
        (
            {"model_type": "gemma3", "text_config": {"num_hidden_layers": 34, "hidden_size": 2560}},
            139_264,
        ),
        (USUAL | {"num_key_value_heads": 2, "sliding_window": None}, 2048),
    ],
)
def test_other_spellings(raw, per_token):
    assert of(raw)["bytes_per_token"] == per_token


@pytest.mark.parametrize(
    "changes",
    [
        {"sliding_window": 128},
        {"num_key_value_heads": [1, 2, 1, 2]},
        {"kv_share_factor": 2},
        {"layer_types": ["novel"] * 4},
        {"layer_types": ["full_attention"]},
        {"mamba_d_state": 16},
        {"num_hidden_layers": 10**9},
        {"num_hidden_layers": True},
        {"hidden_size": "512"},
        {"n_layer": 5},
        {"num_key_value_heads": 3},
        {"attention_head_type": "multiquery"},
        {"model_type": "deepseek_v32"},
    ],
)
def test_what_is_not_understood_is_refused(changes):
    with pytest.raises(UserError, match="cannot size"):
        of(USUAL | changes)


@pytest.mark.parametrize("content", ["", "{", "[1]", "[" * 100_000, " " * 3_000_000], ids=range(5))
def test_a_broken_huge_or_deep_file_is_refused(kvgpt, content):
    Path("config.json").write_text(content)
    assert "config.json" in kvgpt.refuses("size", "config.json")


@pytest.mark.parametrize(
    "family", ["gemma2", "gemma3n_text", "gemma4_text", "jamba", "deepseek_v3", "falcon", "dbrx"]
)
def test_some_families_against_transformers_cache_tensors(family):
    pytest.importorskip("transformers")
    from benchmarks import size_sweep

    raw = size_sweep.files(family)["default"]
    case = {"file": raw, "truth": size_sweep.cached_layers(size_sweep.as_config(raw))}
    assert size_sweep.verdict(case, families()) == "right"


@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize("shape", [{}, {"attention": "latent"}, {"window": 6, "full_layers": (0,)}])
def test_for_our_models_the_prediction_is_what_generation_allocates(shape, int8):
    checkpoint.save(Path("run"), tiny(**shape), Tokenizer())
    report = generate(
        tiny(torch.bfloat16, **shape), Tokenizer(), "abcd", max_new_tokens=16, int8_cache=int8
    )
    assert (
        size("run", tokens=20, int8_cache=int8)["bytes_per_sequence"]
        == report.cache_bytes_allocated
    )


def test_the_command_explains_compares_and_plots(kvgpt):
    of(USUAL | {"num_key_value_heads": 2, "vocab_size": 1000, "max_position_embeddings": 64})
    _, out, _ = kvgpt("size", "config.json", "--tokens", 32_000, "--gpu", "H100", "--plot", "a.png")
    assert all(
        words in out
        for words in ("num_key_value_heads", "MiB", "MQA", "context of 64", "estimate", "10%")
    )
    assert Path("a.png").stat().st_size > 5000
    assert len(kvgpt.json("size", "config.json", ".")["models"]) == 2


def test_it_never_imports_torch(run):
    code = f"from kvgpt.cli import main as cli; cli.run(['size', {str(run)!r}])"
    code += "; import sys; print('torch' in sys.modules)"
    assert process("-c", code).stdout.split()[-1] == "False"


@pytest.mark.parametrize(("name", "memory"), [("h100", 85_520_809_984), ("RTX 4060", 2**33)])
def test_a_named_gpu_has_the_memory_that_it_reports(name, memory):
    answer = size(n_layer=2, n_head=2, head_dim=8, tokens=9, gpu=name, reserve=0, weights="1GB")
    assert answer["cache_memory_per_gpu"] == memory - 10**9
