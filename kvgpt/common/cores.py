"""Use only the cores that other programs leave free.

Threads wait for each other many times in a step. If one of them has to take turns with another
program, all of them stand still through each of that program's turns, and one thread alone would
be several times faster.
"""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import psutil
import torch

PERIOD = 0.2  # seconds. The system counts a core's time in hundredths of one.
TOLERATED = 0.4  # of a core, that others may use before we give it up


class Load:
    """How many of our cores other programs have left free lately."""

    def __init__(self) -> None:
        self.cores, self.others = self.read()
        self.free, self.time = float(self.cores), time.monotonic()

    @staticmethod
    def read() -> tuple[int, float]:
        """The cores that we may run on, and the seconds for which others have run on them."""
        each = psutil.cpu_times(percpu=True)
        allowed = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(len(each))
        busy = sum(x.user + x.system for core, x in enumerate(each) if core in allowed)
        return len(allowed), busy - time.process_time()

    def free_cores(self) -> int:
        if (elapsed := time.monotonic() - self.time) >= PERIOD:
            before, (self.cores, self.others) = self.others, self.read()
            self.free = self.cores - (self.others - before) / elapsed
            self.time += elapsed
        return max(1, int(self.free + TOLERATED))


_load = Load()
_most: ContextVar[int] = ContextVar("most threads", default=0)


def most_threads() -> int:
    """How many there are when nothing else is running."""
    return _most.get() or torch.get_num_threads()


@contextmanager
def sharing_cores() -> Iterator[None]:
    """Inside, `give_way` may lower PyTorch's thread count, unless OMP_NUM_THREADS has set it."""
    if "OMP_NUM_THREADS" in os.environ or _most.get():
        yield
        return
    token = _most.set(threads := torch.get_num_threads())
    try:
        yield
    finally:
        _most.reset(token)
        if torch.get_num_threads() != threads:
            torch.set_num_threads(threads)


def give_way() -> None:
    """Before each step."""
    if (most := _most.get()) > 1:
        wanted = min(most, _load.free_cores())
        if wanted != torch.get_num_threads():
            torch.set_num_threads(wanted)
