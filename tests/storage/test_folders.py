"""Model folders as people publish them, and downloads that go wrong."""

import http.server
import json
import shutil
from types import SimpleNamespace

import huggingface_hub
import pytest
import torch
from conftest import process, random_tokens, serving
from published import update, write_tokenizer
from safetensors.torch import load_file, save_file

from kvgpt.common.errors import UserError
from kvgpt.load import load
from kvgpt.storage import hub

transformers = pytest.importorskip("transformers")
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


def publish(family="llama", folder="m", **changes):
    shape = {"vocab_size": 400, "hidden_size": 64, "num_hidden_layers": 2, "eos_token_id": 2}
    shape |= {"num_attention_heads": 16, "max_position_embeddings": 64}
    if family != "gpt2":
        shape |= {"num_key_value_heads": 8, "intermediate_size": 40}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **shape | changes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for weight in model.parameters():
        weight.data += torch.randn_like(weight) * 0.1
    model.save_pretrained(folder)
    return write_tokenizer("mistral", folder)


def rewrite(change):
    weights = {name: x.clone() for name, x in load_file("m/model.safetensors").items()}
    save_file(change(weights), "m/model.safetensors", {"format": "pt"})


def same_logits(folder="m"):
    tokens = random_tokens(2, 40)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    ours, _ = load("m", "cpu", "float32")
    torch.testing.assert_close(ours(tokens), theirs(tokens).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("family", "made_with", "edits"),
    [
        ("llama", {}, {"architectures": ["LLaMAForCausalLM"]}),
        ("llama", {}, {"architectures": ...}),
        ("llama", {"attention_bias": True}, {}),
        ("llama", {"mlp_bias": True}, {}),
        ("qwen3", {"attention_bias": True, "head_dim": 8}, {}),
        ("llama", {}, {"rope_parameters": ..., "rope_scaling": {"type": "linear", "factor": 4.0}}),
        ("llama", {}, {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}),
        ("llama", {}, {"rope_parameters": LLAMA3}),
        ("mistral", {}, {"num_key_value_heads": ..., "max_position_embeddings": ...}),
        ("mistral", {"sliding_window": 5, "head_dim": 4},
         {"layer_types": ["full_attention", "sliding_attention"]}),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, {}),
        ("gpt2", {"scale_attn_weights": False}, {"n_head": ..., "num_attention_heads": 16}),
    ],
)  # fmt: skip
def test_a_config_gives_transformers_logits(family, made_with, edits):
    update(publish(family, **made_with) / "config.json", **edits)
    same_logits()


EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


@pytest.mark.parametrize(
    "change",
    [
        lambda w: {HEAD if name == EMBEDDING else name: x for name, x in w.items()},
        lambda w: w | {HEAD: w[EMBEDDING].clone()},
        lambda w: w | {HEAD: -w[EMBEDDING]},
        lambda w: {name.removeprefix("model."): x for name, x in w.items()},
        lambda w: w | {"v_head.summary.weight": torch.ones(1, 64)},
    ],
)
def test_tied_weights_load_however_they_are_stored(change):
    publish(tie_word_embeddings=True)
    rewrite(change)
    same_logits()


def test_a_weight_of_the_wrong_shape_is_named():
    update(publish() / "config.json", intermediate_size=48)
    with pytest.raises(UserError, match=r"gate_proj.*\[40, 64\] \+ \[40, 64\], not \[96, 64\]"):
        load("m")


@pytest.mark.parametrize("where", ["beside", "alone", "inside"])
def test_an_adapter_is_never_ignored(kvgpt, where):
    folder = publish()
    if where == "inside":
        rewrite(lambda w: w | {"model.layers.0.self_attn.q_proj.lora_A.weight": torch.ones(2, 64)})
    else:
        update(folder / "adapter_config.json", peft_type="LORA")
    if where == "alone":
        (folder / "config.json").unlink()
    assert "merge_and_unload" in kvgpt.refuses("generate", "m")


def test_every_named_end_token_that_the_model_has_ends_a_text():
    update(publish() / "generation_config.json", eos_token_id=[7, -1, 10**6])
    update("m/tokenizer_config.json", eos_token="<|end|>")
    assert load("m")[1].eos_ids == (2, 7, 3)


def test_an_added_token_with_no_embedding_is_text():
    update(publish() / "tokenizer_config.json", added_tokens_decoder={400: {"content": "[PAD]"}})
    tokenizer = load("m")[1]
    assert max(tokenizer.encode("the [PAD]")) < tokenizer.vocab_size == 400


def test_a_fine_tuned_export_keeps_its_source_s_settings(kvgpt, text):
    settings = {"do_sample": True, "temperature": 0.6, "top_k": 20, "bos_token_id": 1}
    update(publish() / "generation_config.json", **settings)
    kvgpt.json("train", "--init", "m", "--data", text, "--steps", 1, "--no-plot", "--out", "run")
    kvgpt.json("export", "run", "--out", "out")
    kept = transformers.AutoModelForCausalLM.from_pretrained("out").generation_config
    assert {key: getattr(kept, key) for key in settings} == settings


def test_a_chat_takes_the_template_s_switches(kvgpt):
    chat = ["generate", publish(), "--chat", "--prompt", "the", "--max-new-tokens", 1]
    usual, switched = (kvgpt.json(*chat, *x) for x in ([], ["--template", "thinking=false"]))
    assert switched["prefill_tokens"] > usual["prefill_tokens"]
    assert "add --chat" in kvgpt.refuses("generate", "m", "--template", "thinking=false")


@pytest.fixture
def fake_hub(monkeypatch, tmp_path):
    """Serves a sharded model. `state.left` is how many more requests get an answer."""
    source, snapshot = publish(folder="source"), tmp_path / "snapshots" / tmp_path.name
    weights = load_file(source / "model.safetensors")
    shards = {name: f"part-{i % 2}.safetensors" for i, name in enumerate(weights)}
    for shard in set(shards.values()):
        save_file({name: weights[name] for name in shards if shards[name] == shard}, source / shard)
    (source / "model.safetensors").unlink()
    (source / "modeling.py").touch()
    (source / hub.WEIGHT_INDEX).write_text(json.dumps({"weight_map": shards}))
    snapshot.mkdir(parents=True)
    state = SimpleNamespace(left=99, snapshot=snapshot, error=ConnectionError("no network"))

    def ask():
        state.left -= 1
        if state.left < 0:
            raise state.error

    def download(name, file, revision=None):
        ask()
        return shutil.copy(source / file, snapshot / file)

    def info(name, revision=None):
        ask()
        return SimpleNamespace(
            siblings=[SimpleNamespace(rfilename=x.name) for x in source.iterdir()]
        )

    def cached(name, file, revision=None):
        return str(snapshot / file) if (snapshot / file).exists() else None

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub, "model_info", info)
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", cached)
    return state


@pytest.mark.parametrize("answers", [1, 3, 7])
def test_a_download_that_was_cut_short_goes_on_and_then_needs_no_network(fake_hub, answers):
    for fake_hub.left in (answers, 0):
        with pytest.raises(UserError, match="no network"):
            load("someone/model")
    for fake_hub.left in (99, 0):
        assert load("someone/model")[0].config.n_layer == 2
    assert not (fake_hub.snapshot / "modeling.py").exists()


class Mirror(http.server.BaseHTTPRequestHandler):
    """It has one small file under every name, and closes each connection after one answer."""

    FILE = b'{"n_layer": 2}'

    def do_HEAD(self):
        self.send_response(200)
        self.send_header("ETag", '"1"')
        self.send_header("X-Repo-Commit", "0" * 40)
        self.send_header("Content-Length", str(len(self.FILE)))
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(self.FILE)


def test_a_mirror_works_with_the_very_long_timeout_that_some_advise(tmp_path):
    code = "from kvgpt.storage.hub import fetch; print(fetch('a/b', 'config.json').read_text())"
    env = {
        "HF_HUB_ETAG_TIMEOUT": "1500000000",
        "HF_HUB_OFFLINE": "0",
        "HF_HOME": str(tmp_path),
        "HF_HUB_CACHE": str(tmp_path),
    }
    with serving(Mirror) as url:
        done = process("-c", code, env=env | {"HF_ENDPOINT": url})
    assert done.stdout.strip() == Mirror.FILE.decode(), done.stderr


def test_a_gated_model_s_error_says_to_accept_its_licence(fake_hub):
    gated = huggingface_hub.errors.GatedRepoError
    fake_hub.left, fake_hub.error = 0, gated.__new__(gated)
    with pytest.raises(UserError, match=r"accept its licence at https://huggingface.co/a/b"):
        load("a/b")
