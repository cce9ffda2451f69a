from pathlib import Path

import pytest
import torch
from conftest import TINY, quick_options, random_tokens, tiny

from kvgpt.convert.command import merge_heads
from kvgpt.storage import checkpoint
from kvgpt.tokens.tokenizer import Tokenizer
from kvgpt.train import train

GPT2 = {"positions": "learned", "bias": "all", "norm": "layer", "mlp": "gelu"}
DESIGNS = [{}, GPT2, {"bias": "qkv", "window": 9}, {"bias": "all"}, {"qk_norm": True}]
TEXT, OTHER = random_tokens(16, 33), random_tokens(2, 40).flip(1)


def with_twins(design, pairs, change=lambda x, _: x):
    """Twelve query heads over six KV heads, some of which repeat others."""
    model = tiny(n_head=12, n_kv_head=6, head_dim=8, **design)
    for name, weight in model.state_dict().items():
        if "qkv" in name:
            for stream, heads in enumerate(weight.view(24, 8, -1)[12:].view(2, 6, 8, -1)):
                for source, twin in pairs:
                    heads[twin] = change(heads[source], stream)
    return model


def unchanged(model, converted):
    torch.testing.assert_close(converted(OTHER), model(OTHER), atol=2e-3, rtol=0)


def kv_heads(model):
    """The first layer's, (keys or values, KV, D, C)."""
    config, weight = model.config, model.blocks[0].attn.qkv.weight
    return weight[config.n_head * config.head_dim :].view(2, config.n_kv_head, config.head_dim, -1)


def test_the_same_head_count_changes_nothing():
    model = tiny(**GPT2)
    assert merge_heads(model, 2, "fitted", TEXT)(OTHER).equal(model(OTHER))


def test_each_method_makes_the_heads_that_it_names():
    model = tiny(n_kv_head=6)
    groups = kv_heads(model).unflatten(1, (2, 3))
    mean, first, random = (
        kv_heads(merge_heads(model, 2, method, TEXT)) for method in ("mean", "first", "random")
    )
    torch.testing.assert_close(mean, groups.mean(2))
    torch.testing.assert_close(first, groups[:, :, 0])
    assert torch.cosine_similarity(random.flatten(), mean.flatten(), dim=0).abs() < 0.1
    assert 0.3 < random.std() / groups.std() < 3


@pytest.mark.parametrize("method", ["fitted", "mean", "first"])
@pytest.mark.parametrize("design", DESIGNS)
def test_identical_heads_merge_exactly(design, method):
    model = with_twins(design, [(0, 1), (2, 3), (4, 5)])
    converted = merge_heads(model, 3, method, TEXT)
    assert converted.new_cache(1, 1).nbytes * 2 == model.new_cache(1, 1).nbytes
    unchanged(model, converted)


@pytest.mark.parametrize("design", DESIGNS[:4])
def test_fitted_finds_far_apart_heads_that_differ_only_in_their_coordinates(design):
    rng = torch.manual_seed(0)
    any_map, (a, b) = (
        torch.randn(8, 8, generator=rng),
        torch.randn(2, 4, generator=rng).diag_embed(),
    )
    turning = torch.cat([torch.cat([a, -b], 1), torch.cat([b, a], 1)])  # commutes with RoPE
    maps = [any_map if design == GPT2 else turning, any_map]
    model = with_twins(design, [(0, 5), (1, 3), (2, 4)], lambda x, stream: maps[stream] @ x / 2)
    unchanged(model, merge_heads(model, 3, "fitted", TEXT))
    assert (merge_heads(model, 3, "mean", TEXT)(OTHER) - model(OTHER)).abs().max() > 0.5


@pytest.mark.parametrize("qk_norm", [False, True])
def test_the_command_beats_mean_pooling_and_gives_an_ordinary_run(kvgpt, text, qk_norm):
    train(
        quick_options(
            text, "mha", steps=120, architecture=TINY | {"n_kv_head": 4, "qk_norm": qk_norm}
        )
    )
    before = {path: path.read_bytes() for path in Path("mha").iterdir()}
    fitted = kvgpt.json(
        "convert", "mha", "--n-kv-head", 1, "--out", "a", "--calibration-tokens", 2048
    )
    mean = kvgpt.json("convert", "mha", "--n-kv-head", 1, "--method", "mean", "--data", text)
    assert (
        fitted["loss_after"] - fitted["loss_before"]
        < (mean["loss_after"] - mean["loss_before"]) / 2
    )
    assert fitted["cache_bytes_per_token_after"] * 4 == fitted["cache_bytes_per_token_before"]
    assert (
        kvgpt.json("generate", "a", "--compile", "--device", "cpu", "--ignore-eos")["path"]
        == "cpu-graph"
    )
    assert (
        kvgpt.json("train", "--init", "a", "--budget", 0.1, "--batch-size", 4, "--no-plot")["step"]
        == 12
    )
    assert before == {path: path.read_bytes() for path in Path("mha").iterdir()}


def test_refusals(kvgpt, run):
    assert "one of [1, 2]" in kvgpt.refuses("convert", run, "--n-kv-head", 4)
    assert "not empty" in kvgpt.refuses("convert", run, "--n-kv-head", 1, "--out", run)
    checkpoint.save(Path("latent"), tiny(attention="latent"), Tokenizer())
    assert "only grouped" in kvgpt.refuses("convert", "latent", "--n-kv-head", 1)


def test_the_paper_s_experiment_runs(kvgpt, text):
    Path("c.toml").write_text("batch_size = 2\n[model]\nn_layer = 1\nn_embd = 32\ncontext = 32\n")
    result = kvgpt.json("paper", "--config", "c.toml", "--data", text, "--steps", 40, "--seeds", 1)
    losses = {(row["kind"], row["method"]): row["losses"][0]["mean"] for row in result["rows"]}
    assert len(losses) == 8
    assert losses["MQA", "fitted"] < losses["MQA", "random"]
    assert Path(result["plot"]).exists()
