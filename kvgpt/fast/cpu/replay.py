"""The compiled loop that runs a program, and shares its larger instructions among threads."""

from pathlib import Path
from typing import Any

import numba
import torch

from kvgpt.common.files import cache_dir, is_writable
from kvgpt.fast.cpu import fingerprint
from kvgpt.fast.cpu.attention import attend_part, interleave, merge
from kvgpt.fast.cpu.columns import by_columns, to_columns
from kvgpt.fast.cpu.instructions import (
    ATTEND_PROMPT,
    BIAS,
    BMM,
    BY_COLUMNS,
    LINEAR,
    MERGE,
    PACK,
    TO_COLUMNS,
    TO_SHORTS,
    operand,
    row,
)
from kvgpt.fast.cpu.products import bmm, linear, to_shorts
from kvgpt.fast.cpu.prompt import attend_prompt
from kvgpt.fast.cpu.rows import by_rows, pack
from kvgpt.fast.cpu.team import take_part

# Numba keeps compiled code beside this file, or else in the home folder. Neither may be writable.
_usual_cache = numba.config.CACHE_DIR
if not (_usual_cache or is_writable(Path(__file__).parent / "__pycache__")):
    numba.config.CACHE_DIR = str(cache_dir() / "numba")

# Starting Numba's threads resets the size of the OpenMP pool, which PyTorch shares.
_threads = torch.get_num_threads()
numba.get_num_threads()
torch.set_num_threads(_threads)


def _compile(sources: int) -> Any:
    """Numba's cache watches this file alone, and what a function closes over: hence `sources`."""

    @numba.cfunc("void(int64, int64, int64)", cache=True, error_model="numpy")  # type: ignore[untyped-decorator]
    def execute(instruction: int, thread: int, threads: int) -> None:
        """One thread's share of one instruction."""
        _ = sources
        op, splits, heads = operand(instruction, -1)[:3]
        if op < BMM:
            by_rows(instruction, thread, threads)
        elif op == BMM:
            bmm(instruction, thread, threads)
        elif op == LINEAR:
            linear(instruction, thread, threads)
        elif op == TO_SHORTS:
            to_shorts(instruction, thread, threads)
        elif op == TO_COLUMNS:
            to_columns(instruction, thread, threads)
        elif op == BY_COLUMNS:
            by_columns(instruction, thread, threads)
        elif op == BIAS:
            interleave(instruction)
        elif op == PACK:
            pack(instruction)
        elif op == MERGE:
            merge(instruction, thread, threads)
        elif op == ATTEND_PROMPT:
            attend_prompt(instruction, thread, threads)
        else:
            parts, scratch = operand(instruction, 0), row(operand(instruction, 9), 0, 0, thread)
            for item in range(heads * max(1, splits)):
                head, split = divmod(item, max(1, splits))
                b, h = divmod(head, parts.s0 // parts.s1)
                # Rows may differ in length, and so may heads. Each thread gets some of every one.
                if (b + h + split) % threads == thread:
                    attend_part(instruction, b, h, split, row(parts, b, h, split), scratch)

    return execute


def _compile_loop(sources: int) -> Any:
    @numba.njit(f"void({'int64, ' * 5})", parallel=True, cache=True, nogil=True)  # type: ignore[untyped-decorator]
    def run(function: int, program: int, count: int, counters: int, threads: int) -> None:
        """`function` is the address of `execute`. Called by name, it would be compiled again."""
        _ = sources
        if threads == 1:  # in a forked process, even one OpenMP thread would be fatal
            take_part(function, program, count, counters, threads)
        else:
            for _thread in numba.prange(threads):
                take_part(function, program, count, counters, threads)

    return run


execute, run = _compile(fingerprint()), _compile_loop(fingerprint())
numba.config.CACHE_DIR = _usual_cache
