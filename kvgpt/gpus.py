"""Makers' figures for common GPUs. Operations are dense 16-bit; real runs reach less."""

from typing import NamedTuple


class GPU(NamedTuple):
    memory: float  # bytes, as sold
    bandwidth: float  # bytes per second
    flops: float
    reports_as: str  # the end of the name that CUDA gives it


GPUS = {
    "t4": GPU(16e9, 320e9, 65e12, "T4"),
    "l4": GPU(24e9, 300e9, 121e12, "L4"),
    "l40s": GPU(48e9, 864e9, 362e12, "L40S"),
    "rtx3090": GPU(24e9, 936e9, 71e12, "RTX 3090"),
    "rtx4090": GPU(24e9, 1008e9, 165e12, "RTX 4090"),
    "a100-40gb": GPU(40e9, 1555e9, 312e12, "A100-SXM4-40GB"),
    "a100": GPU(80e9, 2039e9, 312e12, "A100-SXM4-80GB"),
    "h100-pcie": GPU(80e9, 2000e9, 756e12, "H100 PCIe"),
    "h100": GPU(80e9, 3350e9, 989e12, "H100 80GB HBM3"),
    "h200": GPU(141e9, 4800e9, 989e12, "H200"),
}


def peak_flops(device_name: str) -> float | None:
    return next((g.flops for g in GPUS.values() if device_name.endswith(g.reports_as)), None)
