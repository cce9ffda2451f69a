"""Cut one decode step into passes of the model. There are no tensors here.

A pass is as wide as its longest row. One long row among many short ones would make it mostly
padding, whose tables alone could outgrow the pool.
"""

from collections.abc import Callable


def padded_rows(rows: int) -> int:
    """1, 2, 4, 8, 12, 16, 24, 32, 48 ...: few sizes, so that few steps have to be recorded."""
    unit = max(4, 1 << max(0, rows.bit_length() - 2))
    return rows if rows <= 2 else -(-rows // unit) * unit


def into_passes(lengths: list[int], rounded: Callable[[int], int], room: int) -> list[list[int]]:
    """Row numbers for each pass, so that its padded rows x rounded length are within `room`.

    A row that is longer than that has a pass to itself.
    """
    passes: list[list[int]] = []
    width = 0
    for row in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        if passes and padded_rows(len(passes[-1]) + 1) * width <= room:
            passes[-1].append(row)
        else:
            passes.append([row])
            width = rounded(lengths[row])
    return passes
