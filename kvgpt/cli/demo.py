"""`kvgpt demo`: train a small model, watch its cache grow, and see what fewer KV heads buy."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from kvgpt.cache.layout import head_kind
from kvgpt.cli.generate import streaming
from kvgpt.common import samples
from kvgpt.common.console import LiveText, gauge, note, progress, table
from kvgpt.common.device import choose_device, choose_dtype
from kvgpt.common.files import atomic, cache_dir, digest
from kvgpt.common.tidy import leaving_no_trace
from kvgpt.common.units import format_bytes
from kvgpt.fast.paths import cpu_kernels_are_compiled
from kvgpt.generate import generate
from kvgpt.lab.bench import SMALL, rates
from kvgpt.load import load
from kvgpt.options import DemoOptions, Hardware, TrainOptions
from kvgpt.storage.weights import random_model
from kvgpt.train import train
from kvgpt.variants.registry import make_config

PROMPT = "When a function is called,"
CONTEXT, ROWS = 4096, 8  # where the three are timed


def _train(options: DemoOptions) -> str:
    text = samples.prose()
    path = cache_dir() / f"demo-{digest(text, 8)}.txt"
    if not path.exists():
        with atomic(path) as scratch:
            scratch.write_text(text, encoding="utf-8")
    settings = options.only(Hardware) | {"compile": False, "steps": options.steps, "plot": False}
    settings["save_every"] = options.steps
    return str(Path(train(TrainOptions.from_file("demo", data=path, **settings))["out"], "latest"))


def _watch(options: DemoOptions, name: str, echo: bool) -> dict[str, Any]:
    model, tokenizer = load(name, options.device, options.dtype)
    room = model.config.context - len(tokenizer.encode_prompt(PROMPT))  # so that it never restarts
    with LiveText(echo) as live:
        live.write(PROMPT)
        report = generate(
            model,
            tokenizer,
            PROMPT,
            streaming(live),
            max_new_tokens=max(0, min(options.tokens, room)),
            temperature=0.6,
            ignore_eos=True,
            pace=options.pace,
            compile=options.compile,
        )
    result = report.as_json()
    note(f"\n{report.meter()}\nEach token added {result['cache_formula']}.")
    return result


def _side_by_side(options: DemoOptions) -> list[dict[str, Any]]:
    device, fast = choose_device(options.device), options.compile
    dtype = choose_dtype(options.dtype, device)
    if fast is None and device.type == "cpu":
        # All three must take one path, and a first compilation would outlast the demo.
        fast = cpu_kernels_are_compiled()
    shape, rows = make_config(SMALL | {"context": CONTEXT + 64}), []
    with progress("timing", 3) as advance:
        for heads in (shape.n_head, shape.n_head // 4, 1):
            model = random_model(replace(shape, n_kv_head=heads), device, dtype)
            found = rates(model, CONTEXT, ROWS, 32, compile=fast)
            rows.append({"kind": head_kind(shape.n_head, heads), "kv_heads": heads} | found)
            advance(1, "")
    return rows


def _bars(rows: list[dict[str, Any]]) -> str:
    sizes = [row["cache_bytes"] for row in rows]
    speeds = [row["decode_tokens_per_second"] for row in rows]
    cells = [
        [
            f"{row['kind']}, {row['kv_heads']} KV",
            f"{gauge(size / max(sizes), 16)} {format_bytes(size)}",
            f"{gauge(speed / max(speeds), 16)} {speed:,.0f}",
        ]
        for row, size, speed in zip(rows, sizes, speeds, strict=True)
    ]
    return table(["", "cache", "tokens/s"], cells)


@leaving_no_trace()
def run_demo(options: DemoOptions, echo: bool) -> dict[str, Any]:
    if not (name := options.trained):
        note(
            "1. Train a small GPT on Python's manual. It is short, so the model half recites it.\n"
        )
        name = _train(options)
    note(
        f"\n2. Generate, slowed to {options.pace:g} tokens/s. Each token leaves keys and values.\n"
    )
    generated = _watch(options, name, echo)
    note(
        f"\n3. A larger model, with {ROWS} chats of {CONTEXT:,} tokens. Only its KV heads differ.\n"
    )
    rows = _side_by_side(options)
    if echo:
        print(_bars(rows))
    note("\nThat is what fewer KV heads buy. `kvgpt compare` shows what they cost.")
    return {"model": name, "generated": generated, "rows": rows}
