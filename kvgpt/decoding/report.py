"""What generation measured, as a live meter, a closing report and JSON."""

from dataclasses import InitVar, dataclass, field
from typing import Any

from kvgpt.cache.describe import as_mha, describe, number_bytes, row_bytes
from kvgpt.cache.layout import growth_rows
from kvgpt.common.console import facts, gauge
from kvgpt.common.device import device_name, dtype_name, peak_memory
from kvgpt.common.display import html_facts
from kvgpt.common.units import counted, format_bytes
from kvgpt.decoding.completion import Completion
from kvgpt.decoding.session import Session
from kvgpt.eviction.policies import DEFAULT
from kvgpt.fast.coverage import path_rows
from kvgpt.storage.int8_weights import has_int8_weights
from kvgpt.storage.weights import weight_bytes

SHOWN_TEXT = 600  # characters
CHAT_BAR = 256  # the tokens that a chat's bar spans at first


@dataclass(repr=False)
class Report:
    session: InitVar[Session]  # it is not kept, because its recordings and cache are large
    completions: list[Completion]
    cached: list[list[int]]  # the tokens in each row of the cache
    paths: dict[str, Any] = field(default_factory=dict)  # what ran, by its JSON keys
    prefill_tokens: int = 0
    prefill_seconds: float = 0.0
    decode_tokens: int = 0
    decode_seconds: float = 0.0
    warmup_seconds: float = 0.0
    prompt_tokens_dropped: int = 0
    gaps: list[tuple[int, int]] = field(default_factory=list)  # as Evictor.gaps gives them
    cuts: int = 0
    is_chat: bool = False

    @property
    def context_restarts(self) -> int:
        return sum(row.context_restarts for row in self.completions)

    def __post_init__(self, session: Session) -> None:
        self.model, self.has_cache = session.model, session.options.cache
        self.layout = describe(self.model)
        self.number_bytes = number_bytes(self.model, session.options.cache_bits)
        self.row_bytes = row_bytes(self.model, session.options.cache_bits)
        self.policy = (session.options.evict or DEFAULT) if session.evictor else None
        self.cache_bytes_allocated = session.cache_bytes
        self.estimated_bytes = session.estimated_bytes

    @property
    def path(self) -> str:
        return str(self.paths["path"])

    @property
    def prefill_path(self) -> str:
        return str(self.paths["prefill_path"])

    @property
    def cache_bytes_per_token(self) -> int:
        return self.row_bytes(1) - self.row_bytes(0)

    def lengths(self) -> list[int]:
        """Without the few tokens that a GPU, running ahead, may have fed a row past its end."""
        rows = zip(self.cached, self.completions, strict=True)
        return [min(len(held), max(len(row.tokens) - 1, row.prompt_length)) for held, row in rows]

    def bytes_by_row(self) -> list[int]:
        lengths = self.lengths()
        pairs = zip(lengths, self.gaps or [(0, 0)] * len(lengths), strict=False)
        return [kept + self.row_bytes(max(0, length - gap)) for length, (gap, kept) in pairs]

    @property
    def cache_bytes_used(self) -> int:
        return sum(self.bytes_by_row()) if self.has_cache else 0

    @property
    def prefill_tokens_per_second(self) -> float:
        return self.prefill_tokens / max(self.prefill_seconds, 1e-9)

    @property
    def decode_tokens_per_second(self) -> float:
        return self.decode_tokens / max(self.decode_seconds, 1e-9)

    def meter(self) -> str:
        used, full = self.cache_bytes_used, self.cache_bytes_allocated
        sizes = f"{format_bytes(used)} of {format_bytes(full)}"
        if self.is_chat:  # it has room for far more than it is likely to use, so the bar zooms in
            scale = self.row_bytes(CHAT_BAR)
            while 0 < scale < min(used, full):
                scale *= 4
            if 0 < scale < full:
                full, sizes = scale, f"{sizes} (the bar is {format_bytes(scale)})"
        cache = f"cache {gauge(used / max(1, full))} {sizes}" if self.has_cache else "no cache"
        tokens = sum(len(row.tokens) - row.prompt_length for row in self.completions)
        rate = f"{self.decode_tokens_per_second:,.0f} tokens/s"
        return f"{tokens:,} tokens | {cache} | {rate}"

    def as_json(self) -> dict[str, Any]:
        weight, per_token = self.model.embed.weight, self.cache_bytes_per_token
        return {
            "completions": [row.as_json() for row in self.completions],
            "attention": self.layout.description(),
            "cache_formula": f"{self.layout.formula(*self.number_bytes)} = {per_token:,} bytes",
            "cache_bytes_per_token": per_token,
            "cache_growth": self.layout.growth(*self.number_bytes),
            "mha_bytes_per_token": as_mha(self.model).token_bytes(weight.itemsize),
            "cache_bytes_used": self.cache_bytes_used,
            "cache_bytes_allocated": self.cache_bytes_allocated,
            "cache_bytes_uncut": sum(map(self.row_bytes, self.lengths())) * self.has_cache,
            "policy": self.policy,
            "cuts": self.cuts,
            "prefill_tokens": self.prefill_tokens,
            "prefill_tokens_per_second": self.prefill_tokens_per_second,
            "decode_tokens": self.decode_tokens,
            "decode_tokens_per_second": self.decode_tokens_per_second,
            "warmup_seconds": self.warmup_seconds,
            **self.paths,
            "prompt_tokens_dropped": self.prompt_tokens_dropped,
            "context_restarts": self.context_restarts,
            "seconds_to_first_token": self.prefill_seconds,
            "int8_weights": has_int8_weights(self.model),
            "weight_bytes": weight_bytes(self.model),
            "peak_memory_bytes": peak_memory(weight.device),
            "estimated_memory_bytes": weight_bytes(self.model) + self.estimated_bytes,
            "device": device_name(weight.device),
            "dtype": dtype_name(weight.dtype),
        }

    def __str__(self) -> str:
        return facts(self.rows())

    def __repr__(self) -> str:
        return f"<Report: {self.meter()}>"

    def _repr_html_(self) -> str:
        """For Jupyter."""
        texts = [("text", row.text[:SHOWN_TEXT]) for row in self.completions[:3]]
        return html_facts([*texts, *self.rows()])

    def rows(self, r: dict[str, Any] | None = None) -> list[tuple[str, str]]:
        """For people, from its JSON."""
        r = r or self.as_json()
        mha, ours = r["mha_bytes_per_token"], r["cache_bytes_per_token"]
        saving = f"{mha / ours:.1f}x smaller than" if 0 < ours < mha else "no smaller than"
        fixed = self.layout.fixed_formula(*self.number_bytes)
        used, allocated = map(format_bytes, (r["cache_bytes_used"], r["cache_bytes_allocated"]))
        scope = "whole process" if self.model.embed.weight.is_cpu else "on the device"
        cache = f"{used} used of {allocated} allocated" if self.has_cache else "switched off"
        rows = [
            ("attention", r["attention"]),
            ("per token", r["cache_formula"]),
            ("against MHA", f"{saving if ours else 'none of'} its {mha:,} bytes per token"),
            *([("fixed", fixed)] if fixed else []),
            *growth_rows(None if self.policy else r["cache_growth"]),
            ("cache", cache),
            ("weights", format_bytes(r["weight_bytes"]) + ", in 8 bits" * r["int8_weights"]),
            ("prefill", f"{self.prefill_tokens:,} tokens at {self.prefill_tokens_per_second:,.0f}/s"
                        f", first token after {1000 * self.prefill_seconds:,.0f} ms"),
            ("decode", f"{self.decode_tokens:,} tokens at {self.decode_tokens_per_second:,.1f}/s"),
            *path_rows(r),
            ("device", f"{r['device']}, {r['dtype']}"),
            ("peak memory", f"{format_bytes(r['peak_memory_bytes'])} ({scope})"),
        ]  # fmt: skip
        if self.policy:
            share = r["cache_bytes_used"] / max(1, r["cache_bytes_uncut"])
            cuts = f"{counted(self.cuts, 'cut')} by {self.policy}"
            rows.append(("evicted", f"{cuts}: it holds {share:.0%} of what it would uncut"))
        if self.prompt_tokens_dropped:
            dropped = counted(self.prompt_tokens_dropped, "token")
            rows.append(("prompt", f"too long: read without its first {dropped}"))
        if self.context_restarts:
            times = counted(self.context_restarts, "time")
            rows.append(("context", f"filled {times}; each time its newer half was kept"))
        return rows
