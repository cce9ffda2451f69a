"""GGUF files, read back by the gguf library, and run by a real llama.cpp where one is installed."""

from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from conftest import random_tokens, tiny
from published import write_tokenizer

from kvgpt.common.errors import UserError
from kvgpt.data.vocabulary import choose_tokenizer
from kvgpt.generate import generate
from kvgpt.load import load
from kvgpt.options import Data
from kvgpt.storage.gguf_file import export_gguf
from kvgpt.storage.hf_tokenizer import import_tokenizer
from kvgpt.tokens.chat import with_a_template
from kvgpt.tokens.tokenizer import Tokenizer

OUT = Path("model.gguf")
TEXTS = ["the cache grows.\n\n  It's 12345, héads!", "語 🌊\tkeys", " every  token "]
DESIGNS = {
    "arcee": {},
    "arcee, scaled": {"rope_scaling": (4.0, 1.0, 4.0, 16), "head_dim": 16},
    "llama": {"mlp": "swiglu", "tie_embeddings": True},
    "llama, biased": {"mlp": "swiglu", "bias": "all", "rope_scaling": (4.0, 1.0, 4.0, 16)},
    "qwen2": {"mlp": "swiglu", "bias": "qkv"},
    "qwen3": {"mlp": "swiglu", "qk_norm": True, "head_dim": 16},
    "nemotron": {"norm": "layer", "tie_embeddings": True},
    "nemotron, biased": {"norm": "layer", "bias": "all", "head_dim": 16},
    "stablelm": {"norm": "layer", "mlp": "swiglu", "bias": "qkv"},
    "gpt2": {"mlp": "gelu", "norm": "layer", "positions": "learned", "bias": "all", "n_kv_head": 6},
}


def field(name):
    return gguf.GGUFReader(OUT).fields[name].contents()


def llama_cpp(**more):
    library = pytest.importorskip("llama_cpp", reason="llama-cpp-python is not installed")
    fp32_cache = {"type_k": 0, "type_v": 0}
    return library.Llama(str(OUT), n_ctx=128, logits_all=True, verbose=False, **fp32_cache | more)


def their_greedy(theirs, ids, count):
    new = []
    theirs.eval(ids)
    for _ in range(count):
        new.append(int(theirs.scores[theirs.n_tokens - 1].argmax()))
        theirs.eval(new[-1:])
    return new


@pytest.mark.parametrize("name", DESIGNS)
@torch.no_grad()
def test_llama_cpp_computes_our_logits(name):
    model, tokens = tiny(**DESIGNS[name], vocab_size=264), random_tokens(1, 40)
    export_gguf(model, Tokenizer(), OUT)
    assert field("general.architecture") == name.split(",")[0]
    theirs = llama_cpp()
    theirs.eval(tokens[0].tolist())
    np.testing.assert_allclose(theirs.scores[:40], model(tokens)[0, :, :257], atol=5e-3)


@pytest.mark.parametrize("tokenizer", ["bytes", "bpe:300"])
def test_a_run_gives_llama_cpp_the_same_greedy_tokens(kvgpt, text, tokenizer):
    flags = ["--data", text, "--steps", 40, "--tokenizer", tokenizer, "--no-plot"]
    kvgpt.json("train", "quick", *flags, "--out", "run")
    assert kvgpt.json("export", "run", "--out", OUT)["model_type"] == "stablelm"
    assert "exists" in kvgpt.refuses("export", "run", "--out", OUT)
    model, ours = load("run", "cpu", "float32")
    assert len(field("tokenizer.ggml.tokens")) == ours.vocab_size

    theirs = llama_cpp()
    assert [theirs.tokenize(x.encode()) for x in TEXTS] == [ours.encode_prompt(x) for x in TEXTS]
    report = generate(model, ours, "the cache", temperature=0, max_new_tokens=30, ignore_eos=True)
    expected = report.as_json()["completions"][0]["token_ids"]
    assert their_greedy(theirs, ours.encode_prompt("the cache"), 30) == expected


@pytest.mark.parametrize("kind", ["gpt2", "qwen2", "mistral, older", "llama 2, no space"])
def test_llama_cpp_cuts_text_as_a_published_tokenizer_does(kind):
    ours = import_tokenizer(write_tokenizer(kind, "folder"))
    export_gguf(tiny(vocab_size=ours.vocab_size), ours, OUT)
    assert field("tokenizer.chat_template") == ours.chat_template
    theirs = llama_cpp(vocab_only=True, chat_format="chatml")
    assert [theirs.tokenize(x.encode()) for x in TEXTS] == [ours.encode_prompt(x) for x in TEXTS]


@pytest.mark.hub
def test_a_tiktoken_vocabulary_goes_in_whole():
    ours = choose_tokenizer("gpt2", Data())
    export_gguf(tiny(vocab_size=50_304), ours, OUT)
    theirs = llama_cpp(vocab_only=True)
    text = " ".join(TEXTS) + Path(gguf.__file__).with_name("vocab.py").read_text()
    assert theirs.tokenize(text.encode()) == ours.encode(text)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_the_file_holds_the_weights_and_the_template(dtype):
    model, tokenizer = tiny(vocab_size=264), with_a_template(Tokenizer())
    export_gguf(model, tokenizer, OUT, dtype)
    stored = {x.name: gguf.dequantize(x.data, x.tensor_type) for x in gguf.GGUFReader(OUT).tensors}
    expected = model.embed.weight[:257].detach().to(dtype).float()
    assert torch.tensor(stored["token_embd.weight"]).equal(expected)
    assert torch.tensor(stored["output_norm.weight"]).equal(model.norm.weight)
    assert field("tokenizer.chat_template") == tokenizer.chat_template
    assert field("tokenizer.ggml.eos_token_id") == 256


@pytest.mark.parametrize(
    ("design", "kind", "reason"),
    [
        ({"mlp": "swiglu", "window": 9}, None, "ignore a window"),
        ({"norm": "layer", "rope_scaling": (4.0, 1.0, 4.0, 16)}, None, "ignore rope_scaling"),
        ({"attention": "latent"}, None, "attention is 'latent'"),
        ({"vocab_size": 512}, "unigram", "another kind"),
        ({"vocab_size": 512}, "prefix space", "splits words"),
    ],
)
def test_what_llama_cpp_would_get_wrong_is_refused(design, kind, reason):
    tokenizer = import_tokenizer(write_tokenizer(kind, "folder")) if kind else Tokenizer()
    with pytest.raises(UserError, match=reason):
        export_gguf(tiny(**design), tokenizer, OUT)
    assert not OUT.exists()
