"""Divide the pool's memory among the kinds of layer, by what the requests will need of each."""

from typing import NamedTuple

from kvgpt.batch.blocks import never_overwritten
from kvgpt.cache.kinds import Kind
from kvgpt.common.errors import UserError
from kvgpt.common.units import format_bytes


class Demand(NamedTuple):
    name: str
    tokens: int  # the most that each of its sequences stores
    width: int  # its beams
    common: int  # the tokens that those are sure to begin with
    samples: int  # that are still to be run

    def least(self, kinds: list[Kind]) -> list[int]:
        """The blocks that one sample needs, to run alone."""
        shared = self.common // kinds[0].block_size if never_overwritten(kinds) else 0
        return [
            self.width * kind.blocks_for(self.tokens) - (self.width - 1) * shared for kind in kinds
        ]


def pool_bytes(kinds: list[Kind], counts: list[int]) -> int:
    return sum(kind.block_bytes * count for kind, count in zip(kinds, counts, strict=True))


def divide(memory: int, kinds: list[Kind], demands: list[Demand], max_rows: int) -> list[int]:
    """How many blocks of each kind to allocate."""
    demands = [demand for demand in demands if demand.samples]
    least = _least(memory, kinds, demands)
    wanted = [
        sum(x.samples * x.width * kind.blocks_for(x.tokens) for x in demands) for kind in kinds
    ]

    # With more than `most`, some blocks could never be used.
    most = wanted
    if not never_overwritten(kinds) and sum(x.samples for x in demands) > 1:
        longest = max(x.tokens for x in demands)
        rows = max(max_rows, *(x.width for x in demands))
        # One more sequence holds the prefix that the next requests start from.
        most = [
            min(count, rows * kind.blocks_for(longest)) + kind.blocks_for(longest)
            for kind, count in zip(kinds, wanted, strict=True)
        ]

    def scaled(factor: float) -> list[int]:
        bounds = zip(least, wanted, most, strict=True)
        return [max(low, min(int(factor * count), high)) for low, count, high in bounds]

    # Every kind gets the same share of what it wants, so that they all run out together.
    low, high = 0.0, float(max(most, default=1) + 1)
    for _ in range(100):
        middle = (low + high) / 2
        low, high = (middle, high) if pool_bytes(kinds, scaled(middle)) <= memory else (low, middle)
    return scaled(low)


def _least(memory: int, kinds: list[Kind], demands: list[Demand]) -> list[int]:
    """With these, every request can run, if only one at a time."""
    least = [1] * len(kinds)
    for demand in demands:
        least = list(map(max, least, demand.least(kinds)))
        if (needed := pool_bytes(kinds, least)) > memory:
            raise UserError(
                f"{demand.name} needs {sum(least):,} blocks, which {format_bytes(memory)} cannot "
                f"hold: raise --cache-memory to {needed} ({format_bytes(needed)})"
            )
    return least
