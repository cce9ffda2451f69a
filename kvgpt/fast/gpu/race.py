"""Where no rule says which path is faster, time them on the device, and remember the answer."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict

import torch

from kvgpt import __version__
from kvgpt.common.files import cache_dir, digest
from kvgpt.model import GPT


def is_open(device: torch.device) -> bool:
    """Triton is tuned for sm_80 and newer. On a T4 our kernel has no tensor-core instructions."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return False  # processes that share a model must all take the same path
    return device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 0)


def size_class(count: int) -> int:
    """Sizes within a factor of four share one race."""
    return (count - 1).bit_length() // 2


def remembered(model: GPT, case: object, time_all: Callable[[], dict[str, float]]) -> str:
    """The fastest by `time_all`, which runs once for this card, software, model and `case`."""
    import triton

    weight = model.embed.weight
    software = [__version__, torch.__version__, triton.__version__]
    shape = asdict(model.config) | {"context": None}
    card = torch.cuda.get_device_name(weight.device)
    path = cache_dir() / f"fastest-{digest([card, software, shape, weight.dtype, case])}"
    if path.exists() and (winner := path.read_text()):
        return winner
    seconds = time_all()
    winner = min(seconds, key=seconds.__getitem__, default="")
    if len(seconds) > 1:  # a win by default may be a passing lack of memory
        with suppress(OSError):
            path.write_text(winner)
    return winner
