"""Record a step as a CUDA graph, so that the GPU replays it with no help from Python."""

import functools
import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import torch
from torch import Tensor

from kvgpt.common.errors import PeekError


@functools.cache
def _side_stream(device: int) -> torch.cuda.Stream:
    """Capture needs a stream of its own. cuBLAS keeps a workspace for each, so there is one."""
    return torch.cuda.Stream(device)


@contextmanager
def _no_waiting() -> Iterator[None]:
    """Find a step that waits for the GPU before capture, where that is harder to undo."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that this check does not see every kind of wait
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    except RuntimeError as error:
        if "synchronizing CUDA operation" in str(error):
            raise PeekError from None
        raise
    finally:
        torch.cuda.set_sync_debug_mode(before)


@contextmanager
def _no_collecting() -> Iterator[None]:
    """To free an old graph would spoil the capture that is under way."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()


@contextmanager
def _own_workspace() -> Iterator[None]:
    """Make cuBLAS take its workspace from the graph's pool, as PyTorch's own compiler does.

    One that it had from before would be freed with any other graph, while this one still used it.
    """
    torch._C._cuda_clearCublasWorkspaces()
    try:
        yield
    finally:
        torch._C._cuda_clearCublasWorkspaces()


class Graphs:
    """Graphs that never run at once. They share their scratch memory, and their output's."""

    def __init__(self) -> None:
        self.pool = torch.cuda.graph_pool_handle()
        self.output: Tensor | None = None

    def room_for(self, result: Tensor) -> Tensor:
        if self.output is None or len(self.output) < len(result):
            rows = len(result) if self.output is None else max(len(result), 2 * len(self.output))
            self.output = result.new_empty(rows, *result.shape[1:])
        return self.output[: len(result)]

    def capture(self, step: Callable[[], Tensor]) -> Callable[[], Tensor]:
        main, side = torch.cuda.current_stream(), _side_stream(torch.cuda.current_device())
        graph = torch.cuda.CUDAGraph()
        side.wait_stream(main)
        try:
            with torch.cuda.stream(side):
                # Compiling, tuning and first-use allocations cannot be captured, so they go first.
                output = self.room_for(step())
                with _no_waiting():
                    step()
                with _no_collecting():
                    self.record(graph, lambda: output.copy_(step()))
        finally:
            main.wait_stream(side)

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay

    def record(self, graph: torch.cuda.CUDAGraph, work: Callable[[], object]) -> None:
        torch.cuda.synchronize()
        with _own_workspace():
            torch.cuda.empty_cache()  # the graph's pool cannot take memory that is merely cached
            graph.capture_begin(self.pool)
            try:
                work()
            except BaseException:
                with suppress(RuntimeError):  # it would only say that the capture had failed
                    graph.capture_end()
                raise
            graph.capture_end()


def seconds_for(replay: Callable[[], Tensor], repeats: int = 5) -> float:
    """By the GPU's own clock, the best of a few replays."""
    times = []
    for _ in range(repeats):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        replay()
        end.record()
        end.synchronize()
        times.append(float(start.elapsed_time(end)) / 1000)
    return min(times)
