"""See what a GPU is asked to do.

The `cuda` tests also run on a null GPU: a stand-in for CUDA's libraries whose kernels do nothing.
PyTorch's dispatch, allocator, graph capture and compilers are real there, but every value is 0.
"""

import json
import tempfile
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from kvgpt.fast.gpu.graphs import Graphs

CUDA = torch.device("cuda")
NULL_GPU = find_spec("nullgpu") is not None
needs_values = pytest.mark.skipif(NULL_GPU, reason="the null GPU computes nothing")
needs_triton = pytest.mark.skipif(not find_spec("triton"), reason="there is no Triton")


@contextmanager
def launches():
    """Yields a list that is filled on leaving: each kernel's name, and its number of blocks."""
    kernels = []
    if NULL_GPU:
        from nullgpu import watch

        with watch() as seen:
            yield kernels
        found = [(name, grid) for _, grid, name in seen["kernels"]]
    else:
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            yield kernels
            torch.cuda.synchronize()
        with tempfile.TemporaryDirectory() as folder:
            profile.export_chrome_trace(f"{folder}/trace.json")
            events = json.loads(Path(folder, "trace.json").read_text())["traceEvents"]
        found = [(e["name"], e["args"]["grid"]) for e in events if e.get("cat") == "kernel"]
    kernels += [(name, x * y * z) for name, (x, y, z) in found]


@contextmanager
def recorded_steps():
    """Yields a list that gains the kernels of each step that is captured."""
    steps, record = [], Graphs.record

    def watched(self, graph, work):
        with launches() as kernels:
            work()
        steps.append(kernels)
        record(self, graph, work)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Graphs, "record", watched)
        yield steps


def attention_blocks(kernels):
    words = ("attend_split", "fmha_cutlass", "flash_fwd", "cudnn")
    return [blocks for name, blocks in kernels if any(word in name for word in words)]


def unfused(kernels):
    """Whether attention fell to PyTorch's math backend, whose softmax looks for empty rows."""
    return any("isneginf" in name or "safe_softmax" in name for name, _ in kernels)


def kernel_count(kernels):
    """A product counts once, as on a null GPU, though cuBLAS may add a kernel for its sum."""
    return sum("splitKreduce" not in name for name, _ in kernels)


class PeakMemory:
    """`bytes` is the most that was allocated inside, beyond what there was before."""

    def __enter__(self):
        torch.cuda.reset_peak_memory_stats()
        self.before = torch.cuda.memory_allocated()
        return self

    def __exit__(self, *_):
        self.bytes = torch.cuda.max_memory_allocated() - self.before


@contextmanager
def compilations():
    """Yields a list that gains an entry for each traced graph and each loaded Triton kernel."""
    if not find_spec("triton"):
        yield []
        return
    from triton import knobs

    from kvgpt.fast.compiler import Backend

    seen, compile_graph = [], Backend.__call__

    def loaded(module, function, name, *_):
        seen.append(name)

    def traced(self, *args):
        seen.append("a graph")
        return compile_graph(self, *args)

    knobs.runtime.kernel_load_start_hook.add(loaded)
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Backend, "__call__", traced)
            yield seen
    finally:
        knobs.runtime.kernel_load_start_hook.remove(loaded)
