"""What a batch run measured."""

import time
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from kvgpt.batch.scheduler import Scheduler
from kvgpt.cache.layout import growth_rows
from kvgpt.common.console import facts, gauge
from kvgpt.common.units import format_bytes
from kvgpt.fast.coverage import path_rows


@dataclass
class Stats:
    scheduler: Scheduler
    start: float = field(default_factory=time.perf_counter)
    warmup_seconds: float = 0.0  # left out of every time and rate
    tokens: int = 0
    prefill_tokens: int = 0
    finished: int = 0
    peak: int = 0
    first_token: list[float] = field(default_factory=list)
    gaps: list[float] = field(default_factory=list)
    last_token: dict[int, float] = field(default_factory=dict)  # by running job
    # In bytes, added up over the steps:
    in_use: int = 0
    unshared: int = 0  # what would be in use without sharing
    empty: float = 0

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self.start - self.warmup_seconds

    def token(self, arrival: int, done: bool) -> None:
        now, last = self.seconds, self.last_token.pop(arrival, None)
        (self.first_token if last is None else self.gaps).append(now - (last or 0))
        self.tokens += 1
        if not done:
            self.last_token[arrival] = now

    def step(self) -> None:
        blocks, running = self.scheduler.blocks, self.scheduler.running
        sequences = [sequence for job in running for sequence in job.sequences]
        self.peak = max(self.peak, len(running))
        self.in_use += self.bytes_in_use()
        for number, kind in enumerate(blocks.kinds):
            taken = sum(len(s.tables[number]) for s in sequences)
            filled = sum(kind.held(len(s.tokens)) for s in sequences) / kind.block_size
            self.unshared += taken * kind.block_bytes
            self.empty += max(0, taken - filled) * kind.block_bytes

    def bytes_in_use(self) -> int:
        each = self.scheduler.blocks.each
        return sum((x.count - len(x.free)) * x.kind.block_bytes for x in each)

    def meter(self) -> str:
        s = self.scheduler
        full = self.bytes_in_use() / max(
            1, sum(x.count * x.kind.block_bytes for x in s.blocks.each)
        )
        return (
            f"pool {gauge(full)} {full:.0%} | {len(s.running)} running, "
            f"{len(s.waiting) - len(s.paused)} waiting, {len(s.paused)} paused, "
            f"{self.finished} done | {self.tokens / self.seconds:,.0f} tokens/s"
        )

    def as_json(self) -> dict[str, Any]:
        def spread(values: list[float]) -> dict[str, float]:
            median, worst = np.percentile(values or [0.0], [50, 99]).tolist()
            return {"median": median, "p99": worst}

        return {
            "tokens": self.tokens,
            "prefill_tokens": self.prefill_tokens,
            "seconds": self.seconds,
            "warmup_seconds": self.warmup_seconds,
            "tokens_per_second": self.tokens / self.seconds,
            "tokens_per_second_with_warmup": self.tokens / (self.seconds + self.warmup_seconds),
            "seconds_to_first_token": spread(self.first_token),
            "seconds_between_tokens": spread(self.gaps),
            "peak_concurrency": self.peak,
            "preemptions": self.scheduler.preemptions,
            "wasted_share": self.empty / max(self.in_use, 1),
            "saved_by_sharing": max(0.0, 1 - self.in_use / self.unshared) if self.unshared else 0.0,
        }


def summary(r: dict[str, Any]) -> str:
    def times(key: str) -> str:
        return f"{1000 * r[key]['median']:,.0f} ms median, {1000 * r[key]['p99']:,.0f} ms at p99"

    cuts = []
    for key, what in [
        ("prompt_tokens_dropped", "were too long for it, and were read without their start"),
        ("context_restarts", "filled it, and went on from their newer half"),
    ]:
        if count := sum(bool(row.get(key)) for row in r["completions"]):
            cuts.append(("context", f"{count:,} of {len(r['completions']):,} texts {what}"))
    return facts(
        [
            ("pool", f"{format_bytes(r['cache_bytes_allocated'])} in {r['blocks']:,} blocks"),
            *growth_rows(r["cache_growth"]),
            (
                "throughput",
                f"{r['tokens']:,} tokens in {r['seconds']:.1f} s: {r['tokens_per_second']:,.0f}/s, "
                f"or {r['tokens_per_second_with_warmup']:,.0f}/s with warm-up",
            ),
            ("weights", format_bytes(r["weight_bytes"])),
            ("first token", times("seconds_to_first_token")),
            ("between tokens", times("seconds_between_tokens")),
            ("at once", f"{r['peak_concurrency']} at most; {r['preemptions']} pauses"),
            (
                "memory in use",
                f"{r['wasted_share']:.1%} wasted; sharing saved {r['saved_by_sharing']:.1%}",
            ),
            *path_rows(r),
            *cuts,
        ]
    )
