"""The CUDA paths: graphs, attention kernels, and the steering of model.py's calls to them."""

import functools

import torch

from kvgpt.common.errors import root_cause


def multiprocessors(device: torch.device) -> int:
    """How many blocks it takes to give the whole chip work. Triton's interpreter has no chip."""
    if device.type != "cuda":
        return 4
    return int(torch.cuda.get_device_properties(device).multi_processor_count)


@functools.cache
def triton_problem() -> str | None:
    """Why Triton cannot run on this machine, if it cannot. Windows has none by default."""
    try:
        import triton

        triton.runtime.driver.active.get_current_target()  # this needs a C compiler
    except Exception as error:
        return root_cause(error)
    return None
