"""Read and write Hugging Face folders: the GPT-2 and Llama families, through model.py.

Only JSON and safetensors are read, so loading a model never runs its code.
"""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from kvgpt.common.console import note
from kvgpt.common.device import dtype_name
from kvgpt.common.errors import UserError
from kvgpt.common.files import atomic, read_json, require_new, write_json
from kvgpt.common.tidy import leaving_no_trace
from kvgpt.common.units import counted
from kvgpt.model import GPT, GPTConfig
from kvgpt.options import build
from kvgpt.storage.hf_tokenizer import export_tokenizer, generation_settings
from kvgpt.storage.hub import WEIGHTS, adapter_error, weight_files
from kvgpt.storage.stock import require_stock
from kvgpt.storage.weights import (
    Stored,
    TensorFile,
    fill,
    skeleton,
    write_tensors,
)
from kvgpt.tokens.tokenizer import Tokenizer

CLASSES = {
    "gpt2": "GPT2LMHeadModel", "llama": "LlamaForCausalLM", "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM", "qwen3": "Qwen3ForCausalLM", "arcee": "ArceeForCausalLM",
    "nemotron": "NemotronForCausalLM", "stablelm": "StableLmForCausalLM",
}  # fmt: skip
# Our config field: (their key, their default).
GPT2_KEYS = {
    "vocab_size": ("vocab_size", 50257), "context": ("n_positions", 1024),
    "n_layer": ("n_layer", 12), "n_embd": ("n_embd", 768), "n_head": ("n_head", 12),
    "mlp_dim": ("n_inner", 0), "norm_eps": ("layer_norm_epsilon", 1e-5),
    "tie_embeddings": ("tie_word_embeddings", True),
}  # fmt: skip
GPT2_ALIASES = {
    "hidden_size": "n_embd", "max_position_embeddings": "n_positions",
    "num_attention_heads": "n_head", "num_hidden_layers": "n_layer",
}  # fmt: skip
LLAMA_KEYS = {
    "vocab_size": ("vocab_size", 32_000), "context": ("max_position_embeddings", 2048),
    "n_layer": ("num_hidden_layers", 32), "n_embd": ("hidden_size", 4096),
    "n_head": ("num_attention_heads", 32), "n_kv_head": ("num_key_value_heads", 0),
    "head_dim": ("head_dim", 0), "mlp_dim": ("intermediate_size", 11_008),
    "norm_eps": ("rms_norm_eps", 1e-6), "tie_embeddings": ("tie_word_embeddings", False),
}  # fmt: skip
# Where a family's defaults are not Llama's.
QWEN_DEFAULTS = {
    "vocab_size": 151_936, "intermediate_size": 22_016, "num_key_value_heads": 32,
    "max_position_embeddings": 32_768,
}  # fmt: skip
FAMILY_DEFAULTS: dict[str, dict[str, Any]] = {
    "mistral": {
        "intermediate_size": 14_336, "num_key_value_heads": 8, "max_position_embeddings": 131_072,
    },
    "qwen2": QWEN_DEFAULTS,
    "qwen3": QWEN_DEFAULTS | {"head_dim": 128},
    "arcee": {
        "hidden_size": 2560, "intermediate_size": 18_432, "max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
    },
    "nemotron": {
        "vocab_size": 256_000, "hidden_size": 6144, "intermediate_size": 24_576,
        "num_attention_heads": 48, "max_position_embeddings": 4096, "norm_eps": 1e-5,
    },
    "stablelm": {
        "vocab_size": 50_304, "hidden_size": 2560, "intermediate_size": 6912,
        "num_key_value_heads": 32, "max_position_embeddings": 4096, "layer_norm_eps": 1e-5,
    },
}  # fmt: skip
# Three families are Llama with another MLP or another norm.
BLOCKS = {
    "arcee": {"mlp": "relu2", "norm": "rms"},
    "nemotron": {"mlp": "relu2", "norm": "layer"},
    "stablelm": {"mlp": "swiglu", "norm": "layer"},
}
EPSILON_KEYS = {"nemotron": "norm_eps", "stablelm": "layer_norm_eps"}
USUAL_ROTARY_SHARE = {"nemotron": 0.5, "stablelm": 0.25}  # of a head. We rotate all of it.
WITH_BIAS_SWITCHES = ("llama", "qwen3", "arcee", "nemotron")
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
HEAD = "lm_head.weight"
NOT_WEIGHTS = re.compile(r".*(\.attn\.(masked_)?bias|rotary_emb\.inv_freq)")


def _require(source: dict[str, Any], key: str, *allowed: Any) -> None:
    if source.get(key) is not None and source[key] not in allowed:
        raise UserError(f"model.py cannot compute {key} = {source[key]!r:.100} exactly")


def _rope_settings(raw: dict[str, Any], context: int) -> dict[str, Any]:
    rope = raw.get("rope_scaling") or raw.get("rope_parameters") or {}  # transformers 4, and 5
    if not isinstance(rope, dict) or any(isinstance(x, dict) for x in rope.values()):
        raise UserError("the RoPE settings in config.json must be one object, for all layers")
    usual = {"partial_rotary_factor": USUAL_ROTARY_SHARE.get(raw["model_type"])}
    for source in (raw, usual | raw | rope):
        _require(source, "partial_rotary_factor", 1)
    _require(raw, "rope_interleaved", False)
    key = "rope_type" if "rope_type" in rope else "type"
    _require(rope, key, "default", "llama3", "linear", "dynamic")  # dynamic acts past the context
    settings = {"rope_theta": rope.get("rope_theta", raw.get("rope_theta", 10_000.0))}
    if rope.get(key) == "llama3":
        trained = ROPE_SCALING[-1]
        rope = rope | {trained: raw.get(trained, rope.get(trained, context))}
        settings["rope_scaling"] = [rope.get(name) for name in ROPE_SCALING]
    elif rope.get(key) == "linear":  # Llama 3's rule, when every pair counts as a slow one
        settings["rope_scaling"] = [rope.get("factor"), 1.0, 2.0, 1]
    return settings


def _window_settings(raw: dict[str, Any], family: str, layers: int) -> dict[str, Any]:
    if family != "mistral" and not (family.startswith("qwen") and raw.get("use_sliding_window")):
        return {}
    first = 0 if family == "mistral" else raw.get("max_window_layers", 28)
    kinds = raw.get("layer_types") or ["full_attention"] * min(first, layers)
    full_layers = [i for i, kind in enumerate(kinds) if kind == "full_attention"]
    return {"window": raw.get("sliding_window", 4096) or 0, "full_layers": full_layers}


def _keys(family: str) -> dict[str, tuple[str, Any]]:
    keys: dict[str, tuple[str, Any]] = dict(GPT2_KEYS if family == "gpt2" else LLAMA_KEYS)
    if family in EPSILON_KEYS:
        keys["norm_eps"] = EPSILON_KEYS[family], 1e-5
    if family == "stablelm":  # its heads always share the width out among them
        del keys["head_dim"]
    return keys


def import_config(raw: dict[str, Any]) -> GPTConfig:
    """Like transformers, this goes by `model_type`, whatever `architectures` says."""
    family = raw.get("model_type")
    family = "mistral" if family == "ministral" else family  # it has windows in some layers only
    if not isinstance(family, str) or family not in CLASSES:
        raise UserError(f"model.py runs the model types {', '.join(CLASSES)}, and not {family!r}")
    _require(raw, "quantization_config")
    _require(raw, "is_causal", True)
    if raw.get("transformers_weights") not in (None, WEIGHTS):
        raise UserError(
            "config.json names other weights in transformers_weights. Rename that file to "
            "model.safetensors, and remove the key"
        )
    if family == "gpt2":
        _require(raw, "activation_function", "gelu_new", "gelu_fast", "gelu_pytorch_tanh")
        _require(raw, "add_cross_attention", False)
        raw = raw | {key: raw[alias] for alias, key in GPT2_ALIASES.items() if alias in raw}
    keys, raw = _keys(family), FAMILY_DEFAULTS.get(family, {}) | raw
    values = {
        ours: default if raw.get(key) is None else raw[key] for ours, (key, default) in keys.items()
    }
    if family == "gpt2":
        return build(GPTConfig, values | GPT2_FIXED)
    block = LLAMA_FIXED | BLOCKS.get(family, {})
    _require(raw, "hidden_act", *(["relu2"] if block["mlp"] == "relu2" else ["silu", "swish"]))
    for key in ("qk_layernorm", "use_parallel_residual") if family == "stablelm" else ():
        _require(raw, key, False)
    shape = build(GPTConfig, values)
    values |= _rope_settings(raw, shape.context) | _window_settings(raw, family, shape.n_layer)
    biased = family in WITH_BIAS_SWITCHES and len(_missing_biases(raw)) < 2
    only_qkv = family == "qwen2" or (family == "stablelm" and raw.get("use_qkv_bias"))
    values["bias"] = "qkv" if only_qkv else "all" if biased else "none"
    return build(GPTConfig, values | block | {"qk_norm": family == "qwen3"})


def export_config(config: GPTConfig) -> dict[str, Any]:
    """Their config.json, or an error that names the settings which they have no place for."""
    block = {"mlp": config.mlp, "norm": config.norm}
    if config.positions == "learned":
        family = "gpt2"
    elif block in BLOCKS.values():
        family = next(name for name, other in BLOCKS.items() if other == block)
    elif config.qk_norm or config.bias == "qkv":
        family = "qwen3" if config.qk_norm else "qwen2"
    else:
        family = "mistral" if config.window else "llama"
    raw = {key: getattr(config, ours) for ours, (key, _) in _keys(family).items()}
    raw |= {"model_type": family, "architectures": [CLASSES[family]]}
    if family != "gpt2":
        raw["rope_theta"] = config.rope_theta
        if config.rope_scaling:
            scaling = dict(zip(ROPE_SCALING, config.rope_scaling, strict=True))
            raw["rope_scaling"] = {"rope_type": "llama3", **scaling}
    if family in USUAL_ROTARY_SHARE:
        raw["partial_rotary_factor"] = 1.0
    if family in ("llama", "arcee", "nemotron"):
        raw["attention_bias"] = raw["mlp_bias"] = config.bias == "all"
    elif family == "stablelm":
        raw["use_qkv_bias"] = config.bias == "qkv"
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
            f"the nearest published family, {family}, cannot hold this model: {changes}"
        )
    return raw


def _names(model: GPT) -> Iterator[tuple[str, list[str], bool]]:
    """Each of our weights, their names for it, and whether they store it transposed."""
    gpt2 = model.config.positions == "learned"
    base, layers, names = (
        ("transformer", "h", GPT2_NAMES) if gpt2 else ("model", "layers", LLAMA_NAMES)
    )
    if model.config.mlp == "relu2" and not gpt2:  # it has no gate
        names = names | {"mlp.up": "mlp.up_proj"}
    for name, weight in model.state_dict().items():
        match = re.fullmatch(r"(?:blocks\.(\d+)\.)?(.+)\.(weight|bias)", name)
        if name == "head.weight":
            yield name, [HEAD], False
        elif match and match[2] in names:
            prefix = f"{base}.{layers}.{match[1]}" if match[1] else base
            theirs = [f"{prefix}.{part}.{match[3]}" for part in names[match[2]].split()]
            yield name, theirs, gpt2 and bool(match[1]) and weight.ndim == 2
        else:
            raise UserError(f"model.py has a weight, {name}, that Hugging Face models do not")


def _stored_weights(folder: Path, base: str) -> dict[str, Callable[[], Tensor]]:
    """For each of their names, a function that reads that weight."""
    files = weight_files(folder)
    if files == [WEIGHTS] and not (folder / WEIGHTS).exists():
        raise UserError(
            f"{folder} has no model.safetensors. Pickled weights (.bin, .pt) can run code "
            "when loaded, so they are not read: convert them to safetensors"
        )
    stored: dict[str, Callable[[], Tensor]] = {}
    for file in (TensorFile(folder / name) for name in files):
        for key in file.names:
            # A model that was saved without its head has no prefix.
            name = key if key.startswith((f"{base}.", "lm_head.")) else f"{base}.{key}"
            stored[name] = partial(file.read, key)
    return stored


def _settle_tying(
    config: GPTConfig, stored: dict[str, Callable[[], Tensor]], name: str
) -> GPTConfig:
    """Tied weights are stored under either name, or both. If those differ, they are not tied."""
    if config.tie_embeddings and HEAD in stored:
        if name in stored and not stored[name]().float().equal(stored[HEAD]().float()):
            return replace(config, tie_embeddings=False)
        stored[name] = stored.pop(HEAD)
    return config


def _missing_biases(raw: dict[str, Any]) -> tuple[str, ...]:
    """model.py has biases in attention and the MLP, or in neither. The others are then zero."""
    if raw["model_type"] not in WITH_BIAS_SWITCHES:
        return ()
    mlp = raw["model_type"] != "qwen3" and raw.get("mlp_bias")
    return (() if raw.get("attention_bias") else (".attn.",)) + (() if mlp else (".mlp.",))


def _query_factor(raw: dict[str, Any], config: GPTConfig, layer: int) -> float:
    """GPT-2 has two other scales for its scores. They fold into the queries' weights."""
    factor = 1.0 if raw.get("scale_attn_weights", True) else math.sqrt(config.head_dim)
    return factor / (layer + 1) if raw.get("scale_attn_by_inverse_layer_idx") else factor


def _stored_less_one(family: str, name: str) -> bool:
    """Nemotron adds 1 to each norm's gains."""
    return family == "nemotron" and name.endswith("norm.weight")


def _leave_out(extra: list[str], raw: dict[str, Any], folder: Path) -> None:
    """As transformers does, unless they show that the model is not of the family that it names."""
    if any(re.search("lora|adapter|ia3", key, re.I) for key in extra):
        raise adapter_error(folder)
    if extra and (raw.get("auto_map") or any(key.endswith(("scale", "scales")) for key in extra)):
        raise UserError(f"{folder} has a weight that model.py has no use for: {min(extra)}")
    if extra:
        note(
            f"left out {counted(len(extra), 'weight')} that the family lacks, such as {min(extra)}"
        )


def _require_fit(shape: torch.Size, parts: list[Tensor], name: str) -> None:
    """Ours is their parts, stacked."""
    if any(not x.is_floating_point() or x.itemsize < 2 for x in parts):
        raise UserError(f"{name} is quantised, which model.py cannot compute")
    rows = [len(x) if x.ndim and x.shape[1:] == shape[1:] else -1 for x in parts]
    if min(rows) < 0 or sum(rows) != shape[0]:
        shapes = " + ".join(str(list(x.shape)) for x in parts)
        raise UserError(f"{name} does not fit config.json: it is {shapes}, not {[*shape]}")


def stored_model(folder: Path) -> tuple[GPTConfig, Stored]:
    """Nothing large is read until a weight is asked for."""
    raw = read_json(folder / "config.json")
    config, gpt2 = import_config(raw), raw["model_type"] == "gpt2"
    in_files = _stored_weights(folder, "transformer" if gpt2 else "model")
    embedding = "transformer.wte.weight" if gpt2 else "model.embed_tokens.weight"
    config = _settle_tying(config, in_files, embedding)
    model, absent = skeleton(config), _missing_biases(raw)
    shapes = {name: weight.shape for name, weight in model.state_dict().items()}

    def read(name: str, theirs: list[str], transposed: bool) -> list[Tensor]:
        if not theirs:
            return [torch.zeros(shapes[name])]
        parts = [in_files[key]().t() if transposed else in_files[key]() for key in theirs]
        _require_fit(shapes[name], parts, f"{theirs[0]} in {folder}")
        if _stored_less_one(raw["model_type"], name):
            return [parts[0].float() + 1]
        if gpt2 and ".qkv." in name:
            q, k, v = parts[0].chunk(3)
            return [q.float() * _query_factor(raw, config, int(name.split(".")[1])), k, v]
        return parts

    stored: Stored = {}
    wanted = []
    for name, theirs, transposed in _names(model):
        is_absent = name.endswith(".bias") and any(part in name for part in absent)
        wanted += [] if is_absent else theirs
        stored[name] = partial(read, name, [] if is_absent else theirs, transposed)
    extra = [key for key in in_files.keys() - set(wanted) if not NOT_WEIGHTS.fullmatch(key)]
    if missing := [key for key in wanted if key not in in_files]:
        raise UserError(f"{folder} lacks the weight {missing[0]}")
    _leave_out(extra, raw, folder)
    return config, stored


def import_model(folder: Path, device: torch.device, dtype: torch.dtype) -> GPT:
    config, stored = stored_model(folder)
    return fill(skeleton(config), stored, device, dtype)


def their_weights(model: GPT) -> Iterator[tuple[str, Tensor, bool]]:
    """Each of their names, our weight for it, and whether they store that transposed."""
    config, ours = model.config, model.state_dict()
    qkv = [n * config.head_dim for n in (config.n_head, config.n_kv_head, config.n_kv_head)]
    for name, theirs, transposed in _names(model):
        parts = ours[name].split(qkv) if len(theirs) == 3 else ours[name].chunk(len(theirs))
        for key, part in zip(theirs, parts, strict=True):
            yield key, part, transposed


@leaving_no_trace()
def export(model: GPT, tokenizer: Tokenizer, out: Path, dtype: torch.dtype = torch.float32) -> None:
    raw = export_config(model.config)
    require_new(out)
    require_stock(model, "transformers")
    weights: dict[str, Tensor] = {}
    for key, weight, transposed in their_weights(model):
        weight = weight - 1 if _stored_less_one(raw["model_type"], key) else weight
        weight = weight.T if transposed else weight
        weights[key] = weight.to(dtype, copy=True, memory_format=torch.contiguous_format)
    generation = generation_settings(tokenizer)
    raw |= {key: generation.get(key) for key in ("bos_token_id", "eos_token_id")}
    with atomic(out) as folder:
        folder.mkdir()
        write_tensors(weights, folder / WEIGHTS)
        write_json(folder / "config.json", raw | {"dtype": dtype_name(dtype)})
        export_tokenizer(tokenizer, raw["model_type"], folder)
