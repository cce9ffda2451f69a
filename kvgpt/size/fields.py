"""Look things up in a config.json whose spelling varies, and keep track of what was understood."""

import json
import re
from functools import cache
from pathlib import Path
from typing import Any

from kvgpt.common.errors import UserError

SPELLINGS = {
    "layers": ["num_hidden_layers", "n_layer", "n_layers", "num_layers"],
    "query heads": ["num_attention_heads", "n_head", "n_heads", "num_heads", "attention_heads"],
    "KV heads": ["num_key_value_heads", "num_kv_heads", "n_head_kv", "kv_n_heads", "n_kv_heads",
                 "multi_query_group_num", "num_query_groups", "num_attention_groups"],
    "head size": ["attention_head_dim", "head_dim", "kv_channels"],
    "width": ["hidden_size", "n_embd", "d_model", "n_embed"],
    "context": ["max_position_embeddings", "n_positions", "max_seq_len", "seq_length",
                "model_max_length", "max_sequence_length"],
    "vocabulary": ["vocab_size", "padded_vocab_size"],
    "MLP width": ["intermediate_size", "n_inner", "ffn_hidden_size", "ffn_dim"],
    "experts": ["num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts"],
}  # fmt: skip
# A field with one of these in its name may change the cache. Unless it was read, or is known
# to be harmless in its family, the file is refused.
SUSPECT = re.compile(
    r"kv|key_value|window|slid|swa_|chunk|latent|lora_rank|mamba|ssm|recurr|loop|ut_steps|cross_att"
    r"|hybrid|linear_(att|key|value|num)|index_|indexer|sparse_(att|config)|blocksparse|compress"
    r"|cla_|use_cla|block_configs|layers?_type|block_type|att(n|ention)_(type|layer|impl_type)"
    r"|pattern|query|head_dim|head_size|head_type|per_head|dim_head|d_head|_heads|local_att|global_att|layer_group"
    r"|(attn|attention)_(interval|every)|mixer|d_conv|conv_|per_layer_config|gqa|mqa|mla|share.*att"
    r"|bidirectional|is_causal|mem_len|state_size|d_state|prefix_lm"
)
HARMLESS = re.compile(
    r"drop|_eps|bias|norm|clip_qkv|query_key_layer_scaling|query_pre_attn|q_lora_rank|mtp_|mlp_"
    r"|chunk_size_feed|token_(id|index)|multiplier|_scale$"
)


@cache
def families() -> dict[str, dict[str, Any] | None]:
    """transformers' causal families: defaults for what a file may omit. None: not understood.

    `python -m benchmarks.size_sweep --write` makes this table, and checks it.
    """
    table: dict[str, Any] = json.loads(Path(__file__).with_name("families.json").read_bytes())
    return table


class Fields:
    def __init__(self, raw: dict[str, Any], known: dict[str, Any] | None) -> None:
        self.family, self.known = str(raw.get("model_type")), known or {}
        self.raw = dict(raw)
        for part in ("attn_config", "ffn_config"):  # MPT and DBRX
            if isinstance(raw.get(part), dict):
                self.raw = raw[part] | self.raw
        self.defaults: dict[str, Any] = self.known.get("defaults", {})
        self.read: set[str] = set(self.known.get("harmless", []))
        self.sources: dict[str, str] = {}

    def get(self, key: str) -> Any:
        self.read.add(key)
        return self.raw.get(key, self.defaults.get(key))

    def number(self, name: str, least: int = 1) -> int | None:
        """A whole number, by its name in SPELLINGS or by its exact key."""
        keys = SPELLINGS.get(name, [name])
        self.read.update(keys)
        given = [key for key in keys if key in self.raw]
        source = self.raw if given else self.defaults
        found = {key: source[key] for key in keys if source.get(key) is not None}
        for key, value in found.items():
            if type(value) is not int or not least <= value < 2**40:
                raise UserError(f"{key} is {value!r:.60}, and one positive whole number is needed")
        if not found:
            return None
        key = next(iter(found))
        # Zamba2 has two sizes of head, and many files give two lengths of context.
        if len(set(found.values())) > 1 and name in ("layers", "query heads", "KV heads"):
            raise UserError(f"the file gives different numbers of {name}: {found}")
        self.sources[name] = f"{found[key]:,} {name}: {key}{'' if given else ' (its default)'}"
        return int(found[key])

    def need(self, name: str) -> int:
        if (value := self.number(name)) is None:
            raise UserError(
                f"the file does not give its {name} ({', '.join(SPELLINGS.get(name, []))})"
            )
        return value

    def items(self, key: str) -> list[Any] | None:
        value = self.get(key)
        if value is not None and not isinstance(value, list):
            raise UserError(f"{key} is {value!r:.60}, and a list is needed")
        return value

    def refuse_unread(self) -> None:
        for key, value in self.raw.items():
            if (
                value
                and value != -1
                and key not in self.read
                and SUSPECT.search(key)
                and not HARMLESS.search(key)
            ):
                raise UserError(f"it has {key:.60} = {value!r:.60}, which may change the cache")
