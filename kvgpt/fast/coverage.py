"""How much of a decode step a fast path really took over. A fallback must never pass for it."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from kvgpt.common.units import counted
from kvgpt.fast.sharing import storage


@dataclass
class Coverage:
    attention_layers: int = 0
    kernel_layers: int = 0  # those whose attention went to this path's kernel
    layers_read_in_place: int = 0  # those where the kernel was given the cache itself, and no copy
    # Those that cpu-graph hands back to PyTorch. On a GPU, all but attention are PyTorch's.
    pytorch_operations: int | None = None

    def as_json(self) -> dict[str, Any]:
        return dict(vars(self))


_counting: ContextVar[tuple[Coverage, set[int]] | None] = ContextVar("coverage", default=None)


@contextmanager
def counting(coverage: Coverage, cache_storages: set[int]) -> Iterator[None]:
    """Count afresh, over the one step that runs inside."""
    coverage.kernel_layers = coverage.layers_read_in_place = 0
    token = _counting.set((coverage, cache_storages))
    try:
        yield
    finally:
        _counting.reset(token)


def count_kernel_call(*streams: Any, copied: bool = False) -> None:
    """Each kernel calls this, with the tensors that it reads its keys and values from."""
    if found := _counting.get():
        coverage, cache_storages = found
        coverage.kernel_layers += 1
        if not copied and all(storage(x) in cache_storages for x in streams):
            coverage.layers_read_in_place += 1


def in_words(counts: dict[str, Any]) -> str:
    kernel, layers = counts["kernel_layers"], counts["attention_layers"]
    text = f"the attention kernel in {kernel} of {counted(layers, 'layer')}"
    if copies := kernel - counts["layers_read_in_place"]:
        text += f", on a copy of the cache in {copies}"
    if counts["pytorch_operations"] is not None:
        text += f"; {counted(counts['pytorch_operations'], 'operation')} a step left to PyTorch"
    return text


def path_rows(result: dict[str, Any]) -> list[tuple[str, str]]:
    """For a report, from its JSON."""
    paths = f"{result['path']} (prefill: {result['prefill_path']})"
    rows = [("path", f"{paths}, {result['warmup_seconds']:.1f} s of warm-up")]
    return rows if result["path"] == "plain" else [*rows, ("kernels", in_words(result))]
