"""From a Hugging Face config.json to a cache layout. It is right, or it refuses."""

from typing import Any

from kvgpt.cache.layout import Layer, Layout
from kvgpt.common.errors import UserError
from kvgpt.size.fields import Fields, families
from kvgpt.size.parameters import estimate_weights

MAX_LAYERS = 10_000
FULL, SLIDING, STATE, NOTHING = "full_attention", "sliding_attention", "state", "nothing"
KINDS = {
    FULL: FULL, "attention": FULL, "hybrid": FULL, "*": FULL, SLIDING: SLIDING,
    "chunked_attention": SLIDING, "linear_attention": STATE, "mamba": STATE, "conv": STATE,
    "recurrent": STATE, "M": STATE, STATE: STATE, "mlp": NOTHING, "moe": NOTHING, "-": NOTHING,
    "E": NOTHING,
}  # fmt: skip
STATE_SPACE = {"mamba", "mamba2", "falcon_mamba", "rwkv", "rwkv5", "rwkv6", "rwkv7", "xlstm"}
BOTH_IN_ONE_LAYER = {"falcon_h1", "zamba", "zamba2", "zaya"}  # attention beside a recurrent state
# Where a file has no list of layers, every Nth is full and the rest slide: (N's field, default).
PERIODS = {
    "gemma2": ("", 2), "vaultgemma": ("", 2), "gpt_oss": ("", 2), "olmo3": ("", 4),
    "gemma3n_text": ("", 5), "gemma3_text": ("sliding_window_pattern", 6),
    "cohere2": ("sliding_window_pattern", 4), "exaone4": ("sliding_window_pattern", 4),
}  # fmt: skip
# Older names for a family, from before transformers had it.
ALIASES = {"RefinedWeb": "falcon", "RefinedWebModel": "falcon", "kimi_k2": "deepseek_v3"}
# The language model of a multimodal file whose text_config names none.
TEXT_FAMILIES = {"llava": "llama", "llava_next": "llama", "paligemma": "gemma"}


def read_layout(raw: dict[str, Any], table: dict[str, Any] | None = None) -> Layout:
    table, outer, notes = families() if table is None else table, raw, []
    for _ in range(2):
        for key in ("thinker_config", "text_config", "llm_config", "language_config"):
            if isinstance(raw.get(key), dict):
                family = str(raw.get("model_type"))
                raw = {"model_type": TEXT_FAMILIES.get(family, f"{family}_text")} | raw[key]
                notes = [f"Only the language model ({key}) is counted; images become tokens."]
                break
    family = str(raw.get("model_type"))
    if family in STATE_SPACE:
        why = "A state-space model keeps a state of fixed size for each chat, and no KV cache."
        return Layout([], Fields(raw, None).number("layers") or 0, notes=[why])
    if outer.get("is_encoder_decoder") or "encoder_layers" in raw or "num_decoder_layers" in raw:
        raise UserError(
            "it is an encoder-decoder, whose cache depends on two lengths: its input's, for "
            "cross-attention, and its output's"
        )
    known = table.get(ALIASES.get(family, family))
    classes = str(outer.get("architectures"))
    generates = any(word in classes for word in ("CausalLM", "LMHead", "Generation", "Chat"))
    generates |= "architectures" not in outer and "num_key_value_heads" in raw
    if ("bert" in family and family != "modernbert-decoder") or raw.get(
        "use_bidirectional_attention"
    ) is True:
        raise UserError("it is an encoder, which reads its input at once and keeps no KV cache")
    if family in table and not known:
        raise UserError(
            f"the {family} family is an encoder, or has a cache that kvgpt cannot model"
        )
    if not known:
        if not generates:
            raise UserError(
                "nothing in it says that it generates text. An encoder reads its input at once, "
                "and keeps no KV cache"
            )
        notes.append(f"{family:.40} is not a checked family: its fields are read as usual.")
    f = Fields(raw, known)
    f.family = ALIASES.get(family, family)
    n_layer = f.need("layers")
    if n_layer > MAX_LAYERS:
        raise UserError(f"{n_layer:,} layers is over the limit of {MAX_LAYERS:,}")
    window = _window(f)
    kinds = _layer_kinds(f, n_layer, window)
    shared = f.number("num_kv_shared_layers", least=0) or 0  # these reuse an earlier layer's cache
    borrowed = [*range(n_layer - shared, n_layer), *(f.items("cross_attention_layers") or [])]
    if borrowed:
        notes.append(
            f"{len(borrowed)} layers read another layer's or an image's keys: not counted."
        )
    layers = [
        _layer(f, index, kind, window)
        for index, kind in enumerate(kinds)
        if kind in (FULL, SLIDING) and index not in borrowed
    ]
    if hybrid := STATE in kinds or f.family in BOTH_IN_ONE_LAYER:
        notes.append(
            f"{len(layers)} of {n_layer} layers have a KV cache. The recurrent state is extra: a "
            "fixed size for each chat, whatever its length."
        )
    sources = list(f.sources.values())
    context, (parameters, weight_bytes) = f.number("context"), estimate_weights(f, layers, outer)
    f.refuse_unread()
    return Layout(layers, n_layer, sources, notes, hybrid, context, parameters, weight_bytes)


def _window(f: Fields) -> int:
    window = f.number("attention_chunk_size") if f.family == "llama4_text" else None
    window = window or f.number("sliding_window", least=0)
    if f.raw.get("sliding_window_size") == window:  # Gemma 2 says it twice
        f.read.add("sliding_window_size")
    if "use_sliding_window" in f.defaults or (not f.known and "use_sliding_window" in f.raw):
        f.read.add("max_window_layers")
        if not f.get("use_sliding_window"):
            f.sources["sliding_window"] = "no window: use_sliding_window is off"
            return 0
    if window and f.known and not {"sliding_window", "attention_chunk_size"} & set(f.defaults):
        raise UserError(f"it has a sliding_window, and engines differ on whether {f.family} obeys")
    return window or 0


def _layer_kinds(f: Fields, n: int, window: int) -> list[str]:
    def every(period: int, chosen: int, other: str) -> list[str]:
        return [FULL if i % period == chosen % period else other for i in range(n)]

    lists = [f.items("layer_types"), f.items("layers_block_type"), f.get("hybrid_override_pattern")]
    attending = f.items("attn_layer_indices") or f.items("full_attn_idxs")
    if listed := next((x for x in lists if x), None):
        f.read.update(["sliding_window_pattern", "full_attention_interval", "max_window_layers"])
        if not isinstance(listed, list | str) or len(listed) != n:
            raise UserError(f"its list of layer types does not have {n} entries")
        if strange := [kind for kind in map(str, listed) if kind not in KINDS]:
            raise UserError(
                f"it has layers of the type {strange[0]:.60}, which kvgpt does not model"
            )
        return [KINDS[kind] for kind in listed]
    if attending:
        return [FULL if i in attending else STATE for i in range(n)]
    if f.family == "jamba":
        return every(f.need("attn_layer_period"), f.number("attn_layer_offset", 0) or 0, STATE)
    if f.family in ("qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"):
        return every(f.number("full_attention_interval") or 4, -1, STATE)
    if f.family == "llama4_text" and window:
        rotary = f.items("no_rope_layers")  # despite its name, 1 marks a layer with RoPE
        if rotary and len(rotary) >= n:
            return [SLIDING if uses else FULL for uses in rotary[:n]]
        return every(f.number("no_rope_layer_interval") or 4, -1, SLIDING)
    if f.family in PERIODS and window:
        key, period = PERIODS[f.family]
        return every((key and f.number(key)) or period, -1, SLIDING)
    if f.family in ("qwen2", "qwen3") and window:
        first = f.number("max_window_layers", least=0) or 0
        return [SLIDING if i >= first else FULL for i in range(n)]
    if f.known.get("mixed") or (window and not f.known.get("slides_everywhere")):
        raise UserError("its layers may differ in kind, and it has no layer_types to say how")
    return [SLIDING if window else FULL] * n


def _layer(f: Fields, index: int, kind: str, window: int) -> Layer:
    if kind == SLIDING and not window:
        raise UserError("it has sliding layers and no sliding_window")
    window = window if kind == SLIDING else 0
    own = _overrides(f, index, kind)
    if own:
        shared, f = f, Fields(f.raw | own, f.known)
        shared.sources["per layer"] = "some layers have shapes of their own"
    heads = f.need("query heads")
    if rank := f.number("kv_lora_rank"):
        f.read.update(["qk_nope_head_dim", "qk_head_dim", "v_head_dim", "head_dim", "use_mla"])
        f.read.add("num_key_value_heads")
        return Layer(heads, ((1, rank + f.need("qk_rope_head_dim")),), window, latent=True)
    kv_heads = _kv_heads(f, heads)
    size = f.number("head size")
    if size is None or f.known.get("ignores_head_dim"):
        given, (size, rest) = size, divmod(f.need("width"), heads)
        if rest or given not in (None, size):
            raise UserError("its width is not its query heads times a head size")
        f.sources["head size"] = f"{size} head size: width / query heads"
    if heads % kv_heads:
        raise UserError(f"its {kv_heads} KV heads do not divide its {heads} query heads")
    return Layer(heads, ((kv_heads, size), (kv_heads, f.number("v_head_dim") or size)), window)


def _overrides(f: Fields, index: int, kind: str) -> dict[str, Any]:
    """The fields in which this layer differs from the others."""
    if (table := f.get("per_layer_config")) is not None:
        if not isinstance(table, dict) or not all(isinstance(x, dict) for x in table.values()):
            raise UserError("its per_layer_config is not a table of layers")
        own: dict[str, Any] = next(
            (x for key, x in table.items() if key.lstrip("0") == str(index).lstrip("0")), {}
        )
        if odd := set(own) - {"head_dim", "num_key_value_heads", "num_attention_heads"}:
            raise UserError(f"its layers differ in {min(odd):.60}, which kvgpt does not model")
        return dict(own)
    if f.family.startswith("gemma4") and kind == FULL:
        heads = f.number("num_global_key_value_heads")
        applies = f.get("attention_k_eq_v") or (
            f.family != "gemma4_text" and "attention_k_eq_v" not in f.raw
        )
        own = {"num_key_value_heads": heads} if heads and applies else {}
        return own | {"head_dim": f.number("global_head_dim") or 512}
    return {}


def _kv_heads(f: Fields, heads: int) -> int:
    if f.family == "falcon":  # new files add a figure that transformers derives and never reads
        f.raw.pop("num_key_value_heads", None)
    count = f.number("KV heads")
    if f.family == "falcon" and (f.get("new_decoder_architecture") or "n_head_kv" in f.raw):
        f.read.add("multi_query")  # Falcon-40B leaves it on, and ignores it
        return count or heads
    if f.get("multi_query") or f.raw.get("attn_type") == "multiquery_attention":
        f.read.add("attn_type")
        f.sources["KV heads"] = "1 KV head: multi-query is on"
        return 1
    if f.raw.get("attn_type") in ("multihead_attention", "grouped_query_attention"):  # MPT
        f.read.add("attn_type")
        count = count if f.raw["attn_type"] == "grouped_query_attention" else None
    if f.family == "chatglm" and not f.get("multi_query_attention"):
        count = None
    if f.known.get("ignores_kv_heads") and count not in (None, heads) and f.family != "mpt":
        raise UserError(f"it gives KV heads, which the {f.family} family does not use")
    if count is None:
        f.sources["KV heads"] = f"{heads} KV heads: one for each query head"
    return count or heads
