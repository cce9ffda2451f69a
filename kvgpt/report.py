"""What generation measured, as a live meter, a closing report and JSON."""

from dataclasses import dataclass
from typing import Any

from kvgpt import anatomy
from kvgpt.completion import Completion
from kvgpt.console import facts, gauge
from kvgpt.device import device_name, dtype_name, peak_memory
from kvgpt.model import GPT, KVCache
from kvgpt.units import counted, format_bytes
from kvgpt.weights import weight_bytes


@dataclass
class Report:
    model: GPT
    cache: KVCache | None
    completions: list[Completion]
    cached: list[list[int]]  # the tokens in each row of the cache
    estimated_bytes: int  # what the request was expected to take, beside the weights
    path: str = "plain"
    prefill_path: str = "plain"
    prefill_tokens: int = 0
    prefill_seconds: float = 0.0
    decode_tokens: int = 0
    decode_seconds: float = 0.0
    warmup_seconds: float = 0.0
    prompt_tokens_dropped: int = 0

    @property
    def context_restarts(self) -> int:
        return sum(row.context_restarts for row in self.completions)

    @property
    def cache_bytes_allocated(self) -> int:
        return self.cache.nbytes if self.cache else 0

    @property
    def cache_bytes_used(self) -> int:
        # A GPU runs ahead, and may have fed a row a few tokens past its end.
        rows = zip(self.cached, self.completions, strict=True)
        lengths = [
            min(len(held), max(len(row.tokens) - 1, row.prompt_length)) for held, row in rows
        ]
        buffers = [b for layer in self.cache.layers for b in layer.buffers] if self.cache else []
        return sum(b[0, :, 0].nbytes * sum(min(n, b.shape[2]) for n in lengths) for b in buffers)

    @property
    def prefill_tokens_per_second(self) -> float:
        return self.prefill_tokens / max(self.prefill_seconds, 1e-9)

    @property
    def decode_tokens_per_second(self) -> float:
        return self.decode_tokens / max(self.decode_seconds, 1e-9)

    def meter(self) -> str:
        used, allocated = self.cache_bytes_used, self.cache_bytes_allocated
        sizes = f"{format_bytes(used)} of {format_bytes(allocated)}"
        cache = f"cache {gauge(used / allocated)} {sizes}" if self.cache else "no cache"
        tokens = sum(len(row.tokens) - row.prompt_length for row in self.completions)
        rate = f"{self.decode_tokens_per_second:,.0f} tokens/s"
        return f"{tokens:,} tokens | {cache} | {rate}"

    def as_json(self) -> dict[str, Any]:
        one_token = self.cache or self.model.new_cache(1, 1, device="meta")
        weight = self.model.embed.weight
        measured = """cache_bytes_used cache_bytes_allocated prefill_tokens_per_second
            decode_tokens_per_second warmup_seconds path prefill_path prefill_tokens decode_tokens
            prompt_tokens_dropped context_restarts""".split()  # noqa: SIM905
        return {
            "completions": [row.as_json() for row in self.completions],
            "attention": anatomy.attention_kind(self.model),
            "cache_formula": anatomy.formula(self.model, one_token),
            "cache_bytes_per_token": anatomy.bytes_per_token(one_token),
            "mha_bytes_per_token": anatomy.mha_bytes_per_token(self.model),
            **{name: getattr(self, name) for name in measured},
            "seconds_to_first_token": self.prefill_seconds,
            "peak_memory_bytes": peak_memory(weight.device),
            "estimated_memory_bytes": weight_bytes(self.model) + self.estimated_bytes,
            "device": device_name(weight.device),
            "dtype": dtype_name(weight.dtype),
        }

    def __str__(self) -> str:
        r = self.as_json()
        mha, ratio = r["mha_bytes_per_token"], r["mha_bytes_per_token"] / r["cache_bytes_per_token"]
        saving = f"{ratio:.1f}x smaller" if ratio > 1 else "no smaller"
        used, allocated = map(format_bytes, (r["cache_bytes_used"], r["cache_bytes_allocated"]))
        scope = "whole process" if self.model.embed.weight.is_cpu else "on the device"
        rows = [
            ("attention", r["attention"]),
            ("per token", r["cache_formula"]),
            ("against MHA", f"{saving} than its {mha:,} bytes per token"),
            ("cache", f"{used} used of {allocated} allocated" if self.cache else "switched off"),
            ("prefill", f"{self.prefill_tokens:,} tokens at {self.prefill_tokens_per_second:,.0f}/s"
                        f", first token after {1000 * self.prefill_seconds:,.0f} ms"),
            ("decode", f"{self.decode_tokens:,} tokens at {self.decode_tokens_per_second:,.1f}/s"),
            ("path", f"{self.path} (prefill: {self.prefill_path}), "
                     f"{self.warmup_seconds:.1f} s of warm-up"),
            ("device", f"{r['device']}, {r['dtype']}"),
            ("peak memory", f"{format_bytes(r['peak_memory_bytes'])} ({scope})"),
        ]  # fmt: skip
        if self.prompt_tokens_dropped:
            dropped = counted(self.prompt_tokens_dropped, "token")
            rows.append(("prompt", f"too long: read without its first {dropped}"))
        if self.context_restarts:
            times = counted(self.context_restarts, "time")
            rows.append(("context", f"filled {times}; each time its newer half was kept"))
        return facts(rows)
