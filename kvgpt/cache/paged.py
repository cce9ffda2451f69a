"""A pool of blocks, which model.py sees as an ordinary cache through each row's block tables."""

import torch
from torch import Tensor

from kvgpt.cache.describe import describe, number_bytes
from kvgpt.cache.kinds import Kind, sort_into_kinds, stores
from kvgpt.cache.precision import WHOLE, Precision
from kvgpt.common.allocation import empty_like_all
from kvgpt.common.device import scratch_budget
from kvgpt.model import (
    GPT,
    Attention,
    KVCache,
    LayerCache,
    RingCache,
    State,
    StateCache,
    keepers,
    read_stream,
)

Copy = tuple[int, int, int]  # a kind's number, and its source and target blocks


class PagedLayer(LayerCache):
    """Its buffers are one long row. `slots` (B, S) says where each row's slots are in it."""

    def __init__(self, buffers: list[Tensor], slots: Tensor) -> None:
        self.buffers = buffers
        self.slots = slots

    @property
    def length(self) -> int:
        return self.slots.shape[1]

    def read(self) -> list[Tensor]:
        # With a buffer's heads laid end to end, a table says where each head of each row is.
        total, device = self.buffers[0].shape[2], self.slots.device
        tables = {
            heads: self.slots[:, None] + total * torch.arange(heads, device=device)[:, None]
            for heads in {buffer.shape[1] for buffer in self.buffers}
        }
        return [read_stream(x.flatten(0, 2), table=tables[x.shape[1]]) for x in self.buffers]

    def write(self, slots: Tensor, new: tuple[Tensor, ...]) -> None:
        only_row, places = torch.zeros_like(slots), self.slots.gather(1, slots)
        for buffer, x in zip(self.buffers, new, strict=True):
            buffer[only_row, :, places] = x.transpose(1, 2).to(buffer.dtype)


class PagedRing(RingCache, PagedLayer):
    """A row goes round and round in its own blocks."""

    def __init__(self, buffers: list[Tensor], slots: Tensor, rule: Attention) -> None:
        super().__init__(buffers, rule)
        self.slots = slots


class PagedState(StateCache):
    """Each row has one block, which is a row of the buffer."""

    def __init__(self, buffer: Tensor, blocks: Tensor) -> None:
        super().__init__([buffer.view(-1, 1, 2, buffer.shape[-1])])
        self.blocks = blocks

    def rows(self, pos: Tensor) -> Tensor:
        return self.blocks


class Pool:
    def __init__(
        self, model: GPT, kinds: list[Kind], counts: list[int], precision: Precision = WHOLE
    ) -> None:
        """It has `counts[i]` blocks of `kinds[i]`."""
        self.kinds, self.precision = kinds, precision
        self.stores, self.layers = stores(model, precision.bits), len(keepers(model))
        self.device = model.embed.weight.device
        slots = {
            place: count * kind.block_size
            for kind, count in zip(kinds, counts, strict=True)
            for place in kind.stores
        }
        wanted = [
            x.expand(-1, -1, slots[place], -1)
            for place, store in enumerate(self.stores)
            for x in store.one_slot
        ]
        buffers = (x.zero_() for x in empty_like_all(wanted, self.device))
        self.memory = KVCache(
            [LayerCache([next(buffers) for _ in x.one_slot]) for x in self.stores]
        )

        # What a step needs for each slot that it reads.
        described = describe(model).layers
        self.index_bytes = 8 * (max((layer.kv_heads for layer in described), default=0) + 8)
        # Rounded numbers are gathered and then expanded, and 4-bit ones take two more copies.
        forms = [
            number_bytes(model, x) for x in {0: [0], 8: [8, 0], 4: [4, 0, 0, 0]}[precision.bits]
        ]
        self.copy_bytes = sum(max((x.token_bytes(*f) for x in described), default=0) for f in forms)

    def view(self, length: int, *tables: Tensor) -> KVCache:
        """The first `length` positions of some rows. Each kind has a table, (B, blocks)."""
        paged = list(self.memory.layers)
        for kind, table in zip(self.kinds, tables, strict=True):
            within = torch.arange(kind.block_size, device=table.device)
            slots = (table[:, :, None] * kind.block_size + within).flatten(1)
            slots = slots[:, : kind.held(length)].contiguous()
            for place in kind.stores:
                rule, buffers = self.stores[place].rule, paged[place].buffers
                if isinstance(rule, State):
                    paged[place] = PagedState(buffers[0], table)
                elif kind.held(length) < length:
                    paged[place] = PagedRing(buffers, slots, rule)
                else:
                    paged[place] = PagedLayer(buffers, slots)

        extra = zip(self.stores[self.layers :], paged[self.layers :], strict=True)
        whole = {store.layer: layer for store, layer in extra}
        return KVCache([
            self.precision.around(place, x, whole.get(place)) if isinstance(x, PagedLayer) else x
            for place, x in enumerate(paged[: self.layers])
        ])  # fmt: skip

    def slots_per_pass(self, copied: bool) -> int:
        """The most that rows x length may be in a step, so that its scratch memory is bounded.

        Each slot takes a table entry for each KV head, and a few positions. On a path where the
        cache is `copied`, it also takes its keys and values in one layer.
        """
        if copied:
            return scratch_budget(self.device) // (self.index_bytes + self.copy_bytes)
        # Several recordings exist at once, and on a CPU each keeps its own tables.
        recordings = 4 if self.device.type == "cpu" else 2
        return scratch_budget(self.device) // (recordings * self.index_bytes)

    def copy(self, copies: list[Copy]) -> None:
        for number, kind in enumerate(self.kinds):
            if pairs := [pair for its_kind, *pair in copies if its_kind == number]:
                sources, targets = torch.tensor(pairs, device=self.device).T
                for place in kind.stores:
                    for buffer in self.memory.layers[place].buffers:
                        blocks = buffer.unflatten(2, (-1, kind.block_size))
                        blocks[:, :, targets] = blocks[:, :, sources]


def scattered(
    model: GPT, rows: int, length: int, block_size: int, precision: Precision = WHOLE
) -> tuple[Pool, list[Tensor]]:
    """For tests: a pool with just the room for these rows, and tables that are out of order."""
    kinds = sort_into_kinds(model, length, block_size, precision.bits)
    counts = [rows * kind.blocks_for(length) for kind in kinds]
    pool = Pool(model, kinds, counts, precision)
    tables = [torch.arange(count, device=pool.device).flip(0).view(rows, -1) for count in counts]
    return pool, tables
