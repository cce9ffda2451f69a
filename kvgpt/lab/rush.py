"""`kvgpt rush`: the same crowd of chats, in the same memory, for MHA, GQA and MQA."""

import random
from dataclasses import replace
from pathlib import Path
from typing import Any

from kvgpt.batch.engine import batch
from kvgpt.cache.describe import measure
from kvgpt.cache.layout import head_kind
from kvgpt.common.console import note, table
from kvgpt.common.device import choose_device, choose_dtype, device_name
from kvgpt.common.plots import figure
from kvgpt.common.units import format_bytes, parse_bytes
from kvgpt.model import GPTConfig
from kvgpt.options import RushOptions
from kvgpt.storage.weights import random_model, skeleton
from kvgpt.tokens.tokenizer import Tokenizer

SMALL = GPTConfig(context=2048, n_layer=4, n_embd=512, n_head=8, mlp_dim=1024)
LARGE = GPTConfig(context=16_384, n_layer=16, n_embd=2048, n_head=32)
PANELS = {
    "peak_concurrency": "chats at once",
    "wait": "median wait for the first token (s)",
    "tokens_per_second": "tokens/s",
}


def crowd(chats: int, context: int, seed: int = 0) -> list[dict[str, Any]]:
    """Chats of mixed lengths, none near the longest that the model allows."""
    rng = random.Random(seed)
    return [
        {
            "prompt": "".join(
                rng.choices("abcdefghij ", k=rng.randint(context // 16, context // 4))
            ),
            "max_new_tokens": rng.randint(64, 384),
        }
        for _ in range(chats)
    ]


def rush(options: RushOptions) -> dict[str, Any]:
    device = choose_device(options.device)
    dtype, shape = choose_dtype(options.dtype, device), LARGE if device.type == "cuda" else SMALL
    # By default, room for two MHA chats of the greatest length.
    memory = parse_bytes(
        options.cache_memory or measure(skeleton(shape), 2, shape.context, dtype=dtype)
    )
    requests, rows = crowd(options.chats, shape.context), []
    for kv_heads in (shape.n_head, shape.n_head // 4, 1):
        model = random_model(replace(shape, n_kv_head=kv_heads), device, dtype)
        for reserve in (True, False):
            row = {
                "kind": head_kind(shape.n_head, kv_heads),
                "memory": "reserved" if reserve else "paged",
            }
            note(f"running {row['kind']}, {row['memory']}")
            result = batch(
                model, Tokenizer(), requests, cache_memory=str(memory), reserve=reserve,
                ignore_eos=True, seed=0, compile=options.compile,
            )  # fmt: skip
            del result["completions"]
            rows.append(result | row | {"wait": result["seconds_to_first_token"]["median"]})
    title = f"{options.chats} chats arrive at once for {format_bytes(memory)} of cache"
    title += f" ({device_name(device)})"
    with figure(Path(options.plot), len(PANELS), title, width=3.8, height=3.6) as panels:
        for axes, (key, label) in zip(panels, PANELS.items(), strict=True):
            for side, (name, colour) in enumerate([("reserved", "#b0b7c0"), ("paged", "C0")]):
                values = [row[key] for row in rows[side::2]]
                bars = axes.bar(
                    [i + 0.4 * side - 0.2 for i in range(3)], values, 0.38, color=colour, label=name
                )
                axes.bar_label(bars, fmt="{:.1f}" if key == "wait" else "{:,.0f}", fontsize=9)
            axes.set(title=label, xticks=range(3), xticklabels=[row["kind"] for row in rows[::2]])
        panels[0].legend()
    return {"title": title, "cache_memory": memory, "rows": rows, "plot": options.plot}


def show(result: dict[str, Any]) -> str:
    rows = [
        [r["kind"], r["memory"], r["peak_concurrency"], f"{r['wait']:.1f}",
         f"{r['tokens_per_second']:,.0f}", f"{r['wasted_share']:.0%}", r["preemptions"]]
        for r in result["rows"]
    ]  # fmt: skip
    return (
        f"{result['title']}\n\n{table(['', 'memory', *PANELS.values(), 'wasted', 'pauses'], rows)}"
    )
