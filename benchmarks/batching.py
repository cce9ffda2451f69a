"""The paged cache against fixed batches, ours and transformers', in the same memory.

    python -m benchmarks.batching [--peers static continuous]

SmolLM2-135M in the device's default dtype. Times include prefill and recording.
"""

import argparse
import inspect
import random
import time
from collections.abc import Callable
from typing import Any

import torch

from benchmarks import peer_transformers
from benchmarks.common import SMOLLM2, against
from benchmarks.generator import Generator
from kvgpt.batch import batch
from kvgpt.batch.blocks import BlockManager, Sequence
from kvgpt.batch.scheduler import Job, Scheduler
from kvgpt.cache.describe import measure
from kvgpt.cache.kinds import Kind
from kvgpt.common.console import facts, note
from kvgpt.common.device import device_name, dtype_name
from kvgpt.load import load
from kvgpt.options import GenerateOptions

CHATS, LONGEST, ROWS = 32, 1024, 4  # the memory holds ROWS chats of the LONGEST length allowed
Chat = tuple[list[int], int]  # a prompt, and how many tokens its answer turns out to have


def scheduling_microseconds(count: int) -> float:
    blocks = BlockManager([Kind(block_size=16)], [512], copy=lambda _: None)
    rng, scheduler = random.Random(0), Scheduler(blocks, 256, 512)
    start = time.perf_counter()
    for arrival in range(count):
        prompt = rng.choices(range(1000), k=rng.randint(20, 200))
        scheduler.add(Job(arrival, [Sequence(prompt)], len(prompt) + rng.randint(10, 100)))
    while scheduler.running or scheduler.waiting:
        list(scheduler.prefills())
        for job in scheduler.decodes():
            (sequence,) = job.sequences
            scheduler.blocks.mark_stored(sequence, sequence.stored + 1)
            sequence.tokens.append(0)
            if sequence.stored == job.longest:
                scheduler.remove(job)
    return 1e6 * (time.perf_counter() - start) / count


def rate(label: str, chats: list[Chat], work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    tokens_per_second = sum(new for _, new in chats) / (time.perf_counter() - start)
    note(f"{label}: {tokens_per_second:.1f} tokens/s")
    return tokens_per_second


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", nargs="*", default=["static", "continuous"])
    peers = parser.parse_args().peers
    model, tokenizer = load(SMOLLM2)
    weight, rng = model.embed.weight, random.Random(0)
    text, memory = tokenizer.encode(inspect.getsource(argparse)), measure(model, ROWS, LONGEST)

    def prompt(length: int) -> list[int]:
        start = rng.randrange(len(text) - length)
        return tokenizer.encode(tokenizer.decode(text[start : start + length]))

    def paged(chats: list[Chat], **more: Any) -> dict[str, Any]:
        rows = [{"prompt": tokenizer.decode(p), "max_new_tokens": new} for p, new in chats]
        settings: dict[str, Any] = {
            "cache_memory": str(memory),
            "ignore_eos": True,
            "seed": 0,
            "compile": True,
        }
        return batch(model, tokenizer, rows, **settings | more)

    def fixed(chats: list[Chat], rows: int) -> None:
        for group in (chats[i : i + rows] for i in range(0, len(chats), rows)):
            new = max(new for _, new in group)  # a batch lasts as long as its longest answer
            options = GenerateOptions(max_new_tokens=new, ignore_eos=True, seed=0, compile=True)
            length = ROWS * LONGEST // rows
            Generator(model, tokenizer, options, len(group), length).run([p for p, _ in group])

    mixed = [
        (prompt(rng.randint(50, 250)), min(750, 50 + int(rng.expovariate(1 / 180))))
        for _ in range(CHATS)
    ]
    equal = [(prompt(128), 256) for _ in range(8)]
    paged(equal[:1], max_new_tokens=2, context=16)  # load the kernels
    result: dict[str, Any] = {}
    ours = rate("paged", mixed, lambda: result.update(paged(mixed)))
    reserved = rate("fixed", mixed, lambda: fixed(mixed, ROWS))
    rows = [
        ("device", f"{device_name(weight.device)}, {dtype_name(weight.dtype)}"),
        (
            "paged",
            f"{ours:.0f} tokens/s, with {result['peak_concurrency']} chats at once",
        ),
        ("wasted", against(100 * result["wasted_share"], 4, "%", lower=True)),
        ("to our fixed batches", against(ours / reserved, 2)),
    ]
    peer = peer_transformers.twin(model, weight.dtype)
    ways = {
        "static": lambda: peer_transformers.static_batches(peer, mixed, ROWS * LONGEST),
        "continuous": lambda: peer_transformers.continuous_batches(peer, mixed, ROWS * LONGEST),
    }
    for name in peers:
        with torch.no_grad():
            rows.append(
                (f"to transformers, {name}", against(ours / rate(name, mixed, ways[name]), 3))
            )
    share = rate("paged", equal, lambda: paged(equal)) / rate(
        "contiguous", equal, lambda: fixed(equal, 8)
    )
    rows.append(("equal lengths, to contiguous", against(share, 0.85)))
    for kind in ("num_samples", "num_beams"):
        saved = paged([(prompt(200), 100)], **{kind: 4})["saved_by_sharing"]
        rows.append((f"saved by sharing, {kind}=4", f"{saved:.0%}"))
    few, many = map(scheduling_microseconds, (1000, 10_000))
    rows.append(("scheduling per request", f"{few:.0f} us at 1,000 and {many:.0f} us at 10,000"))
    print(facts(rows))


if __name__ == "__main__":
    main()
