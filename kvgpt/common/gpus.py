"""Figures for common GPUs. Operations are dense 16-bit with fp32 sums; real runs reach less."""

from typing import NamedTuple

MIB, GIB = 2**20, 2**30


class GPU(NamedTuple):
    memory: int  # bytes, as nvidia-smi reports them. A GeForce card is within 1% of its GiB.
    bandwidth: float  # bytes per second
    flops: float
    reports_as: str  # the end of the name that CUDA gives it


GPUS = {
    "t4": GPU(15_360 * MIB, 320e9, 65e12, "T4"),
    "l4": GPU(23_034 * MIB, 300e9, 121e12, "L4"),
    "l40s": GPU(46_068 * MIB, 864e9, 362e12, "L40S"),
    "rtx3060": GPU(12 * GIB, 360e9, 25e12, "RTX 3060"),
    "rtx3060ti": GPU(8 * GIB, 448e9, 32e12, "RTX 3060 Ti"),
    "rtx3070": GPU(8 * GIB, 448e9, 41e12, "RTX 3070"),
    "rtx3080": GPU(10 * GIB, 760e9, 60e12, "RTX 3080"),
    "rtx3090": GPU(24 * GIB, 936e9, 71e12, "RTX 3090"),
    "rtx4060": GPU(8 * GIB, 272e9, 30e12, "RTX 4060"),
    "rtx4060ti": GPU(8 * GIB, 288e9, 44e12, "RTX 4060 Ti"),
    "rtx4060ti-16gb": GPU(16 * GIB, 288e9, 44e12, "RTX 4060 Ti"),
    "rtx4070": GPU(12 * GIB, 504e9, 58e12, "RTX 4070"),
    "rtx4080": GPU(16 * GIB, 717e9, 97e12, "RTX 4080"),
    "rtx4090": GPU(24 * GIB, 1008e9, 165e12, "RTX 4090"),
    "rtx5070": GPU(12 * GIB, 672e9, 62e12, "RTX 5070"),
    "rtx5070ti": GPU(16 * GIB, 896e9, 88e12, "RTX 5070 Ti"),
    "rtx5080": GPU(16 * GIB, 960e9, 113e12, "RTX 5080"),
    "rtx5090": GPU(32 * GIB, 1792e9, 210e12, "RTX 5090"),
    "a100-40gb": GPU(40 * GIB, 1555e9, 312e12, "A100-SXM4-40GB"),
    "a100": GPU(80 * GIB, 2039e9, 312e12, "A100-SXM4-80GB"),
    "h100-pcie": GPU(81_559 * MIB, 2000e9, 756e12, "H100 PCIe"),
    "h100": GPU(81_559 * MIB, 3350e9, 989e12, "H100 80GB HBM3"),
    "h200": GPU(143_771 * MIB, 4800e9, 989e12, "H200"),
}


def peak_flops(device_name: str) -> float | None:
    return next((g.flops for g in GPUS.values() if device_name.endswith(g.reports_as)), None)
