"""Each shipped variant against GQA of the same shape: decode for 8 rows, and training.

    python -m benchmarks.variants [--tokens 4096]

Random weights. The variants take turns, and each figure is the median of its rounds.
"""

import argparse
import time
from dataclasses import asdict, replace
from statistics import median
from typing import Any

import torch

from benchmarks.common import against
from kvgpt.common.console import facts
from kvgpt.common.device import choose_device, choose_dtype, clock, device_name, dtype_name
from kvgpt.lab.bench import SHAPES, SMALL, rates, timed_compile
from kvgpt.model import GPT, GPTConfig
from kvgpt.options import TrainOptions
from kvgpt.storage.weights import random_model
from kvgpt.tokens.tokenizer import Tokenizer
from kvgpt.train import batch_loss
from kvgpt.training.loss import Loss
from kvgpt.training.optim import Optimizer
from kvgpt.training.setup import fresh_config
from kvgpt.variants.registry import make_config

ROWS, NEW_TOKENS, ROUNDS = 8, 200, 3
VARIANTS: dict[str, tuple[dict[str, Any], float]] = {
    "sinks": ({"window": 256}, 1.5),
    "delta": ({}, 1.5),
    "shared": ({}, 0.9),
    "softcap": ({}, 0.9),
}


def decoding(base: GPTConfig, tokens: int, device: torch.device) -> list[tuple[str, str]]:
    dtype, base = choose_dtype(None, device), replace(base, context=tokens + NEW_TOKENS + 1)
    models = {"GQA": random_model(base, device, dtype)}
    for name, (settings, _) in VARIANTS.items():
        config = make_config(asdict(base) | settings | {"attention": name})
        models[name] = random_model(config, device, dtype)
    found: dict[str, list[dict[str, Any]]] = {name: [] for name in models}
    for _ in range(ROUNDS):
        for name, model in models.items():
            fast = timed_compile(None, device)
            found[name].append(rates(model, tokens, ROWS, NEW_TOKENS, compile=fast))
    decode, prefill = (
        {name: median(run[f"{phase}_tokens_per_second"] for run in found[name]) for name in found}
        for phase in ("decode", "prefill")
    )
    rows = [("GQA", f"{decode['GQA']:,.0f} tokens/s; prefill {prefill['GQA']:,.0f}")]
    for name, (_, target) in VARIANTS.items():
        ratio = against(decode[name] / decode["GQA"], target)
        rows.append((name, f"{ratio}; prefill {prefill[name] / prefill['GQA']:.2f}x"))
    return rows


def steps_per_second(config: GPTConfig, rows: int, device: torch.device) -> float:
    model = GPT(config).to(device)
    loss = Loss(model, torch.float32, batch_loss)
    optimizer = Optimizer(model, TrainOptions(muon_lr=0.01, adam_lr=0.01), torch.float32)
    batch = torch.randint(256, (rows, config.context + 1), device=device)
    seconds: list[float] = []
    deadline = time.monotonic() + 2
    while len(seconds) < 4 or time.monotonic() < deadline:
        start = clock(device)
        loss(batch).backward()
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(clock(device) - start)
    return 1 / median(seconds)


def training(name: str, context: int | None, device: torch.device) -> tuple[str, str]:
    options = TrainOptions.from_file(name)
    base = fresh_config(options, Tokenizer())
    base = replace(base, n_layer=max(4, base.n_layer), context=context or base.context)
    rows = 1 if context else options.batch_size
    gqa, delta = (
        steps_per_second(replace(base, attention=kind), rows, device)
        for kind in ("grouped", "delta")
    )
    return f"delta trains, {name}, {rows} x {base.context:,}", against(delta / gqa, 0.5)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=4096)
    tokens, device = parser.parse_args().tokens, choose_device(None)
    print(f"{device_name(device)}, {dtype_name(choose_dtype(None, device))}")
    shapes = {
        "gqa.toml in 4 layers": GPTConfig(n_layer=4, n_head=8, n_kv_head=2, mlp_dim=256),
        "bench's shape": make_config(SMALL | {"n_kv_head": 2}),
        "SmolLM2's shape": SHAPES["smollm2"],
    }
    for label, config in shapes.items():
        print(f"\n{label}, {ROWS} rows of {tokens:,} tokens")
        print(facts(decoding(config, tokens, device)))
    cases = [(name, context) for name in ("quick", "gqa", "default") for context in (None, tokens)]
    print(f"\n{facts(training(name, context, device) for name, context in cases)}")


if __name__ == "__main__":
    main()
