"""The processes of one run: just this one, or all that torchrun started."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from kvgpt.common.console import note, quiet
from kvgpt.common.device import choose_device
from kvgpt.common.errors import UserError

T = TypeVar("T")


class Processes:
    def __init__(self, device: str | None) -> None:
        self.size, self.rank = int(os.environ.get("WORLD_SIZE", 1)), int(os.environ.get("RANK", 0))
        self.lead = self.rank == 0  # the one that prints, and writes files
        if self.size > 1 and device in (None, "cuda"):
            local = os.environ.get("LOCAL_RANK", 0)
            device = f"cuda:{local}" if device or torch.cuda.is_available() else "cpu"
        self.device, self.signal = choose_device(device), 0

    @contextmanager
    def joined(self, patience: timedelta | None = None) -> Iterator[None]:
        """`patience` is how long one waits for the others. Inside, only the lead prints notes."""
        with ExitStack() as stack:
            if self.size > 1:
                dist.init_process_group(
                    "cpu:gloo,cuda:nccl" if self.device.type == "cuda" else "gloo", timeout=patience
                )
                stack.callback(dist.destroy_process_group)
            stack.enter_context(quiet(not self.lead))
            yield

    def from_lead(self, make: Callable[[], T]) -> T:
        """What `make` returns on the lead. Other machines need no copy of its files."""
        try:
            box: list[Any] = [make() if self.lead else None]
        except UserError as error:  # the others are waiting, and must hear of it
            box = [error]
        if self.size > 1:
            dist.broadcast_object_list(box, device=torch.device("cpu"))
        if isinstance(box[0], UserError):
            raise box[0]
        result: T = box[0]
        return result

    def seed(self, seed: int, step: int) -> None:
        mixed = hash((seed, step, self.rank)) % 2**63  # torch.manual_seed is too slow for each step
        torch.default_generator.manual_seed(mixed)
        if self.device.type != "cpu":
            getattr(torch, self.device.type).manual_seed(mixed)

    def parallel(self, module: nn.Module) -> nn.Module:
        return nn.parallel.DistributedDataParallel(module) if self.size > 1 else module

    def accumulating(self, module: Any, more_to_come: bool) -> AbstractContextManager[Any]:
        """Gradients are exchanged once a step, after the last micro-batch."""
        return module.no_sync() if more_to_come and self.size > 1 else nullcontext()

    def mean(self, x: Tensor) -> float:
        if self.size > 1:
            dist.all_reduce(x)
        return x.item() / self.size

    @contextmanager
    def deferring_signals(self) -> Iterator[None]:
        """Ctrl-C, SIGTERM and a hang-up only raise a flag, so that the run is saved first."""

        def flag(number: int, _: object) -> None:
            if self.signal == number == signal.SIGINT and self.size == 1:
                raise KeyboardInterrupt
            self.signal = number

        with ExitStack() as stack:
            if threading.current_thread() is threading.main_thread():
                hang_up = getattr(signal, "SIGHUP", None)  # Windows has none; nohup ignores it
                heeded = (
                    [hang_up] if hang_up and signal.getsignal(hang_up) != signal.SIG_IGN else []
                )
                for number in (signal.SIGINT, signal.SIGTERM, *heeded):
                    stack.callback(signal.signal, number, signal.signal(number, flag))
            yield

    def told_to_stop(self) -> int:
        """The signal that any process has had, or 0. All get the same answer."""
        number = self.signal
        if self.size > 1:
            dist.all_reduce(shared := torch.tensor(number), dist.ReduceOp.MAX)
            number = int(shared)
        if number:
            note("stopping: saving first")
        return number
