"""What the processes hold between them."""

from typing import Any

import torch.distributed as dist

from kvgpt.cache.describe import as_mha, describe
from kvgpt.common.units import format_bytes
from kvgpt.decoding.report import Report
from kvgpt.model import GPT

OWN_KEYS = ("cache_bytes_used", "cache_bytes_allocated", "weight_bytes", "peak_memory_bytes")


def over_processes(report: Report, whole: GPT) -> dict[str, Any]:
    """The report's JSON, for the `whole` model. Every process must call this."""
    own, layout = report.as_json(), describe(whole)
    each: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(each, {key: own[key] for key in OWN_KEYS})
    per_token = layout.token_bytes(*report.number_bytes)
    in_all = own["cache_bytes_per_token"] * len(each)
    return own | {
        "attention": layout.description(),
        "cache_formula": f"{layout.formula(*report.number_bytes)} = {per_token:,} bytes",
        "cache_bytes_per_token": per_token,
        "cache_growth": layout.growth(*report.number_bytes),
        "mha_bytes_per_token": as_mha(whole).token_bytes(report.model.embed.weight.itemsize),
        "cache_bytes_per_token_per_gpu": own["cache_bytes_per_token"],
        "cache_bytes_per_token_all_gpus": in_all,
        "cache_copies": in_all / per_token,
        "cache_bytes_uncut": own["cache_bytes_uncut"] * len(each),
        **{key: sum(process[key] for process in each) for key in OWN_KEYS[:3]},
        "processes": each,
    }


def process_rows(r: dict[str, Any]) -> list[tuple[str, str]]:
    copies = "no head is copied"
    if r["cache_copies"] > 1:
        copies = f"{r['cache_copies']:g} copies, as there are more processes than KV heads"
    split = (
        f"{r['cache_bytes_per_token_per_gpu']:,} bytes per token in each, "
        f"{r['cache_bytes_per_token_all_gpus']:,} in all: {copies}"
    )
    rows = [(f"{len(r['processes'])} processes", split)]
    for rank, process in enumerate(r["processes"]):
        used, allocated, weights = (format_bytes(process[key]) for key in OWN_KEYS[:3])
        rows.append((f"  process {rank}", f"cache {used} of {allocated}; weights {weights}"))
    return rows
