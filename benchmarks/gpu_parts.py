"""The measurements of `make gpu`, on random weights. The targets are for an H100.

python -m benchmarks.gpu_parts PART RESULT.json [TINY_SHAKESPEARE.txt]
"""

import json
import sys
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from benchmarks.common import against
from benchmarks.variants import VARIANTS
from kvgpt.cache.describe import measure
from kvgpt.cache.layout import head_kind
from kvgpt.common.device import choose_dtype, device_name, free_memory
from kvgpt.common.files import write_json
from kvgpt.common.units import format_bytes
from kvgpt.fast.gpu.fused import backends
from kvgpt.lab.bench import SHAPES, bandwidth, rates
from kvgpt.model import GPT
from kvgpt.options import TrainOptions
from kvgpt.storage.weights import copied, count_parameters, random_model, skeleton
from kvgpt.train import train

CUDA = torch.device("cuda")
Rows = Iterator[tuple[str, str, str]]  # what, the figure, and the path that gave it


def shaped(name: str, **changes: Any) -> GPT:
    config = replace(SHAPES[name], context=32_768, **changes)
    return random_model(config, CUDA, choose_dtype(None, CUDA))


def machine() -> Rows:
    card = torch.cuda.get_device_properties(CUDA)
    chip = f"sm_{card.major}{card.minor}, {card.multi_processor_count} SMs"
    memory = f"{format_bytes(card.total_memory)} at {format_bytes(bandwidth(CUDA))}/s"
    yield device_name(CUDA), f"{chip}, {memory}", ""


def first_run() -> Rows:
    """What KV heads buy with no flags."""
    for kv_heads in (9, 3, 1):
        r = rates(shaped("smollm2", n_kv_head=kv_heads), 32_000, 1, 128)
        decode, prefill = r["decode_tokens_per_second"], r["prefill_tokens_per_second"]
        name = f"SmolLM2's shape as {head_kind(9, kv_heads)}, 1 row of 32,000"
        yield name, f"{decode:,.0f} tokens/s; prefill {prefill:,.0f}", r["path"]


def small_decode() -> Rows:
    r = rates(shaped("smollm2"), 128, 1, 256, compile=True)
    measured = against(r["decode_tokens_per_second"], 1200, " tokens/s")
    yield "SmolLM2's shape, 1 row", measured, r["path"]


def transformers() -> Rows:
    name = "the same, to compiled transformers"
    if not find_spec("transformers"):
        yield name, "not measured: it is not installed", ""
        return
    from benchmarks.peer_transformers import decode_rate, twin

    model = shaped("smollm2")
    ours = rates(model, 128, 1, 256, compile=True)
    peer = twin(model, model.embed.weight.dtype)
    with backends(fixed_shapes=True):  # every kernel that works here
        theirs = decode_rate(peer, model.new_cache(1, 128), 256, static=True)
    yield name, against(ours["decode_tokens_per_second"] / theirs, 2), ours["path"]


def large_decode() -> Rows:
    """A smaller card gets as many of the layers as fit, and so no verdict."""
    limit, config = bandwidth(CUDA), SHAPES["llama-8b"]
    torch.cuda.empty_cache()

    def needed(layers: int) -> int:
        shape = skeleton(replace(config, n_layer=layers))
        return 2 * count_parameters(shape) + measure(shape, 14, 32_100, dtype=torch.float16)

    room = free_memory(CUDA) - 2e9
    layers = next((n for n in range(config.n_layer, 1, -1) if needed(n) < room), 1)
    r = rates(shaped("llama-8b", n_layer=layers), 32_000, 14, 64, compile=True)
    share = 100 * r["bytes_per_step"] * r["decode_tokens_per_second"] / 14 / limit
    whole = layers == config.n_layer
    measured = against(share, 80, "%") if whole else f"with {layers} layers, {share:.0f}%"
    name = "Llama 3.1 8B's shape, 14 rows of 32,000"
    yield name, f"{measured} of {format_bytes(limit)}/s", r["path"]


def beside_the_first(ways: dict[str, dict[str, Any]], work: str) -> Rows:
    """`ways` are results of `rates`."""
    first = next(iter(ways.values()))["decode_tokens_per_second"]
    for way, r in ways.items():
        decode, prefill = r["decode_tokens_per_second"], r["prefill_tokens_per_second"]
        measured = f"{decode:,.0f} tokens/s ({decode / first:.2f}x); prefill {prefill:,.0f}"
        yield f"{work}: {way}", f"{measured}; {format_bytes(r['cache_bytes'])}", r["path"]


def variants() -> Rows:
    changes: dict[str, dict[str, Any]] = {"grouped": {}}
    changes |= {name: settings for name, (settings, _) in VARIANTS.items()}
    ways = {
        name: rates(shaped("smollm2", attention=name, **settings), 8192, 32, 128)
        for name, settings in changes.items()
    }
    yield from beside_the_first(ways, "SmolLM2's shape, 32 rows of 8,192")


def smaller_caches() -> Rows:
    model = shaped("llama-8b", n_layer=4)
    caches: dict[str, dict[str, Any]] = {
        "16 bits": {},
        "8 bits": {"int8_cache": True},
        "4 bits": {"int4_cache": True},
        "a quarter kept": {"keep": 0.25, "evict": "keys"},
    }
    ways = {name: rates(model, 16_000, 16, 128, **cache) for name, cache in caches.items()}
    yield from beside_the_first(ways, "4 layers of Llama 8B, 16 rows of 16,000")


def smaller_weights() -> Rows:
    whole = shaped("llama-8b", n_layer=8)
    rounded = copied(whole, int8=True)
    ways = {"16-bit weights": rates(whole, 128, 1, 128), "8-bit": rates(rounded, 128, 1, 128)}
    yield from beside_the_first(ways, "8 layers of Llama 8B, 1 row")


def training() -> Rows:
    # The rate does not depend on the text, so bytes stand in for GPT-2's tokens.
    offline = {"data": [], "tokenizer": "bytes", "set": ["vocab_size=50304"], "plot": False}
    steps = 12 if torch.cuda.get_device_properties(CUDA).total_memory > 39e9 else 2
    with tempfile.TemporaryDirectory() as folder:
        more = {"out": f"{folder}/run", "steps": steps, "val_tokens": 1, "compile": True}
        r = train(TrainOptions.from_file("gpt2-124m", **offline | more))
    yield "training at 124M", against(r["tokens_per_second"], 450_000, " tokens/s"), r["path"]
    peak, estimate = map(format_bytes, (r["peak_memory_bytes"], r["estimated_memory_bytes"]))
    yield f"its memory, with {r['micro_batch']} rows a pass", f"{peak}; estimated {estimate}", ""


def shakespeare() -> Rows:
    with tempfile.TemporaryDirectory() as folder:
        text = {"data": sys.argv[3:]} if sys.argv[3:] else {}
        more = {"out": f"{folder}/run", "plot": False, "compile": True}
        options = TrainOptions.from_file("shakespeare", **text | more)
        r = train(options)
        log = map(json.loads, Path(folder, "run", "metrics.jsonl").read_text().splitlines())
    loss, step = min((row["val_loss"], row["step"]) for row in log if "val_loss" in row)
    seconds = step * options.batch_size * options.shape()["context"] / r["tokens_per_second"]
    both = f"{against(loss, 1.47, '', lower=True)} in {against(seconds, 20, ' s', lower=True)}"
    yield "Shakespeare's loss", both, r["path"]


def main() -> None:
    if not torch.cuda.is_available():
        raise SystemExit("there is no CUDA GPU here")
    part: Callable[[], Rows] = globals()[sys.argv[1]]
    computes = torch.ones(2, device=CUDA).sum().item() == 2  # a null GPU does not
    rows = []
    for name, figure, path in part():
        measured = figure if computes else "it ran, on a GPU that computes nothing"
        rows.append({"name": name, "measured": measured, "path": path})
        write_json(Path(sys.argv[2]), rows)  # so that a later failure loses nothing


if __name__ == "__main__":
    main()
