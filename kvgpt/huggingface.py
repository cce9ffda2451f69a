"""Read and write Hugging Face folders: the GPT-2 and Llama families, through model.py.

Only JSON and safetensors are read, so loading a model never runs its code.
"""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from kvgpt import tokenizer as tokenizers
from kvgpt.errors import UserError
from kvgpt.files import atomic, read_json, read_text, require_new, write_json
from kvgpt.model import GPT, GPTConfig
from kvgpt.options import build
from kvgpt.stock import is_stock
from kvgpt.tokenizer import Tokenizer
from kvgpt.weights import (
    assemble,
    empty_like_all,
    read_tensor,
    skeleton,
    tensor_names,
    write_tensors,
)

CLASSES = {
    "gpt2": "GPT2LMHeadModel", "llama": "LlamaForCausalLM", "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM", "qwen3": "Qwen3ForCausalLM",
}  # fmt: skip
# Our config field: (their key, their default).
GPT2_KEYS = {
    "vocab_size": ("vocab_size", 50257), "context": ("n_positions", 1024),
    "n_layer": ("n_layer", 12), "n_embd": ("n_embd", 768), "n_head": ("n_head", 12),
    "mlp_dim": ("n_inner", 0), "norm_eps": ("layer_norm_epsilon", 1e-5),
    "tie_embeddings": ("tie_word_embeddings", True),
}  # fmt: skip
LLAMA_KEYS = {
    "vocab_size": ("vocab_size", None), "context": ("max_position_embeddings", 2048),
    "n_layer": ("num_hidden_layers", None), "n_embd": ("hidden_size", None),
    "n_head": ("num_attention_heads", None), "n_kv_head": ("num_key_value_heads", 0),
    "head_dim": ("head_dim", 0), "mlp_dim": ("intermediate_size", None),
    "norm_eps": ("rms_norm_eps", 1e-6), "tie_embeddings": ("tie_word_embeddings", False),
}  # fmt: skip
GPT2_FIXED = {"mlp": "gelu", "norm": "layer", "positions": "learned", "bias": "all"}
LLAMA_FIXED = {"mlp": "swiglu", "norm": "rms", "positions": "rope"}
ROPE_SCALING = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")
# Our module: theirs. Where they have several, ours is those stacked.
GPT2_NAMES = {
    "embed": "wte", "pos_embed": "wpe", "norm": "ln_f", "attn_norm": "ln_1", "mlp_norm": "ln_2",
    "attn.qkv": "attn.c_attn", "attn.out": "attn.c_proj", "mlp.up": "mlp.c_fc",
    "mlp.out": "mlp.c_proj",
}  # fmt: skip
LLAMA_NAMES = {
    "embed": "embed_tokens", "norm": "norm", "attn_norm": "input_layernorm",
    "mlp_norm": "post_attention_layernorm", "attn.out": "self_attn.o_proj",
    "attn.qkv": "self_attn.q_proj self_attn.k_proj self_attn.v_proj",
    "attn.q_norm": "self_attn.q_norm", "attn.k_norm": "self_attn.k_norm",
    "mlp.up": "mlp.gate_proj mlp.up_proj", "mlp.out": "mlp.down_proj",
}  # fmt: skip
NOT_WEIGHTS = re.compile(r".*(\.attn\.(masked_)?bias|rotary_emb\.inv_freq)")


def import_config(raw: dict[str, Any]) -> GPTConfig:
    family = raw.get("model_type")

    def require(source: dict[str, Any], key: str, *allowed: Any) -> None:
        if source.get(key) is not None and source[key] not in allowed:
            raise UserError(f"model.py cannot compute {key} = {source[key]!r:.100} exactly")

    if not isinstance(family, str) or family not in CLASSES:
        raise UserError(f"model.py runs the model types {', '.join(CLASSES)}, and not {family!r}")
    require(raw, "quantization_config")
    require(raw, "architectures", [CLASSES[family]])
    keys: dict[str, tuple[str, Any]] = dict(GPT2_KEYS if family == "gpt2" else LLAMA_KEYS)
    values = {
        ours: default if raw.get(key) is None else raw[key] for ours, (key, default) in keys.items()
    }
    if family == "gpt2":
        require(raw, "activation_function", "gelu_new", "gelu_pytorch_tanh")
        require(raw, "scale_attn_weights", True)
        require(raw, "scale_attn_by_inverse_layer_idx", False)
        require(raw, "add_cross_attention", False)
        return build(GPTConfig, values | GPT2_FIXED)
    require(raw, "hidden_act", "silu", "swish")
    require(raw, "rope_interleaved", False)
    rope = raw.get("rope_scaling") or raw.get("rope_parameters") or {}  # transformers 4, and 5
    if not isinstance(rope, dict):
        raise UserError("the RoPE settings in config.json must be an object")
    for source in (raw, rope):
        require(source, "partial_rotary_factor", 1)
    for key in ("rope_type", "type"):
        require(rope, key, "default", "llama3")
    values["rope_theta"] = rope.get("rope_theta", raw.get("rope_theta", 10_000.0))
    if rope.get("rope_type", rope.get("type")) == "llama3":
        values["rope_scaling"] = [rope.get(key) for key in ROPE_SCALING]
    biased = bool(raw.get("attention_bias")) and family in ("llama", "qwen3")
    if biased != (bool(raw.get("mlp_bias")) and family == "llama"):
        raise UserError("model.py cannot compute attention_bias and mlp_bias set differently")
    values["bias"] = "qkv" if family == "qwen2" else "all" if biased else "none"
    if family == "qwen3":
        values |= {"qk_norm": True, "head_dim": raw.get("head_dim", 128)}
    if family == "mistral" or (family != "llama" and raw.get("use_sliding_window")):
        values["window"] = raw.get("sliding_window", 4096) or 0
        if family != "mistral":
            layers, first = build(GPTConfig, values).n_layer, raw.get("max_window_layers", 28)
            kinds = raw.get("layer_types") or ["full_attention"] * min(first, layers)
            values["full_layers"] = [i for i, kind in enumerate(kinds) if kind == "full_attention"]
    return build(GPTConfig, values | LLAMA_FIXED)


def export_config(config: GPTConfig) -> dict[str, Any]:
    """Their config.json, or an error that names the settings which they have no place for."""
    if config.positions == "learned":
        family = "gpt2"
    elif config.qk_norm or config.bias == "qkv":
        family = "qwen3" if config.qk_norm else "qwen2"
    else:
        family = "mistral" if config.window else "llama"
    keys = GPT2_KEYS if family == "gpt2" else LLAMA_KEYS
    raw = {key: getattr(config, ours) for ours, (key, _) in keys.items()}
    raw |= {"model_type": family, "architectures": [CLASSES[family]]}
    if family != "gpt2":
        raw["rope_theta"] = config.rope_theta
        if config.rope_scaling:
            scaling = dict(zip(ROPE_SCALING, config.rope_scaling, strict=True))
            raw["rope_scaling"] = {"rope_type": "llama3", **scaling}
    if family == "llama":
        raw["attention_bias"] = raw["mlp_bias"] = config.bias == "all"
    elif family != "gpt2":
        raw["sliding_window"] = config.window or None
    if family.startswith("qwen") and config.window:
        kinds = ["full" if i in config.full_layers else "sliding" for i in range(config.n_layer)]
        raw |= {"use_sliding_window": True, "layer_types": [f"{k}_attention" for k in kinds]}
    # Whatever does not survive the way back cannot be exported.
    ours, theirs = asdict(config), asdict(import_config(raw))
    unused = {"dropout", "latent_dim"} | ({"rope_theta"} if family == "gpt2" else set())
    lost = [key for key in ours if ours[key] != theirs[key] and key not in unused]
    if lost:
        changes = "; ".join(f"{key} is {ours[key]!r}, not {theirs[key]!r}" for key in lost)
        raise UserError(
            f"transformers' {CLASSES[family]} cannot hold this model: {changes}. "
            "Runs of configs/llama.toml can be exported"
        )
    return raw


def _names(model: GPT) -> Iterator[tuple[str, list[str], bool]]:
    """Each of our weights, their names for it, and whether they store it transposed."""
    gpt2 = model.config.positions == "learned"
    base, layers, names = (
        ("transformer", "h", GPT2_NAMES) if gpt2 else ("model", "layers", LLAMA_NAMES)
    )
    for name, weight in model.state_dict().items():
        match = re.fullmatch(r"(?:blocks\.(\d+)\.)?(.+)\.(weight|bias)", name)
        if name == "head.weight":
            yield name, ["lm_head.weight"], False
        elif match and match[2] in names:
            prefix = f"{base}.{layers}.{match[1]}" if match[1] else base
            theirs = [f"{prefix}.{part}.{match[3]}" for part in names[match[2]].split()]
            yield name, theirs, gpt2 and bool(match[1]) and weight.ndim == 2
        else:
            raise UserError(f"model.py has a weight, {name}, that Hugging Face models do not")


def _stored_weights(folder: Path) -> dict[str, Callable[[], Tensor]]:
    """For each of their names, a function that reads that weight."""
    files, index = ["model.safetensors"], "model.safetensors.index.json"
    if not (folder / files[0]).exists():
        if not (folder / index).exists():
            raise UserError(
                f"{folder} has no model.safetensors. Pickled weights (.bin, .pt) can run code "
                "when loaded, so they are not read: convert them to safetensors"
            )
        shards = dict(read_json(folder / index).get("weight_map") or {}).values()
        files = sorted({Path(str(shard)).name for shard in shards})
    stored: dict[str, Callable[[], Tensor]] = {
        key: partial(read_tensor, folder / file, key)
        for file in files
        for key in tensor_names(folder / file)
    }
    if "wte.weight" in stored:  # the first GPT-2 files have no prefix
        stored = {k if k.startswith("lm_") else f"transformer.{k}": x for k, x in stored.items()}
    return stored


def _fill(weight: Tensor, parts: list[Tensor], name: str) -> None:
    """Ours is their parts, stacked."""
    if any(not x.is_floating_point() or x.itemsize < 2 for x in parts):
        raise UserError(f"{name} is quantised, which model.py cannot compute")
    rows = [len(x) if x.ndim and x.shape[1:] == weight.shape[1:] else -1 for x in parts]
    if min(rows) < 0 or sum(rows) != len(weight):
        shapes = " + ".join(str(list(x.shape)) for x in parts)
        raise UserError(f"{name} does not fit config.json: it is {shapes}, not {[*weight.shape]}")
    for target, part in zip(weight.split(rows), parts, strict=True):
        target.copy_(part)


def import_model(folder: Path, device: torch.device, dtype: torch.dtype) -> GPT:
    """The weights go from the files to the device one at a time, so the host needs little room."""
    config = import_config(read_json(folder / "config.json"))
    stored, shapes = _stored_weights(folder), skeleton(config)
    sources = list(_names(shapes))
    wanted = [key for _, theirs, _ in sources for key in theirs]
    if missing := [key for key in wanted if key not in stored]:
        raise UserError(f"{folder} lacks the weight {missing[0]}")
    extra = [key for key in stored.keys() - set(wanted) if not NOT_WEIGHTS.fullmatch(key)]
    embedding = next(theirs[0] for name, theirs, _ in sources if name == "embed.weight")
    if "lm_head.weight" in extra and stored["lm_head.weight"]().equal(stored[embedding]()):
        extra.remove("lm_head.weight")
    if extra:
        raise UserError(f"{folder} has a weight that model.py has no use for: {min(extra)}")
    empty = shapes.state_dict()
    weights = dict(zip(empty, empty_like_all(list(empty.values()), device, dtype), strict=True))
    for name, theirs, transposed in sources:
        parts = [stored[key]().t() if transposed else stored[key]() for key in theirs]
        _fill(weights[name], parts, f"{theirs[0]} in {folder}")
    return assemble(config, weights, folder)


def import_tokenizer(folder: Path) -> Tokenizer:
    def optional(name: str) -> dict[str, Any]:
        return read_json(folder / name) if (folder / name).exists() else {}

    spec = read_text(folder / "tokenizer.json", limit=200_000_000)
    settings = optional("tokenizer_config.json")
    names = {
        key: token["content"] if isinstance(token, dict) else token
        for key in ("bos_token", "eos_token", "unk_token", "pad_token")
        if (token := settings.get(key))
    }
    ends = []
    for source in (optional("config.json"), optional("generation_config.json")):
        ids = source.get("eos_token_id")
        ends += ids if isinstance(ids, list) else [] if ids is None else [ids]
    if not ends and "eos_token" in names:
        added = json.loads(spec).get("added_tokens", [])
        ends = [token["id"] for token in added if token["content"] == names["eos_token"]]
    if not ends:
        raise UserError(f"{folder} names no end-of-text token: add eos_token_id to its config.json")
    template = settings.get("chat_template")
    if (folder / "chat_template.jinja").exists():
        template = read_text(folder / "chat_template.jinja")
    elif isinstance(template, list):
        template = next((t["template"] for t in template if t["name"] == "default"), None)
    values = {"spec": spec, "chat_template": template, "special_names": names}
    return build(Tokenizer, values | {"kind": "huggingface", "eos_ids": list(dict.fromkeys(ends))})


def _as_tokenizer_json(tokenizer: Tokenizer) -> str:
    if tokenizer.kind == "huggingface":
        return tokenizer.spec
    ranks, pattern = {bytes([b]): b for b in range(256)}, ""
    if tokenizer.kind == "tiktoken":
        ranks = tokenizer.backend._mergeable_ranks
        # There `{1,3}+` is possessive; in tokenizers' dialect it would repeat. `$` differs too.
        pattern = tokenizer.backend._pat_str.replace("}+", "}").replace("$", r"\z")
    letters = {byte: letter for letter, byte in tokenizers.byte_alphabet().items()}
    spelled = {token: "".join(letters[b] for b in token) for token in ranks}
    merges = [  # tiktoken joins any two tokens that make a token, the lowest-ranked result first
        (spelled[token[:cut]], spelled[token[cut:]])
        for token in sorted(ranks, key=ranks.__getitem__)
        for cut in range(1, len(token))
        if token[:cut] in ranks and token[cut:] in ranks
    ]
    vocab = {spelled[token]: rank for token, rank in ranks.items()}
    vocab[tokenizers.END_OF_TEXT] = tokenizer.eos_ids[0]
    backend = tokenizers.byte_level_bpe(vocab, merges, pattern)
    backend.add_special_tokens([tokenizers.END_OF_TEXT])
    return str(backend.to_str())


def export(model: GPT, tokenizer: Tokenizer, out: Path) -> None:
    raw, config = export_config(model.config), model.config
    require_new(out)
    if not is_stock():
        raise UserError(
            "model.py has been edited in a way that changes its results, so transformers would "
            "compute something else from these weights"
        )
    weights: dict[str, Tensor] = {}
    ours = model.state_dict()
    for name, theirs, transposed in _names(model):
        weight = ours[name].T if transposed else ours[name]
        heads = [config.n_head, config.n_kv_head, config.n_kv_head]
        sizes = [n * config.head_dim for n in heads]
        parts = weight.split(sizes) if len(theirs) == 3 else weight.chunk(len(theirs))
        for key, part in zip(theirs, parts, strict=True):
            weights[key] = part.clone(memory_format=torch.contiguous_format)
    ends = tokenizer.eos_ids
    raw |= {"bos_token_id": tokenizer.start[0], "dtype": "float32"}
    raw["eos_token_id"] = ends[0] if len(ends) == 1 else list(ends)
    names = tokenizer.special_names or {"eos_token": tokenizers.END_OF_TEXT}
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", **names}
    with atomic(out) as folder:
        folder.mkdir()
        write_tensors(weights, folder / "model.safetensors")
        write_json(folder / "config.json", raw)
        write_json(folder / "tokenizer_config.json", settings)
        (folder / "tokenizer.json").write_text(_as_tokenizer_json(tokenizer), encoding="utf-8")
        if tokenizer.chat_template:
            (folder / "chat_template.jinja").write_text(tokenizer.chat_template, encoding="utf-8")
