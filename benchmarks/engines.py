"""kvgpt beside a quantised llama.cpp, and as people run it: in short turns, on a busy machine.

    python -m benchmarks.engines [--shape qwen-0.5b] [--parts short long rows turns busy]

The model is SmolLM2-135M, or random weights in another shape. Each side gets its best setting.
"""

import argparse
import inspect
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import torch

from benchmarks.common import SMOLLM2, against
from benchmarks.generator import Generator
from benchmarks.peer_llama_cpp import LlamaCpp, quantised
from kvgpt.common.console import note, table
from kvgpt.common.device import HOST, device_name
from kvgpt.generate import generate
from kvgpt.load import load
from kvgpt.model import GPT
from kvgpt.options import Generating
from kvgpt.storage.gguf_file import export_gguf
from kvgpt.storage.weights import copied, random_model
from kvgpt.tokens.tokenizer import Tokenizer

NEW, ROUNDS = 48, 5
SHAPES: dict[str, dict[str, Any]] = {
    "smollm2": {},
    "qwen-0.5b": {"n_layer": 24, "n_embd": 896, "n_head": 14, "n_kv_head": 2, "mlp_dim": 4864},
}
Row = tuple[str, str, str, str]  # the work, ours, what it is set against, and the ratio


@dataclass
class Sides:
    models: dict[int, GPT]  # by the bits of a weight
    tokenizer: Tokenizer
    files: dict[str, Path]  # llama.cpp's, by format
    text: list[int]

    def ours(self, bits: int, rows: int, length: int, **cache: Any) -> Generator:
        usual: dict[str, Any] = {"ignore_eos": True, "compile": True, "temperature": 0}
        options = Generating(max_new_tokens=NEW + 1, num_samples=rows, **usual | cache)
        return Generator(self.models[bits], self.tokenizer, options, rows, length + NEW + 1)

    def theirs(self, kind: str, rows: int, length: int, *settings: bool) -> LlamaCpp:
        vocab = self.tokenizer.vocab_size
        return LlamaCpp(self.files[kind], vocab, self.text[:length], rows, NEW, *settings)


def in_turns(timings: dict[str, Callable[[], float]]) -> dict[str, float]:
    """The median of each, so that a noisy moment does not fall on one side only."""
    rounds = [[timing() for timing in timings.values()] for _ in range(ROUNDS)]
    found = dict(zip(timings, map(median, zip(*rounds, strict=True)), strict=True))
    note(", ".join(f"{name}: {rate:,.0f}" for name, rate in found.items()))
    return found


def compared(work: str, rates: dict[str, float], ours: str, theirs: str, target: float) -> Row:
    """The best of the settings whose names begin with `ours`, against the best of `theirs`."""
    best = [
        max((x for x in rates if x.startswith(start)), key=rates.__getitem__)
        for start in (ours, theirs)
    ]
    mine, other = (f"{rates[name]:,.0f} ({name})" for name in best)
    return work, mine, other, against(rates[best[0]] / rates[best[1]], target)


def decode_rate(ours: Generator, prompt: list[int]) -> float:
    return ours.run([prompt]).decode_tokens_per_second


def short(sides: Sides) -> Iterator[Row]:
    prompt = sides.text[:100]
    ours = {f"kvgpt {bits}": sides.ours(bits, 1, len(prompt)) for bits in (16, 8)}
    theirs = {
        f"{kind}{', flash' * flash}": sides.theirs(kind, 1, len(prompt), flash)
        for kind in sides.files
        for flash in (False, True)
    }

    def prefill_rate(side: Generator) -> float:
        side.session.cached = []
        return side.run([prompt]).prefill_tokens_per_second

    timings: dict[str, Callable[[], float]]
    timings = {name: partial(decode_rate, side, prompt) for name, side in ours.items()}
    rates = in_turns(timings | {name: partial(x.decode_rate, NEW) for name, x in theirs.items()})
    yield compared("decode, 1 row of 100, 8 bits", rates, "kvgpt 8", "Q8_0", 1.8)
    timings = {name: partial(prefill_rate, side) for name, side in ours.items()}
    rates = in_turns(timings | {name: partial(x.prefill, prompt) for name, x in theirs.items()})
    yield compared("prefill of 100, 16 bits", rates, "kvgpt 16", "BF16", 1.3)
    yield compared("prefill of 100, 8 bits", rates, "kvgpt 8", "Q8_0", 1.3)
    for peer in theirs.values():
        peer.close()


def long_chats(sides: Sides, rows: int, length: int, target: float) -> Iterator[Row]:
    prompt, timings = sides.text[:length], dict[str, Callable[[], float]]()
    for bits in (8, 4):
        ours = sides.ours(8, rows, length, **{f"int{bits}_cache": True})
        ours.run([prompt])
        timings[f"kvgpt 8, {bits}-bit cache"] = partial(decode_rate, ours, prompt)
    modes = {"": (False, False), ", flash": (True, False), ", flash, 8-bit cache": (True, True)}
    theirs = {
        f"{kind}{mode}": sides.theirs(kind, rows, length, *settings)
        for kind in ("Q8_0", "Q4_0")
        for mode, settings in modes.items()
    }
    rates = in_turns(timings | {name: partial(x.decode_rate, NEW) for name, x in theirs.items()})
    yield compared(f"decode, {rows} x {length:,}", rates, "kvgpt", "Q", target)
    for peer in theirs.values():
        peer.close()


def turns(sides: Sides) -> Iterator[Row]:
    for bits in (16, 8):
        ours, steps = sides.ours(bits, 1, 900), []
        prompt = sides.text[:200]
        for turn in range(ROUNDS + 2):
            report = ours.run([prompt])
            steps.append(report.prefill_seconds * report.decode_tokens_per_second)
            prompt = ours.session.cached[0] + sides.text[16 * turn :][:16]
        ratio = against(median(steps[2:]), 4, " steps", lower=True)
        yield (
            f"a turn of 16 tokens, {bits} bits",
            f"{1000 * report.prefill_seconds:.0f} ms",
            "",
            ratio,
        )

        shares, settings = [], {"max_new_tokens": 40, "ignore_eos": True, "compile": True}
        for story in range(ROUNDS + 3):
            start = time.perf_counter()
            report = generate(sides.models[bits], sides.tokenizer, "So " * story, None, **settings)
            working = report.prefill_seconds + report.decode_seconds
            shares.append(100 * (1 - working / (time.perf_counter() - start)))
        ratio = against(median(shares[3:]), 5, "%", lower=True)
        yield f"set-up in a later call, {bits} bits", "", "", ratio


def busy(sides: Sides) -> Iterator[Row]:
    threads = torch.get_num_threads()

    def rate(count: int) -> float:
        torch.set_num_threads(count)
        settings: dict[str, Any] = {"max_new_tokens": 100, "ignore_eos": True, "compile": True}
        report = generate(sides.models[16], sides.tokenizer, "Once", **settings)
        return report.decode_tokens_per_second

    hogs = [subprocess.Popen([sys.executable, "-c", "while 1: pass"]) for _ in range(threads - 1)]
    try:
        rates = in_turns({"default": partial(rate, threads), "one thread": partial(rate, 1)})
    finally:
        torch.set_num_threads(threads)
        for hog in hogs:
            hog.kill()
    yield compared("decode beside a busy process", rates, "default", "one thread", 0.8)


PARTS: dict[str, Callable[[Sides], Iterator[Row]]] = {
    "short": short,
    "long": partial(long_chats, rows=1, length=3500, target=2),
    "rows": partial(long_chats, rows=7, length=1800, target=3),
    "turns": turns,
    "busy": busy,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="smollm2")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    args = parser.parse_args()
    model, tokenizer = load(SMOLLM2, "cpu", "bfloat16")
    if changes := SHAPES[args.shape]:
        model = random_model(replace(model.config, **changes), HOST, torch.bfloat16)
    models = {16: copied(model), 8: copied(model, int8=True)}
    with tempfile.TemporaryDirectory() as folder:
        export_gguf(model, tokenizer, whole := Path(folder, "BF16.gguf"), torch.bfloat16)
        files = {"BF16": whole} | {kind: quantised(whole, kind) for kind in ("Q8_0", "Q4_0")}
        sides = Sides(models, tokenizer, files, tokenizer.encode(inspect.getsource(argparse)))
        rows = [row for part in args.parts for row in PARTS[part](sides)]
    print(f"tokens/s for {args.shape} on {device_name(HOST)}\n")
    print(table(["", "kvgpt", "against", "ratio"], rows))


if __name__ == "__main__":
    main()
