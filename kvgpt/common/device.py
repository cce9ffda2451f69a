"""Choose the device and dtype, and read their clocks and memory."""

import ctypes
import platform
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import torch
from torch.backends.cpu import get_cpu_capability

from kvgpt.common.errors import UserError
from kvgpt.common.limits import memory_left
from kvgpt.common.units import counted, format_bytes

HOST = torch.device("cpu")


def choose_device(name: str | None = None) -> torch.device:
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}
    usable = [kind for kind, here in present.items() if here] + ["cpu"]
    kind, _, index = (name or usable[0]).partition(":")
    count = torch.cuda.device_count() if kind == "cuda" else 1
    if kind not in usable or (index and not (index.isdecimal() and int(index) < count)):
        raise UserError(f"there is no device {name!r} here: use {' or '.join(usable)}")
    if kind == "cuda":
        return torch.device("cuda", int(index or torch.cuda.current_device()))
    return torch.device(kind)


def is_native(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether the hardware multiplies this dtype itself. Emulation can be 100 times slower."""
    if dtype == torch.float32:
        return True
    if device.type == "cuda":
        return dtype == torch.float16 or torch.cuda.get_device_capability(device) >= (8, 0)
    if device.type == "mps":
        return dtype == torch.float16
    has_bf16 = getattr(torch.cpu, "_is_avx512_bf16_supported", lambda: False)  # it is private
    return dtype == torch.bfloat16 and get_cpu_capability() == "AVX512" and bool(has_bf16())


def choose_dtype(name: str | None, device: torch.device, training: bool = False) -> torch.dtype:
    if name:
        dtype: torch.dtype = getattr(torch, name)
        return dtype
    # Decoding is limited by the bytes that it reads, and our kernels widen them as they arrive.
    if not training and device.type == "cpu" and get_cpu_capability() in ("AVX2", "AVX512"):
        return torch.bfloat16
    return next(t for t in (torch.bfloat16, torch.float16, torch.float32) if is_native(device, t))


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    name = names[0] if names else platform.machine()
    threads = counted(torch.get_num_threads(), "thread")
    return f"{name}, {threads}" if device.type == "cpu" else f"{name} GPU"


def clock(device: torch.device) -> float:
    """The time, once the device has finished what it was given."""
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return time.perf_counter()


def peak_memory(device: torch.device) -> int:
    """On a GPU, its tensors. On the CPU, the whole process, Python and PyTorch included."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if device.type == "mps":
        return torch.mps.driver_allocated_memory()
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    if sys.platform != "linux":
        return peak
    # There ru_maxrss includes the peak of the process that started this one.
    own = Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()
    return 1024 * (int(own[0]) if own else peak)


def reset_peak_memory(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
    elif sys.platform == "linux":  # elsewhere, the peak is that of the process so far
        with suppress(AttributeError):  # glibc keeps freed memory, which would count again
            ctypes.CDLL(None).malloc_trim(0)
        with suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")


def free_memory(device: torch.device) -> int:
    if device.type == "cuda":
        spare = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + spare
    available = psutil.virtual_memory().available
    if device.type == "mps":  # it shares the machine's memory, and may use only part of it
        spare = torch.mps.driver_allocated_memory() - torch.mps.current_allocated_memory()
        allowed = torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
        return min(available + spare, allowed)
    return int(min(available, memory_left()))


def scratch_budget(device: torch.device) -> int:
    """The bytes that a passing copy of part of a cache may take. Larger work is done in parts."""
    return 2**25 if device.type == "cpu" else 2**28


def require_memory(needed: float, device: torch.device, what: str, remedy: str) -> None:
    if needed > (free := free_memory(device)):
        raise UserError(
            f"{what} needs {format_bytes(needed)}, and {device} has {format_bytes(free)} free: "
            f"{remedy}"
        )
