"""What a container allows, which may be far less than its machine has, by its cgroups."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

CGROUPS = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")
# For versions 2 and 1: the controller, and the names of its limit, its use and its file cache.
MEMORY_FILES = [
    ("", "memory.max", "memory.current", ("inactive_file", "active_file")),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes",
     ("total_inactive_file", "total_active_file")),
]  # fmt: skip


def _words(path: Path) -> list[str]:
    try:
        return path.read_text().split()
    except OSError:
        return []


def _number(path: Path) -> int | None:
    """None where there is no such file, or it says that there is no limit."""
    words = _words(path)
    return int(words[0]) if words and words[0].isdecimal() else None


def _groups(controller: str) -> Iterator[Path]:
    """This process's group and all above it. Inside a container, its own is usually the top."""
    yield CGROUPS / controller
    for line in _words(OWN_CGROUPS):
        controllers, _, path = line.partition(":")[2].partition(":")
        if controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            yield from (CGROUPS / controller / group for group in (own, *own.parents))


def memory_left() -> float:
    """Cached files count as used, but are given up on demand."""
    left = [math.inf]
    for controller, limit_file, use_file, cached in MEMORY_FILES:
        for group in _groups(controller):
            if (limit := _number(group / limit_file)) is not None:
                words = _words(group / "memory.stat")
                stats = dict(zip(words[::2], words[1::2], strict=False))
                used = (_number(group / use_file) or 0) - sum(int(stats.get(x, 0)) for x in cached)
                left.append(max(0, limit - used))
    return min(left)


def usable_cores() -> int:
    """More threads than a quota pays for are stopped in turn, and then wait for each other."""
    cores = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()]
    quotas = [_words(group / "cpu.max") for group in _groups("")]
    quotas += [
        _words(x / "cpu.cfs_quota_us") + _words(x / "cpu.cfs_period_us") for x in _groups("cpu")
    ]
    for quota in quotas:
        if len(quota) == 2 and quota[0].isdecimal():
            cores.append(math.ceil(int(quota[0]) / int(quota[1])))
    return min(filter(None, cores), default=1)
