"""The ways to run a model: choose those that pay, and give up any that disagrees with model.py.

plain                       model.py as it is, through PyTorch
cpu-graph                   recorded once, replayed by compiled Numba code (tape.py)
cuda-graph                  recorded once, replayed by the GPU, on PyTorch's kernels alone
cuda-graph+triton           the same, with our attention kernel
cuda-graph+compiled+triton  the same, with compiled blocks too
"""

import importlib
import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.backends.cpu import get_cpu_capability

from kvgpt.cache.describe import caching
from kvgpt.common.console import note
from kvgpt.common.device import clock
from kvgpt.common.errors import root_cause
from kvgpt.common.files import cache_dir
from kvgpt.fast import cpu, gpu
from kvgpt.fast.eager import MANY_ROWS
from kvgpt.fast.packed import plain_attention
from kvgpt.model import GPT
from kvgpt.storage.int8_weights import has_int8_weights, plain_product
from kvgpt.storage.weights import weight_bytes

T = TypeVar("T")
PLAIN, CPU_GRAPH = "plain", "cpu-graph"
CUDA_GRAPH, CUDA_TRITON = "cuda-graph", "cuda-graph+triton"
CUDA_COMPILED = "cuda-graph+compiled+triton"
FUSED = "fused"  # for many tokens at once on a GPU: a causal kernel, with no mask
SECONDS_TO_COMPILE = 30  # on a GPU, roughly, with nothing cached
SECONDS_SAVED_PER_BLOCK = 30e-6  # compiling saves some 15 kernels, of 2 microseconds or more


def _kernels_marker() -> Path:
    """A file that exists once this copy of the CPU kernels has been compiled on this machine."""
    return cache_dir() / f"compiled-{cpu.fingerprint():x}"


def cpu_kernels_are_compiled() -> bool:
    return _kernels_marker().exists()


def load_cpu_kernels() -> None:
    importlib.import_module("kvgpt.fast.cpu.replay")
    with suppress(OSError):
        _kernels_marker().touch()


def choose_paths(
    model: GPT,
    force: bool | None,
    steps: int,
    cache_bytes: int = 0,
    paged: bool = False,
    prompt: int = 0,
    in_parts: bool = False,
) -> list[str]:
    """The paths to try, best first. Unless forced, compile only if `steps` steps repay it."""
    device, layers = model.embed.weight.device.type, model.config.n_layer
    # The kernels need instructions for 16-bit numbers, which x86 has had since AVX2.
    old = platform.machine() in ("x86_64", "AMD64") and get_cpu_capability() == "DEFAULT"
    if force is False or device not in ("cpu", "cuda") or (device == "cpu" and old):
        return [PLAIN]
    if device == "cuda":
        return _cuda_paths(force, steps * layers, in_parts or has_int8_weights(model))
    # Rough seconds: saved on each step by fewer calls and by a better read of the cache,
    # against spent once.
    read = cache_bytes + weight_bytes(model) * (8 if has_int8_weights(model) else 0.5)
    gain = steps * (layers * 3e-4 + read / 2e10) - layers * 0.01 - 0.6
    for attn in caching(model):  # and once, on a long prompt's attention
        gain += prompt * min(prompt, attn.window or prompt) * model.config.n_embd * 8e-12
    if force or paged or gain > (0 if cpu_kernels_are_compiled() else 10):
        if not cpu_kernels_are_compiled():  # said now, before any text is streamed
            note("compiling the CPU kernels, once for this machine")
        return [CPU_GRAPH, PLAIN]
    if gain > 0:
        note("run once with --compile (30 s), and requests like this will be faster from then on")
    return [PLAIN]


def _cuda_paths(force: bool | None, blocks_run: int, in_parts: bool) -> list[str]:
    if problem := gpu.triton_problem():
        if force:
            note(f"Triton cannot run here ({problem}), so nothing is compiled.")
        return [CUDA_GRAPH, PLAIN]
    if in_parts:  # a 4-bit or a cut cache, and 8-bit weights, work in a way that cannot be compiled
        return [CUDA_TRITON, CUDA_GRAPH, PLAIN]
    if force or blocks_run * SECONDS_SAVED_PER_BLOCK > SECONDS_TO_COMPILE:
        note("compiling the decode step, unless it is cached")
        return [CUDA_COMPILED, CUDA_TRITON, CUDA_GRAPH, PLAIN]
    return [CUDA_TRITON, CUDA_GRAPH, PLAIN]


def largest_gap(found: Tensor, expected: Tensor) -> Tensor:
    """As a share of the largest number."""
    return (found - expected).abs_().max() / expected.abs().max().float().clamp(min=1e-30)


class Paths:
    """Those that are still trusted, best first."""

    def __init__(
        self, model: GPT, paths: list[str], bits: int = 0, dtype: torch.dtype | None = None
    ) -> None:
        self.paths, self.warmup_seconds = list(paths), 0.0
        self.device = model.embed.weight.device
        # Rounding alone moves 16-bit results by a few percent.
        exact = (dtype or model.embed.weight.dtype) == torch.float32
        self.tolerance = 0.1 if not exact or bits == 4 else 0.02 if bits else 1e-3
        self.attention: Callable[..., Tensor] | None = None  # for prompts, once it has agreed
        self.int8_weights = has_int8_weights(model)
        self.product: Callable[..., Tensor] | None = None  # likewise, for 8-bit weights
        self.reason = ""  # why the last path was given up
        self.tried = False

    @property
    def path(self) -> str:
        return self.paths[0]

    @property
    def ran(self) -> str:
        """For reports: a request can end before its path has been needed."""
        return self.path if self.tried else PLAIN

    @property
    def attend(self) -> Callable[..., Tensor] | None:
        """For a prompt's attention, which has a kernel of its own on the cpu-graph path."""
        return (self.attention or self._try_attention) if self.path == CPU_GRAPH else None

    def _try_attention(self, q: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if self.path == CPU_GRAPH and not self.attention and q.shape[-2] >= MANY_ROWS:
            with self.trial(lambda: plain_attention(q, *args, **kwargs)) as compare:
                load_cpu_kernels()
                from kvgpt.fast.cpu.launch import attend_prompt

                compare(attend_prompt(q, *args, **kwargs))
                self.attention = attend_prompt
        return (self.attention or plain_attention)(q, *args, **kwargs)

    @property
    def multiply(self) -> Callable[..., Tensor] | None:
        """For products with 8-bit weights, outside a recording."""
        if not (self.int8_weights and self.path == CPU_GRAPH):
            return None
        return self.product or self._try_product

    def _try_product(self, x: Tensor, *args: Any) -> Tensor:
        if self.path == CPU_GRAPH and not self.product:
            with self.trial(lambda: plain_product(x.float(), *args)) as compare:
                load_cpu_kernels()
                from kvgpt.fast.cpu.launch import multiply_by_int8

                compare(multiply_by_int8(x, *args))
                self.product = multiply_by_int8
        return (self.product or plain_product)(x, *args)

    @contextmanager
    def trial(
        self,
        plain: Callable[[], T],
        distance: Callable[[T, T], Tensor] = largest_gap,  # type: ignore[assignment]
    ) -> Iterator[Callable[[T], None]]:
        """Warm-up: if what is inside fails, or disagrees with `plain`, this path is given up."""
        start = clock(self.device)
        expected = plain()  # an error here is the model's own
        self.tried = True

        def compare(found: T) -> None:
            error = distance(found, expected)
            if not error <= self.tolerance:
                raise ArithmeticError(f"its results differ from the plain path's by {error:.2%}")

        try:
            yield compare
        except Exception as failure:  # no compiler, an operation that cannot be recorded, ...
            self.reason, self.attention, self.product = root_cause(failure), None, None
            note(f"{self.paths.pop(0)} is not used: {self.reason}. Running {self.path} instead.")
        self.warmup_seconds += clock(self.device) - start
