"""Check `kvgpt size` against the cache tensors of every causal model that transformers ships.

    python -m benchmarks.size_sweep            check the shipped table of families
    python -m benchmarks.size_sweep --write    rebuild it: a family that is ever wrong is refused

Each family is tried as its default file, with optional fields left out, and with other shapes.
"""

import argparse
import dataclasses
import json
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

import transformers

from benchmarks.cache_oracle import FAMILIES, cached_layers
from kvgpt.common.errors import UserError
from kvgpt.size import configs, fields, parameters

Raw = dict[str, Any]
WANTED = {key for keys in fields.SPELLINGS.values() for key in keys} | set(
    """sliding_window use_sliding_window max_window_layers attention_chunk_size multi_query
    new_decoder_architecture kv_lora_rank q_lora_rank qk_rope_head_dim qk_nope_head_dim v_head_dim
    num_kv_shared_layers attn_layer_period attn_layer_offset sliding_window_pattern
    tie_word_embeddings moe_intermediate_size first_k_dense_replace n_shared_experts
    """.split()  # noqa: SIM905
)
# Some defaults cannot build a model; these are what real files of those families say.
REPAIRS: dict[str, Raw] = {
    "bamba": {"attn_layer_indices": [1, 4]},
    "dbrx": {"attn_config": {"kv_n_heads": 4, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_v2": {"num_experts_per_tok": 2, "moe_intermediate_size": 1408},
    "glm4_moe": {"head_dim": 128},
    "dots1": {"n_routed_experts": 8, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "granitemoehybrid": {"num_hidden_layers": 4, "layer_types": ["mamba", "attention"] * 2},
    "hunyuan_v1_dense": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 128},
    "lfm2_moe": {"num_hidden_layers": 4, "layer_types": ["conv", "full_attention"] * 2},
    "ministral": {"head_dim": 128},
    "nemotron": {"num_key_value_heads": 8},
}
PER_LAYER = ("_types", "layers_block_type", "per_layer_config", "no_rope_layers", "_per_layer")


def _float(x: Raw) -> Any:
    return float(x["__float__"]) if "__float__" in x else x  # how a file spells infinity


def as_config(raw: Raw) -> Any:
    return transformers.AutoConfig.for_model(**json.loads(json.dumps(raw), object_hook=_float))


def as_file(config: Any) -> Raw:
    raw: Raw = json.loads(config.to_json_string(use_diff=False))
    return raw


def files(family: str) -> dict[str, Raw]:
    minimal = {"model_type": family} | REPAIRS.get(family, {})
    default = as_file(as_config(minimal))
    if "text_config" in default:  # its language model is swept as a family of its own
        return {"default": default}
    unlisted = {key: x for key, x in default.items() if not key.endswith(PER_LAYER)}
    f = fields.Fields(default, None)
    layers, heads = (
        next((k for k in fields.SPELLINGS[n] if k in default), n) for n in ("layers", "query heads")
    )
    small = {layers: 7} if "layer_types" not in minimal else {}
    narrow = minimal | small | {heads: max(2, (f.number("query heads") or 2) // 2)}
    return {
        "default": default,
        "minimal": minimal,
        "no lists": unlisted,
        "half the heads": narrow,
        "other heads": minimal | small | {"num_key_value_heads": 2, "head_dim": 64},
        "a window": minimal
        | small
        | {"sliding_window": 96, "use_sliding_window": True, "max_window_layers": 2},
    }


def observe(family: str) -> Raw:
    """Each file, with what transformers caches for it (None where it cannot run it)."""
    seen: Raw = {}
    results: Raw = {}
    with suppress(Exception):  # a family that has no default config
        for name, raw in files(family).items():
            key = ""
            with suppress(Exception):  # a config that transformers cannot build or run
                config = as_config(raw)
                if (key := config.to_json_string(use_diff=False)) not in results:
                    results[key] = None
                    results[key] = cached_layers(config)
            seen[name] = {"file": raw, "truth": results.get(key)}
    return seen


def describe(family: str, seen: Raw) -> Raw | None:
    """A family's entry in families.json."""
    if not seen.get("default", {}).get("truth"):
        return None
    default, (layers, count) = seen["default"]["file"], seen["default"]["truth"]
    kind = type(as_config(default))
    declared = {item.name: item.default for item in dataclasses.fields(kind)}
    flat = fields.Fields(default, None).raw
    if any("index_topk" in key or key.startswith("indexer_") for key in flat):
        return None  # sparse attention keeps an index beside the cache, which the oracle misses

    def truth(name: str) -> list[Any]:
        return list((seen.get(name, {}).get("truth") or [[]])[0])

    defaults = {
        key: x for key, x in declared.items() if key in WANTED and isinstance(x, int | None)
    }
    entry: Raw = {
        "defaults": defaults,
        "harmless": sorted(
            key
            for key, x in flat.items()
            if x
            and fields.SUSPECT.search(key)
            and not fields.HARMLESS.search(key)
            and key not in WANTED
            and key not in ("layer_types", "attn_type", "layers_block_type")
        ),
        "mixed": len(set(default.get("layer_types") or default.get("layers_block_type") or [])) > 1
        or "layer_types" in REPAIRS.get(family, {})
        or family == "bamba",
        "slides_everywhere": "sliding_window" in declared
        and {w for _, w in truth("a window")} == {96},
        "ignores_kv_heads": not set(fields.SPELLINGS["KV heads"]) & set(flat),
        "ignores_head_dim": not set(fields.SPELLINGS["head size"]) & set(flat)
        and {n for n, _ in truth("other heads")} != {256},
    }
    with suppress(UserError):
        layout, f = configs.read_layout(default, {family: entry}), fields.Fields(default, entry)
        errors = {m: abs(parameters.count(f, layout.layers, m) / count - 1) for m in (2, 3)}
        best = min(errors, key=errors.__getitem__)
        entry["mlp_matrices"] = best if errors[best] < 0.05 and layers else None
    return {key: value for key, value in entry.items() if value}


def verdict(case: Raw, table: Raw) -> str:
    try:
        layout = configs.read_layout(case["file"], table)
    except UserError:
        return "refused"
    if case["truth"] is None:
        return "unchecked"
    ours = [[layer.token_bytes(1), layer.window] for layer in layout.layers]
    return "right" if ours == [list(layer) for layer in case["truth"][0]] else "wrong"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--write", action="store_true")
    parser.add_argument("--keep", type=Path, help="keep transformers' answers here between runs")
    args = parser.parse_args()
    seen: Raw = json.loads(args.keep.read_bytes()) if args.keep and args.keep.exists() else {}
    seen = {family: seen[family] if family in seen else observe(family) for family in FAMILIES}
    if args.keep:
        args.keep.write_text(json.dumps(seen))
    table: Raw = fields.families()
    if args.write:
        plain = [
            f for f in FAMILIES if "text_config" not in seen[f].get("default", {}).get("file", {})
        ]
        table = {family: describe(family, seen[family]) for family in plain}
        for family in plain:
            if wrong := [n for n, case in seen[family].items() if verdict(case, table) == "wrong"]:
                print(f"{family} is refused: it would be wrong for {wrong}")
                table[family] = None
        lines = (f"{json.dumps(family)}: {json.dumps(entry)}" for family, entry in table.items())
        Path(fields.__file__).with_name("families.json").write_text(
            "{\n" + ",\n".join(lines) + "\n}\n"
        )
    verdicts = {(f, name): verdict(case, table) for f in FAMILIES for name, case in seen[f].items()}
    defaults = Counter(
        verdicts.get((family, "default"), "no default config") for family in FAMILIES
    )
    print(f"transformers {transformers.__version__}, {len(FAMILIES)} families: {dict(defaults)}")
    print(f"all {len(verdicts)} files: {dict(Counter(verdicts.values()))}")
    if wrong_cases := [case for case, result in verdicts.items() if result == "wrong"]:
        raise SystemExit(f"wrong: {wrong_cases}")


if __name__ == "__main__":
    main()
