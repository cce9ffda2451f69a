"""`generate` under torchrun, on gloo."""

import json
from pathlib import Path

import pytest
from conftest import process, tiny

from kvgpt import ROOT
from kvgpt.storage import checkpoint, huggingface
from kvgpt.tokens.chat import with_a_template
from kvgpt.tokens.tokenizer import Tokenizer

pytestmark = pytest.mark.slow
EIGHT = {"n_head": 8, "n_embd": 64, "mlp_dim": 100}  # the MLP and the vocabulary split unevenly
FLAGS = ["--prompt", "the cache", "--prompt", "a", "--max-new-tokens", "12", "--ignore-eos"]
FLAGS += ["--dtype", "float32", "--device", "cpu", "--seed", "3"]


def torchrun(count, *args, **more):
    launch = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node", count]
    return process(*launch, *args, timeout=280, **more)


def together(count, commands):
    done = torchrun(count, Path(__file__).with_name("each_process.py"), json.dumps(commands))
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads(Path("results.json").read_text())


def save(name, **shape):
    checkpoint.save(Path(name), tiny(**EIGHT | shape), with_a_template(Tokenizer()))
    return name


def tokens(result):
    return [row["token_ids"] for row in result["completions"]]


@pytest.mark.parametrize("count", [2, 4, 8])
def test_tokens_equal_one_process_s_and_cache_bytes_equal_size(kvgpt, count):
    runs = [save(f"kv{heads}", n_kv_head=heads) for heads in (8, 2, 1)]
    results = together(count, [[run, *FLAGS, "--no-compile"] for run in runs])
    for run, heads, split in zip(runs, (8, 2, 1), results, strict=True):
        alone = kvgpt.json("generate", run, *FLAGS)
        assert tokens(split) == tokens(alone)
        size = kvgpt.json("size", run, "--tp", count, "--dtype", "float32")
        assert split["cache_bytes_per_token_per_gpu"] == size["bytes_per_token_per_gpu"]
        slots = 2 * (len("the cache") + 12)
        allocated = [each["cache_bytes_allocated"] for each in split["processes"]]
        assert allocated == [slots * size["bytes_per_token_per_gpu"]] * count
        assert split["cache_copies"] == max(1, count / heads)
        assert split["cache_bytes_per_token"] == alone["cache_bytes_per_token"]
        assert split["processes"][0]["weight_bytes"] < 1.3 * alone["weight_bytes"] / count


def test_other_designs_caches_and_paths_split_too_or_say_why_not(kvgpt):
    gpt2 = {"mlp": "gelu", "norm": "layer", "positions": "learned", "bias": "all", "n_kv_head": 8}
    huggingface.export(tiny(**EIGHT | gpt2), Tokenizer(), Path("gpt2"))
    llama = tiny(**EIGHT, mlp="swiglu", bias="all", tie_embeddings=True)
    huggingface.export(llama, Tokenizer(), Path("llama"))
    commands = [
        ["gpt2", "--no-compile"],
        ["llama", "--compile"],
        [save("normed", qk_norm=True, mlp="swiglu", n_kv_head=1), "--compile", "--int8-cache"],
        ["normed", "--no-cache"],
        ["normed", "--context", "16", "--num-samples", "2"],
        ["llama", "--attention", "sinks", "--window", "8"],
        ["llama", "--attention", "softcap"],
        [save("latent", attention="latent", head_dim=16)],
        [save("shared", attention="shared")],
    ]
    refused = {
        "choose from [1, 3, 9]": [save("odd", n_head=9, n_kv_head=3, n_embd=72)],
        "it keeps a state": [save("delta", attention="delta")],
        "depend on each other": ["llama", "--attention", "mixing"],
        "need one process": ["llama", "--keep", "0.5"],
    }
    results = together(2, [[*x, *FLAGS] for x in [*commands, *refused.values()]])
    for command, split in zip(commands, results, strict=False):
        assert tokens(split) == tokens(kvgpt.json("generate", *command, *FLAGS)), command
    assert results[1]["path"] == results[2]["path"] == "cpu-graph"
    for reason, message in zip(refused, results[len(commands) :], strict=True):
        assert reason in message


def test_a_chat_is_read_and_printed_once(kvgpt):
    flags = [save("run"), "--chat", "--max-new-tokens", 5, "--ignore-eos", "--no-compile"]
    flags += ["--temperature", 0, "--dtype", "float32"]
    done = torchrun(2, ROOT / "generate.py", *flags, "--json", input="one\ntwo\n")
    alone = kvgpt.json("generate", *flags, "--prompt", "one", "--prompt", "two")
    assert tokens(json.loads(done.stdout)) == tokens(alone)
    assert done.stderr.count("no head is copied") == 1


def test_if_one_process_fails_all_end():
    Path("broken.py").write_text(
        "import os\nfrom kvgpt.model import *\n"
        "class Broken(GroupedAttention):\n"
        "    def forward(self, x, pos, rope, cache):\n"
        "        assert os.environ['RANK'] == '0' or pos.max() < 30, 'out of order'\n"
        "        return super().forward(x, pos, rope, cache)\n"
        "VARIANTS['broken'] = Broken\n"
    )
    flags = ["--variant-file", "broken.py", "--attention", "broken", "--ignore-eos", "--no-compile"]
    done = torchrun(2, ROOT / "generate.py", save("run"), *flags)
    assert done.returncode != 0
    assert "out of order" in done.stderr
