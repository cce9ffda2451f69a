"""A run's metrics file, its loss plot and its closing report."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from kvgpt.cache.layout import growth_rows
from kvgpt.common.console import facts
from kvgpt.common.device import device_name
from kvgpt.common.files import atomic, parse_object
from kvgpt.common.gpus import peak_flops
from kvgpt.common.units import format_bytes
from kvgpt.model import GPT
from kvgpt.storage.weights import count_parameters


def read_metrics(path: Path) -> list[dict[str, Any]]:
    """Its whole lines. A kill or a full disk can cut one short."""
    lines = path.read_text().splitlines() if path.exists() else []
    whole = (line for line in lines if line.endswith("}") and line.count("{") == 1)
    return [parse_object(line, path) for line in whole]


class Metrics:
    """metrics.jsonl: one JSON object a line. A resumed run forgets what its checkpoint did."""

    def __init__(self, folder: Path | None, step: int) -> None:
        self.path = folder / "metrics.jsonl" if folder else None  # only one process writes
        rows = read_metrics(self.path) if self.path else []
        self.rows = [row for row in rows if row["step"] <= step]
        if self.path and self.path.exists():
            with atomic(self.path) as scratch:
                scratch.write_text("".join(json.dumps(row) + "\n" for row in self.rows))

    def add(self, **row: float) -> None:
        self.rows.append(row)
        if self.path:
            # On a full disk the run goes on, as there may be room again by its next save.
            with suppress(OSError), self.path.open("a") as file:
                file.write(json.dumps(row) + "\n")

    def plot(self, path: Path) -> None:
        from kvgpt.common.plots import figure

        with figure(path, 1) as (axes,):
            for key, style in (("train_loss", "-"), ("val_loss", "o-")):
                rows = [row for row in self.rows if key in row]
                label = key.replace("_loss", "").replace("val", "validation")
                axes.plot([r["step"] for r in rows], [r[key] for r in rows], style, label=label)
            axes.set(xlabel="step", ylabel="loss (nats per token)")
            axes.legend()


def flops_per_token(model: GPT, context: int) -> int:
    """Forward and backward: 6 for each weight that multiplies, and attention's own products."""
    c = model.config
    weights = count_parameters(model.blocks) + c.vocab_size * c.n_embd
    return 6 * weights + 12 * c.n_layer * c.n_head * c.head_dim * context


def utilisation(flops_per_second: float, device: torch.device) -> float | None:
    peak = peak_flops(device_name(device)) if device.type == "cuda" else None
    return flops_per_second / peak if peak else None


def summary(r: dict[str, Any]) -> str:
    mfu = f", {r['mfu']:.0%} of the GPU's peak FLOP/s" if r["mfu"] else ""
    passes = f", with {r['micro_batch']:,} sequences in a pass" if "micro_batch" in r else ""
    best = []
    if r["best_step"] != r["step"]:
        used = f"step {r['best_step']:,}, with {r['best_val_loss']:.4f}, which other commands use"
        best = [("best", f"{used}; the last is {Path(r['out'], 'latest')}")]
    return facts([
        ("validation", f"{r['val_loss']:.4f} nats per token, {r['val_bits_per_byte']:.4f} bits per "
                       f"byte, over {r['val_tokens']:,} tokens"),
        ("speed", f"{r['tokens_per_second']:,.0f} tokens/s ({r['path']}){mfu}"),
        ("peak memory", format_bytes(r["peak_memory_bytes"]) + passes),
        ("cache", f"{r['cache_bytes_per_token']:,} bytes per token "
                  f"in {r.get('cache_dtype', r['dtype'])}"),
        *growth_rows(r.get("cache_growth")),
        ("saved", f"step {r['step']:,} in {r['out']}"),
        *best,
    ])  # fmt: skip
