"""Run decode steps on the fastest path: record each shape of step once, and replay it."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from kvgpt.cache.describe import borrowing, caching
from kvgpt.common.cores import give_way
from kvgpt.common.device import clock
from kvgpt.fast.coverage import Coverage, counting
from kvgpt.fast.eager import MANY_ROWS, good_kernels
from kvgpt.fast.gpu import race
from kvgpt.fast.gpu.graphs import Graphs, seconds_for
from kvgpt.fast.gpu.steer import Kernel, steering
from kvgpt.fast.paths import (
    CPU_GRAPH,
    CUDA_COMPILED,
    CUDA_GRAPH,
    CUDA_TRITON,
    PLAIN,
    Paths,
    load_cpu_kernels,
)
from kvgpt.fast.sharing import SharedResultChangedError, storage
from kvgpt.model import GPT, KVCache

READ_IN_PLACE = (CPU_GRAPH, CUDA_TRITON, CUDA_COMPILED)  # these never copy a paged or 8-bit cache

LASTING = (
    "recordings",
    "graphs",
    "narrow",
    "winners",
    "coverages",
    "product",
    "tried",
)


def widest_bucket(length: int) -> int:
    return max(1024, 1 << (length - 1).bit_length())


def bucket(length: int, path: str) -> int:
    """Round a length up, so that one recording serves many steps."""
    if path in READ_IN_PLACE:  # our kernels skip what the mask hides
        return widest_bucket(length)
    # PyTorch's attention reads the whole bucket, so keep it snug.
    size = 64 if path == PLAIN else max(256, 1 << max(0, length.bit_length() - 3))
    return -(-length // size) * size


@dataclass
class _Recording:
    inputs: list[Tensor]
    replay: Callable[[], Tensor]
    checks_left: int  # steps that are also run plainly, and compared

    def __call__(self, inputs: tuple[Tensor, ...]) -> Tensor:
        for fixed, x in zip(self.inputs, inputs, strict=True):
            fixed.copy_(x)
        return self.replay()


class Stepper(Paths):
    """Calls `forward(model, length, *inputs)`, which must be harmless to repeat.

    `length` is how much of the cache the step may read; beyond `limit` it makes no difference.
    `memory` is the whole cache. A result is valid until the next call.
    """

    def __init__(
        self,
        model: GPT,
        forward: Callable[..., Tensor],
        paths: list[str],
        limit: int,
        memory: KVCache,
        bits: int,
        paged: bool = False,
    ) -> None:
        super().__init__(model, paths, bits)
        self.model, self.forward, self.limit = model, forward, limit
        self.bits, self.paged = bits, paged
        self.recordings: dict[str, dict[object, _Recording]] = {path: {} for path in paths}
        self.graphs: dict[str, Graphs] = {}
        self.narrow: dict[int, Tensor] = {}
        # Where it is unclear whether our kernel beats PyTorch's, both paths are timed.
        unclear = CUDA_GRAPH in paths[1:] and race.is_open(self.device)
        self.rivals = [paths[0], CUDA_GRAPH] if unclear else []
        if paths[0] == CUDA_TRITON:  # a tie goes to the first, and this one starts sooner
            self.rivals.reverse()
        self.winners: dict[object, str] = {}
        layers = len(caching(model)) + len(borrowing(model))
        self.coverages = {path: Coverage(layers) for path in (*paths, PLAIN)}
        buffers = (buffer for layer in memory.layers for buffer in layer.buffers)
        self.cache_storages = set(map(storage, buffers))

    @property
    def coverage(self) -> Coverage:
        return self.coverages[self.ran]

    def __call__(self, length: int, *inputs: Tensor) -> Tensor:
        give_way()
        if self.rivals and set(self.rivals) <= set(self.paths):
            self.prefer(self.winner(length, inputs))
        while self.path != PLAIN:
            if recording := self.checked_recording(length, inputs):
                return recording(inputs)
        with good_kernels(self.model, len(inputs[0])):
            return self.forward(self.model, self.rounded(length), *inputs)

    def rounded(self, length: int) -> int:
        if self.path == CUDA_COMPILED and not self.paged:
            return self.limit  # part of a cache has other strides, and would be compiled again
        return min(bucket(length, self.path), self.limit)

    def plainly(self, length: int, inputs: tuple[Tensor, ...]) -> Tensor:
        """What a recording must agree with."""
        with good_kernels(self.model, MANY_ROWS):  # which copies a large cache in parts
            return self.forward(self.model, length, *inputs)

    def recorded(self) -> dict[str, Any]:
        """What warm-up has made and found out, for a later stepper on the same model and cache."""
        return {name: vars(self)[name] for name in LASTING}

    def checked_recording(self, length: int, inputs: tuple[Tensor, ...]) -> _Recording | None:
        """This step on the best path, or None if that path has just been given up."""
        path, length = self.path, self.rounded(length)
        recordings, key = self.recordings[path], (length, *(x.shape for x in inputs))
        if key in recordings and not recordings[key].checks_left:
            return recordings[key]

        # The plain step stores this token in the cache, which would hide a replay that fails to.
        # So for its second check, the replay goes first.
        first = None
        if key in recordings:
            with suppress(Exception):  # the trial meets it again
                first = recordings[key](inputs).clone()
        with self.trial(lambda: self.plainly(length, inputs)) as compare:
            if key not in recordings:
                fixed = [x.clone() for x in inputs]
                # A second check shows that nothing was frozen into the recording. Once is enough.
                checks = 1 if recordings else 2
                recordings[key] = _Recording(fixed, self.record(length, fixed), checks)
            compare(recordings[key](inputs) if first is None else first)
            recordings[key].checks_left -= 1
        if self.path == path:
            return recordings[key]
        recordings.clear()
        self.graphs.pop(path, None)
        return None

    def record(self, length: int, inputs: list[Tensor]) -> Callable[[], Tensor]:
        model, coverage = self.model, self.coverages[self.path]

        def forward(model: GPT, length: int, *inputs: Tensor) -> Tensor:
            with counting(coverage, self.cache_storages):
                return self.forward(model, length, *inputs)

        if self.path == CPU_GRAPH:
            load_cpu_kernels()
            from kvgpt.fast.tape import narrow_copies, record

            self.narrow = self.narrow or narrow_copies(model)
            replay = record(lambda: forward(model, length, *inputs), self.narrow)
            coverage.pytorch_operations = getattr(replay, "pytorch_calls", None)
            return replay
        graphs = self.graphs.setdefault(self.path, Graphs())
        if self.path == CUDA_COMPILED:
            from kvgpt.fast.compiler import compile_blocks, use_decode_kernel

            compiled = compile_blocks(model, use_decode_kernel)
            return graphs.capture(lambda: forward(compiled, length, *inputs))
        kernel: Kernel = "triton" if self.path == CUDA_TRITON else "split"

        def step(share: bool) -> Tensor:
            with steering(kernel, share):
                return forward(model, length, *inputs)

        try:
            return graphs.capture(partial(step, share=True))
        except SharedResultChangedError:
            return graphs.capture(partial(step, share=False))

    def prefer(self, path: str) -> None:
        self.paths.sort(key=lambda other: other != path)

    def winner(self, length: int, inputs: tuple[Tensor, ...]) -> str:
        """The faster of the rivals for steps of about this size, on this machine."""
        size = race.size_class(len(inputs[0])), race.size_class(widest_bucket(length))
        if size not in self.winners:
            case = [size, self.bits, self.paged, self.rivals]
            winner = race.remembered(self.model, case, lambda: self.time_rivals(length, inputs))
            self.winners[size] = winner
        return self.winners[size]

    def time_rivals(self, length: int, inputs: tuple[Tensor, ...]) -> dict[str, float]:
        seconds = {}
        for path in self.rivals:
            self.prefer(path)
            if recording := self.checked_recording(length, inputs):
                recording.checks_left += 1  # the step that follows repeats this one's inputs
                start = clock(self.device)
                seconds[path] = seconds_for(partial(recording, inputs))
                self.warmup_seconds += clock(self.device) - start
        return seconds
