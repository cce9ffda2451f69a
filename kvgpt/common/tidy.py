"""Make our calls safe inside someone else's program: they neither trust nor change its settings."""

import functools
import multiprocessing
import os
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any, Concatenate, ParamSpec, TypeVar

import torch
from torch import nn

from kvgpt.common.cores import sharing_cores
from kvgpt.common.files import cache_dir, is_writable
from kvgpt.common.limits import usable_cores

M = TypeVar("M", bound=nn.Module)
P = ParamSpec("P")
T = TypeVar("T")
_started_in = os.getpid()


def forked() -> bool:
    """A fork copies none of OpenMP's threads, and the copy would wait for them for ever."""
    if os.getpid() != _started_in:
        return True
    # A worker may have imported us only after it was forked.
    method = multiprocessing.get_start_method(allow_none=True)
    return multiprocessing.parent_process() is not None and method in ("fork", None)


@functools.cache
def _cores() -> int:
    return usable_cores()


# For each module that was training, how many calls are using it. Threads may share a model.
_evaluators: Counter[nn.Module] = Counter()
_switching = threading.Lock()


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Dropout is off inside. Afterwards each module is in the mode that it had."""
    with _switching:
        training = [x for x in model.modules() if x.training or x in _evaluators]
        _evaluators.update(training)
        for module in training:
            module.training = False
    try:
        yield
    finally:
        with _switching:
            _evaluators.subtract(training)
            for module in training:
                if not _evaluators[module]:
                    del _evaluators[module]
                    module.training = True


_facts: ContextVar[tuple[nn.Module, dict[object, Any]] | None] = ContextVar("facts", default=None)


def known_facts(model: nn.Module) -> dict[object, Any]:
    """What `once_a_call` has found out in this call."""
    current = _facts.get()
    return current[1] if current and current[0] is model else {}


def once_a_call(fact: Callable[Concatenate[M, P], T]) -> Callable[Concatenate[M, P], T]:
    """For a fact about a model's shape, which takes a walk through all of its modules to find."""

    @functools.wraps(fact)
    def remembered(model: M, /, *args: P.args, **kwargs: P.kwargs) -> T:
        known, key = known_facts(model), (fact, args, *kwargs.items())
        if key not in known:
            known[key] = fact(model, *args, **kwargs)
        result: T = known[key]
        return result

    return remembered


@contextmanager
def compiler_caches() -> Iterator[None]:
    """Inductor's usual place is a temporary folder, and Triton's a home that may be read-only."""
    places = {"TORCHINDUCTOR_CACHE_DIR": "inductor"}
    if not is_writable(os.path.expanduser("~/.triton")):  # noqa: PTH111  (Path's may raise)
        places["TRITON_CACHE_DIR"] = "triton"
    unset = [name for name in (*places, "TRITON_CACHE_DIR") if name not in os.environ]
    os.environ.update({name: str(cache_dir() / x) for name, x in places.items() if name in unset})
    try:
        yield
    finally:
        for name in unset:
            os.environ.pop(name, None)


@contextmanager
def leaving_no_trace(model: nn.Module | None = None) -> Iterator[None]:
    """Around every documented call. Inside, `model` is evaluating, and its GPU is current."""
    with ExitStack() as stack:
        if (dtype := torch.get_default_dtype()) != torch.float32:
            stack.callback(torch.set_default_dtype, dtype)
            torch.set_default_dtype(torch.float32)
        if torch.get_default_device().type != "cpu":
            stack.enter_context(torch.device("cpu"))
        for device_type in ("cpu", "cuda"):
            if torch.is_autocast_enabled(device_type):
                stack.enter_context(torch.autocast(device_type, enabled=False))
        threads = torch.get_num_threads()
        allowed = 1 if forked() else threads if "OMP_NUM_THREADS" in os.environ else _cores()
        if threads > allowed:
            stack.callback(torch.set_num_threads, threads)
            torch.set_num_threads(allowed)
        stack.enter_context(compiler_caches())
        stack.enter_context(warnings.catch_warnings())
        # QK norm under autocast has 16-bit inputs and fp32 weights, as it should.
        warnings.filterwarnings("ignore", "Mismatch dtype between input and weight")
        if model is None:  # it may make one, and so draw random numbers
            stack.enter_context(torch.random.fork_rng(devices=[]))
        else:
            stack.enter_context(evaluating(model))
            stack.callback(_facts.reset, _facts.set((model, {})))
            if (weight := next(model.parameters())).is_cuda:
                stack.enter_context(torch.cuda.device(weight.device))
            elif weight.is_cpu:
                stack.enter_context(sharing_cores())
        yield


@contextmanager
def training_on(device: torch.device) -> Iterator[None]:
    """Gradients are on inside, and the GPU's random numbers are put back afterwards."""
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
        if device.type != "cpu":
            stack.enter_context(torch.random.fork_rng([device.index or 0], device_type=device.type))
        yield
