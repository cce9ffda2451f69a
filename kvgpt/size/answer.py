"""How large a model's cache is, how many chats fit, and how fast they can run."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from kvgpt.cache.layout import Layout, head_kind, kv_head_choices
from kvgpt.common.display import displayed
from kvgpt.common.errors import UserError
from kvgpt.common.files import read_json
from kvgpt.common.gpus import GPUS
from kvgpt.common.units import parse_bytes
from kvgpt.options import SizeOptions, build, converted
from kvgpt.size.configs import read_layout
from kvgpt.size.words import describe
from kvgpt.storage.hub import MANIFEST, locate
from kvgpt.storage.manifest import read_manifest

CONFIG_LIMIT = 2_000_000  # characters
NUMBER_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2, "float8": 1, "fp8": 1, "int8": 1}


def find_layout(model: str | None, options: SizeOptions) -> Layout:
    o = options
    if any((o.n_layer, o.n_head, o.n_kv_head, o.head_dim, o.n_embd, o.window)):
        if model or not (o.n_layer and o.n_head and (o.head_dim or o.n_embd)):
            raise UserError("give a model, or else --n-layer, --n-head, and --head-dim or --n-embd")
        raw = {"n_layer": o.n_layer, "n_head": o.n_head, "n_kv_heads": o.n_kv_head}
        raw |= {"head_dim": o.head_dim, "n_embd": o.n_embd, "sliding_window": o.window}
        plain = {"flags": {"defaults": {"sliding_window": None}, "slides_everywhere": True}}
        return replace(read_layout(raw | {"model_type": "flags"}, plain), sources=[])
    path = locate(model, weights=False, tokenizer=False)
    folder = path if path.is_dir() else path.parent
    if (folder / MANIFEST).exists() and (not path.is_file() or path.name == MANIFEST):
        return _run_layout(folder)
    raw = read_json(path / "config.json" if path.is_dir() else path, CONFIG_LIMIT)
    try:
        layout = read_layout(raw)
    except UserError as error:
        raise UserError(f"cannot size {model}: {error}") from None
    files = list(path.glob("model*.safetensors")) if path.is_dir() else []
    shards = (
        int(total) if files and (total := files[0].stem.partition("-of-")[2]).isdecimal() else 1
    )
    if len(files) == shards:
        stored = sum(file.stat().st_size for file in files)
        return replace(layout, weight_bytes=stored, weights_estimated=False)
    return layout


def _run_layout(folder: Path) -> Layout:
    """A run records what its attention classes declared, so any variant is sized rightly."""
    manifest = read_manifest(folder)
    context, variant = manifest.model.get("context"), str(manifest.model.get("attention"))
    n_layer = converted("n_layer", manifest.model.get("n_layer", len(manifest.cache)), int)
    layout = Layout.of_run(manifest.cache, manifest.states, n_layer, variant)
    notes = []
    if len(layout.layers) < n_layer and not layout.states:
        notes.append("Some layers keep nothing. A step may read a cache that they share twice.")
    limit = context if isinstance(context, int) else 0
    windowed = all(0 < layer.window <= limit for layer in layout.layers) and not layout.states
    if layout.states:
        notes.append(
            f"Past its context of {limit:,} tokens, a chat starts again from its newer half."
        )
    return replace(
        layout,
        endless=windowed and manifest.model.get("positions") == "rope",
        notes=notes,
        sources=["what its attention declares"],
        context=limit or None,
        parameters=manifest.parameters,
        weight_bytes=2 * manifest.parameters,
        weights_estimated=False,
    )


@displayed(describe)
def size(model: str | Path | None = None, **settings: Any) -> dict[str, Any]:
    """What `kvgpt size --json` prints. `settings` are its flags, such as tokens=32_000."""
    options = build(SizeOptions, settings)
    return answer(find_layout(str(model) if model else None, options), options)


def number_bytes(options: SizeOptions) -> tuple[float, int]:
    """Bytes for each number, and for each vector's scale."""
    number = NUMBER_BYTES[options.dtype]
    if not (bits := options.cache_bits):
        return number, 0
    if number == 1:
        raise UserError(f"with --int{bits}-cache, --dtype is that of the scales: 16 or 32 bits")
    return 1 if bits == 8 else 0.5, number


def answer(layout: Layout, options: SizeOptions) -> dict[str, Any]:
    stored, tp, notes = number_bytes(options), options.tp, list(layout.notes)
    tokens = options.tokens or layout.context or 4096
    if layout.context and tokens > layout.context and not layout.endless:
        notes.append(f"{tokens:,} tokens is more than this model's context of {layout.context:,}.")
    one_gpu = replace(layout, layers=[layer.on_one_of(tp) for layer in layout.layers])
    per_token, per_gpu = layout.token_bytes(*stored), one_gpu.token_bytes(*stored)
    if per_gpu * tp > per_token:
        notes.append(
            f"KV heads are replicated: {tp} GPUs hold {per_gpu * tp / per_token:g} copies."
        )

    if tp > 1 and layout.states:
        notes.append("The fixed state is counted whole on each GPU.")

    weights = parse_bytes(options.weights) if options.weights else layout.weight_bytes
    estimated = layout.weights_estimated and not options.weights
    if weights and estimated:
        notes.append("The weights' size is an estimate from the config: --weights overrides it.")
    gpu = GPUS.get((options.gpu or "").lower().replace(" ", ""))
    memory = parse_bytes(options.cache_memory) if options.cache_memory else None
    if options.gpu and memory is None:
        if gpu is None and not options.gpu[0].isdecimal():
            raise UserError(f"--gpu takes a size, such as 80GB, or one of {', '.join(GPUS)}")
        if weights is None:
            raise UserError("the size of this model's weights is not known: give --weights")
        total = gpu.memory if gpu else parse_bytes(options.gpu)
        memory = max(0, int(total * (1 - options.reserve) - weights / tp))
        notes.append(
            f"{options.reserve:.0%} of each GPU is reserved for activations and the runtime."
        )
        notes += ["The weights alone do not fit: raise --tp."] * (not memory)

    def fitting(candidate: Layout) -> int | None:
        share = replace(candidate, layers=[layer.on_one_of(tp) for layer in candidate.layers])
        each = share.sequence_bytes(tokens, *stored)
        return memory // each if memory is not None and each else None

    chats, each = options.chats or fitting(layout) or 1, one_gpu.sequence_bytes(tokens, *stored)
    bandwidth = (
        parse_bytes(options.bandwidth.removesuffix("/s"))
        if options.bandwidth
        else gpu and gpu.bandwidth
    )
    flops = options.tflops * 1e12 if options.tflops else gpu and gpu.flops
    step_bytes = chats * each + (weights or 0) // tp
    operations = sum(layer.operations() * layer.held(tokens) for layer in one_gpu.layers)
    first = layout.layers[0] if layout.layers else None
    counted = bool(layout.layers or layout.states)
    alternatives = []
    for kv_heads in _kv_head_choices(layout, tp):
        other = layout.with_kv_heads(kv_heads)
        alternatives.append({
            "kind": head_kind(other.layers[0].q_heads, kv_heads),
            "kv_heads": kv_heads,
            "bytes_per_token": other.token_bytes(*stored),
            "bytes_per_sequence": other.sequence_bytes(tokens, *stored),
            "sequences": fitting(other),
        })  # fmt: skip
    return {
        "kind": layout.variant or layout.kind,
        "layers": layout.n_layer,
        "attention_layers": len(layout.layers),
        "sliding_layers": sum(layer.window > 0 for layer in layout.layers),
        "window": max((layer.window for layer in layout.layers), default=0),
        "q_heads": first.q_heads if first else 0,
        "kv_heads": first.kv_heads if first else 0,
        "head_dim": first.streams[0][1] if first else 0,
        "formula": layout.formula(*stored),
        "sources": layout.sources,
        "tokens": tokens,
        "bytes_per_token": per_token,
        # A published model's recurrent state is not counted, so nothing is claimed about it.
        "cache_growth": None if layout.hybrid or not counted else layout.growth(*stored),
        "fixed_formula": layout.fixed_formula(*stored),
        "bytes_per_sequence": layout.sequence_bytes(tokens, *stored),
        "tp": tp,
        "bytes_per_token_per_gpu": per_gpu,
        "bytes_per_token_all_gpus": per_gpu * tp,
        "parameters": layout.parameters,
        "weight_bytes": weights,
        "weights_estimated": estimated,
        "cache_memory_per_gpu": memory,
        "sequences": fitting(layout),
        "chats": chats,
        "max_tokens": None if memory is None else one_gpu.longest(memory // chats, *stored),
        "bytes_per_step_per_gpu": step_bytes,
        "min_step_seconds": step_bytes / bandwidth if bandwidth else None,
        "operations_per_byte": operations / each if each else None,
        "gpu_operations_per_byte": flops / bandwidth if flops and bandwidth else None,
        "alternatives": alternatives,
        "notes": notes,
    }


def _kv_head_choices(layout: Layout, tp: int) -> list[int]:
    """For the same model as MHA, GQA and MQA."""
    heads = {(x.q_heads, x.kv_heads) for x in layout.layers}
    if len(heads) != 1 or layout.variant or any(x.latent for x in layout.layers):
        return []
    choices = kv_head_choices(layout.layers[0].q_heads, layout.layers[0].kv_heads)
    return [n for n in choices if n % tp == 0 or tp % n == 0]
