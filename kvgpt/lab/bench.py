"""`kvgpt bench`: prefill and decode rates on random weights, through generate.py's own code."""

import gc
import random
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from kvgpt.cache.describe import growth, measure
from kvgpt.cache.layout import growth_in_words, head_kind, kv_head_choices
from kvgpt.common.console import note, table
from kvgpt.common.device import (
    choose_device,
    choose_dtype,
    clock,
    device_name,
    dtype_name,
    peak_memory,
    require_memory,
    reset_peak_memory,
)
from kvgpt.common.display import displayed
from kvgpt.common.errors import UserError
from kvgpt.common.plots import figure, log_axis
from kvgpt.common.units import format_bytes
from kvgpt.decoding.session import Session
from kvgpt.decoding.texts import Texts
from kvgpt.generate import decode_step, generate, generation_loop
from kvgpt.load import load_config
from kvgpt.model import GPT, GPTConfig
from kvgpt.options import BenchOptions, Generating, Rounding, build
from kvgpt.storage.weights import random_model, weight_bytes
from kvgpt.tokens.tokenizer import Tokenizer
from kvgpt.variants.registry import make_config

SMALL = {"vocab_size": 8192, "n_layer": 6, "n_embd": 512, "n_head": 8, "mlp_dim": 1536}
SHAPES = {
    "smollm2": GPTConfig(
        49_152, n_layer=30, n_embd=576, n_head=9, n_kv_head=3, mlp="swiglu", mlp_dim=1536,
        tie_embeddings=True,
    ),
    "llama-8b": GPTConfig(
        128_256, n_layer=32, n_embd=4096, n_head=32, n_kv_head=8, mlp="swiglu", mlp_dim=14_336
    ),
}  # fmt: skip


def bandwidth(device: torch.device) -> float:
    """Bytes a second: the best of a few ways to read far more than the chip's caches hold."""
    data = torch.ones(2**18 if device.type == "cuda" else 2**16, 2048, device=device)
    best = 0.0
    ways: list[Callable[[], object]] = [data.sum, lambda: data @ data[0], lambda: data.amax(1)]
    for read in ways * 5:
        start = clock(device)
        read()
        best = max(best, data.nbytes / (clock(device) - start))
    return best


def unwatched(*_: Any) -> None:
    """A timed run shows no meter, even in a notebook."""


def timed_compile(asked: bool | None, device: torch.device) -> bool | None:
    """`compile` for timings that are set side by side, which must all be on one path.

    A GPU's default path has our attention kernel. A CPU's depends on the request, so it is forced.
    """
    return True if asked is None and device.type == "cpu" else asked


def rates(model: GPT, context: int, rows: int, new_tokens: int, **settings: Any) -> dict[str, Any]:
    """One prompt of `context` tokens is read, copied to every row, and continued."""
    bits = build(Generating, settings).cache_bits
    needed = measure(model, rows, context + new_tokens, bits)
    require_memory(
        max(needed, 100 * context), model.embed.weight.device, "the cache", "ask for less"
    )
    prompt = "".join(random.Random(0).choices("abcdefghij ", k=context))
    report = generate(
        model, Tokenizer(), prompt, unwatched, max_new_tokens=new_tokens + 1, num_samples=rows,
        ignore_eos=True, seed=0, **settings,
    )  # fmt: skip
    # Embeddings are looked up and not read whole, unless they make the logits too.
    unread = [model.pos_embed] + [model.embed] * (model.head is not None)
    weights = weight_bytes(model) - sum(e.weight.nbytes for e in unread if e)
    return {
        "context": context,
        "rows": rows,
        "prefill_tokens_per_second": report.prefill_tokens_per_second,
        "decode_tokens_per_second": report.decode_tokens_per_second,
        "cache_bytes": report.cache_bytes_allocated,
        "cache_growth": growth(model, bits),
        "bytes_per_step": weights + measure(model, rows, context + new_tokens // 2, bits),
        "path": report.path,
    }


class Decoder:
    """Reads a prompt once, copies it to every row, and times decoding from there when asked."""

    @torch.inference_mode()
    def __init__(
        self, model: GPT, tokenizer: Tokenizer, prompt: list[int], rows: int, new: int, **cache: Any
    ) -> None:
        options = Generating(max_new_tokens=new, temperature=0, ignore_eos=True, **cache)
        self.session = Session(model, tokenizer, options, rows, len(prompt) + new, decode_step, 1)
        self.prompts, self.session.cached = [prompt] * rows, [[] for _ in range(rows)]
        self.session.refill(0, prompt[:-1])
        self.restore = self.session.saved(0)

    @torch.inference_mode()
    def rate(self) -> float:
        for row in range(len(self.prompts)):
            self.restore(row)
        texts = Texts(self.session, self.prompts, unwatched, prepared=True)
        return generation_loop(self.session, texts).decode_tokens_per_second


@displayed(lambda result: show(result))
def bench(options: BenchOptions) -> dict[str, Any]:
    options = replace(options, contexts=[options.context]) if options.context else options
    device = choose_device(options.device)
    dtype, name = choose_dtype(options.dtype, device), options.model or "small"
    shape = asdict(SHAPES.get(name) or load_config(name)) if options.model else SMALL
    length = max(options.contexts) + options.new_tokens + 1
    config = make_config(shape | options.shape() | {"context": length})
    if config.vocab_size < 257:
        raise UserError("the benchmark's text is bytes, so vocab_size must be at least 257")
    sweep = kv_head_choices(config.n_head, config.n_kv_head)
    if options.n_kv_head or config.attention != "grouped":
        sweep = [config.n_kv_head]
    limit, rows = bandwidth(device), []
    for kv_heads in options.kv_heads or sweep:
        model = random_model(make_config(asdict(config) | {"n_kv_head": kv_heads}), device, dtype)
        kind = (
            head_kind(config.n_head, kv_heads)
            if config.attention == "grouped"
            else config.attention
        )
        settings = {
            "compile": timed_compile(options.compile, device),
            **options.only(Rounding),
        }
        rates(model, 8, 1, 1, **settings)  # so that the first row does not pay for starting up
        for count, context in ((n, c) for n in options.batches for c in options.contexts):
            note(f"timing {kind}, {count} x {context:,} tokens")
            gc.collect()
            reset_peak_memory(device)
            row = rates(model, context, count, options.new_tokens, **settings)
            read = row["bytes_per_step"] * row["decode_tokens_per_second"] / count
            row |= {"bandwidth_share": read / limit, "peak_memory_bytes": peak_memory(device)}
            rows.append({"kind": kind, "kv_heads": kv_heads} | row)
        del model
    title = f"{name}, {dtype_name(dtype)}, {device_name(device)}, {format_bytes(limit)}/s"
    with figure(Path(options.plot), len(options.batches), title, width=4.5) as panels:
        for axes, count in zip(panels, options.batches, strict=True):
            for heads in dict.fromkeys(row["kv_heads"] for row in rows):
                line = [row for row in rows if (row["kv_heads"], row["rows"]) == (heads, count)]
                speeds = [row["decode_tokens_per_second"] for row in line]
                axes.plot(options.contexts, speeds, "o-", label=f"{line[0]['kind']}, {heads} KV")
            log_axis(axes.xaxis, options.contexts)
            axes.set(title=f"batch of {count}", xlabel="tokens of context", ylim=(0, None))
        panels[0].set(ylabel="decode tokens/s")
        panels[0].legend()
    result = {"title": title, "bandwidth": limit, "new_tokens": options.new_tokens}
    return result | {"rows": rows, "plot": options.plot}


def show(result: dict[str, Any]) -> str:
    header = ["", "KV", "rows", "context", "prefill/s", "decode/s", "cache", "peak", "read/step"]
    header += ["of limit", "path"]
    rows = [
        [r["kind"], r["kv_heads"], r["rows"], f"{r['context']:,}"]
        + [f"{r[f'{phase}_tokens_per_second']:,.0f}" for phase in ("prefill", "decode")]
        + [format_bytes(r[key]) for key in ("cache_bytes", "peak_memory_bytes", "bytes_per_step")]
        + [f"{r['bandwidth_share']:.0%}", r["path"]]
        for r in result["rows"]
    ]
    legend = f"Each cache holds its context and {result['new_tokens'] + 1:,} new tokens a row."
    growths = {(r["kind"], r["kv_heads"]): r["cache_growth"] for r in result["rows"]}
    for (kind, heads), kept in growths.items():
        legend += f"\nA row of {kind} with {heads} KV keeps {growth_in_words(kept)}."
    return f"{result['title']}\n\n{table(header, rows)}\n\n{legend}"
