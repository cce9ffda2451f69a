"""Every variant through every command, cache, dtype and path: it works, or says why not."""

import json
from pathlib import Path

import pytest
import torch
from conftest import quick_options, tiny
from edits import VARIANT_SHAPES

from kvgpt.storage import checkpoint
from kvgpt.tokens.tokenizer import Tokenizer
from kvgpt.train import train

VARIANTS = {
    "mha": {"n_kv_head": 6},
    "gqa": {"mlp": "swiglu"},
    "mqa": {"n_kv_head": 1, "qk_norm": True},
    "learned positions": {"n_kv_head": 6, "positions": "learned"},
    "window": {"window": 9, "mlp": "swiglu"},
    "some windows": {"window": 9, "full_layers": (1,)},
    "latent": {"attention": "latent", "head_dim": 16},
    "latent window": {"attention": "latent", "head_dim": 16, "window": 9},
} | {shape["attention"]: shape for shape in VARIANT_SHAPES}
PROMPTS = ["a prompt that is long enough for the prompt's own kernel", "short"]
SLACK = {"float32": 1e-3, "bfloat16": 0.2, "float16": 0.03}  # in logits
CACHES = ["contiguous", "contiguous --int8-cache", "paged", "paged --int8-cache", "no --no-cache"]


@pytest.fixture(params=VARIANTS)
def model(request):
    model = tiny(**VARIANTS[request.param])
    checkpoint.save(Path("run"), model, Tokenizer())
    return model


@pytest.mark.parametrize("dtype", SLACK)
@torch.no_grad()
def test_every_cache_and_path_picks_what_the_plain_model_ranks_first(kvgpt, model, dtype):
    Path("r.jsonl").write_text("\n".join(json.dumps({"prompt": text}) for text in PROMPTS))
    commands = {
        "paged": ["batch", "run", "r.jsonl", "--cache-memory", "1MB"],
        "contiguous": ["generate", "run", *(f"--prompt={text}" for text in PROMPTS)],
    }
    usual = f"--device cpu --dtype {dtype} --temperature 0 --max-new-tokens 12 --ignore-eos".split()
    for cache, *flags in map(str.split, CACHES):
        for force, path in (("--no-compile", "plain"), ("--compile", "cpu-graph")):
            result = kvgpt.json(*commands.get(cache, commands["contiguous"]), *usual, *flags, force)
            assert result["path"] == ("plain" if cache == "no" else path)
            for text, row in zip(PROMPTS, result["completions"], strict=True):
                tokens = torch.tensor([*text.encode(), *row["token_ids"]])
                logits = model(tokens[None, :-1])[0, -12:]
                behind = logits.amax(-1) - logits[range(12), row["token_ids"]]
                assert behind.max() < SLACK[dtype] + 0.1 * ("--int8-cache" in flags), (cache, path)


@pytest.mark.parametrize("int8", [[], ["--int8-cache"], ["--int4-cache"]])
def test_size_gives_the_bytes_that_generate_allocates(kvgpt, model, int8):
    for dtype in SLACK:
        flags = ["run", "--dtype", dtype, *int8]
        made = kvgpt.json("generate", *flags, "--prompt", "x" * 19, "--max-new-tokens", 1)
        told = kvgpt.json("size", *flags, "--tokens", 20)
        assert told["bytes_per_sequence"] == made["cache_bytes_allocated"]


def test_eval_agrees_with_itself(kvgpt, model, text):
    usual = ["eval", "run", "--data", text, "--max-tokens", 300, "--device", "cpu"]
    ways = [[], ["--compile"], ["--compile", "--int8-cache"], ["--dtype", "bfloat16", "--compile"]]
    losses = [kvgpt.json(*usual, *flags)["loss"] for flags in ways]
    assert losses == pytest.approx([losses[0]] * len(ways), abs=0.02)


@pytest.mark.parametrize("dtype", SLACK)
def test_fine_tuning_learns(model, text, dtype):
    losses = [
        train(
            quick_options(text, "a", init="run", steps=n, dtype=dtype, resume=True, val_tokens=64)
        )
        for n in (1, 8)
    ]
    assert losses[1]["val_loss"] < losses[0]["val_loss"]


def test_conversion_shrinks_the_cache_or_is_refused(kvgpt, model, text):
    flags = ["convert", "run", "--n-kv-head", 1, "--data", text, "--calibration-tokens", 512]
    if model.config.attention != "grouped":
        assert "only grouped attention" in kvgpt.refuses(*flags)
        return
    result = kvgpt.json(*flags)
    before, after = (result[f"cache_bytes_per_token_{when}"] for when in ("before", "after"))
    assert before == after * model.config.n_kv_head
    assert "MQA" in kvgpt.json("generate", result["out"], "--max-new-tokens", 2)["attention"]


def test_export_loads_again_or_names_what_is_in_the_way(kvgpt, model):
    config = model.config
    unusual = config.window or config.qk_norm or config.positions == "learned"
    if config.attention != "grouped" or (unusual and config.mlp != "swiglu"):
        assert "cannot hold this model" in kvgpt.refuses("export", "run", "--out", "hf")
        return
    kvgpt.json("export", "run", "--out", "hf")
    flags = [
        "--prompt",
        PROMPTS[0],
        "--temperature",
        0,
        "--dtype",
        "float32",
        "--max-new-tokens",
        9,
    ]
    ours, theirs = (kvgpt.json("generate", name, *flags)["completions"] for name in ("run", "hf"))
    assert ours[0]["text"] == theirs[0]["text"]
