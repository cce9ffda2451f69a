"""Let a program's passing results share a few buffers.

As recorded, each result has memory of its own. By the time a step comes round to it again, the
weights have pushed it out of the processor's caches. A buffer that was used a moment ago is there.
"""

from collections import defaultdict

import torch
from torch import Tensor

from kvgpt.fast.cpu import instructions as ops
from kvgpt.fast.cpu.launch import Instruction
from kvgpt.fast.sharing import storage

KEEP_THEIR_OUTPUT = (ops.PUT, ops.BIAS)  # these write only part of it
ALSO_WRITTEN = {ops.TO_SHORTS: 2, ops.BY_COLUMNS: 5}  # an operand beside the first


def share_buffers(instructions: list[Instruction], kept: set[int]) -> None:
    """Change their operands in place. `kept` are storages that something else reads or fills."""
    last_use: dict[int, int] = {}
    for index, ((op, *_), operands) in enumerate(instructions):
        for place, x in enumerate(operands):
            if x is not None and storage(x) not in kept:
                is_written = place in (0, ALSO_WRITTEN.get(op)) and op not in KEEP_THEIR_OUTPUT
                if is_written or storage(x) in last_use:
                    last_use[storage(x)] = index
                else:  # it is read before the program writes it
                    kept.add(storage(x))

    free: dict[int, list[torch.UntypedStorage]] = defaultdict(list)  # by size
    homes: dict[int, torch.UntypedStorage] = {}

    def at_home(x: Tensor | None) -> Tensor | None:
        if x is None or storage(x) not in last_use:
            return x
        own = x.untyped_storage()
        if storage(x) not in homes:
            homes[storage(x)] = free[own.nbytes()].pop() if free[own.nbytes()] else own
        return x.new_empty(0).set_(homes[storage(x)], x.storage_offset(), x.shape, x.stride())

    for index, (_, operands) in enumerate(instructions):
        used = dict.fromkeys(storage(x) for x in operands if x is not None)
        operands[:] = map(at_home, operands)
        for home in (homes[x] for x in used if last_use.get(x) == index):
            free[home.nbytes()].append(home)
