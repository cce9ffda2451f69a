"""A pool of blocks, which model.py sees as an ordinary cache through each row's block table."""

import torch
from torch import Tensor

from kvgpt.cache.describe import describe, number_bytes
from kvgpt.common.allocation import in_one_block
from kvgpt.common.device import scratch_budget
from kvgpt.model import GPT, Int8Cache, KVCache, LayerCache, read_stream


class PagedLayer(LayerCache):
    """Its buffers are one long row. `slots` (B, S) says where each row's positions are in it."""

    def __init__(self, buffers: list[Tensor], slots: Tensor) -> None:
        super().__init__(buffers)
        self.slots = slots

    @property
    def length(self) -> int:
        return self.slots.shape[1]

    def update(self, pos: Tensor, *new: Tensor) -> tuple[list[Tensor], Tensor]:
        _, key_pos = super().update(pos, *new)
        # With a buffer's heads laid end to end, a table says where each head of each row is.
        total = self.buffers[0].shape[2]
        tables = {
            heads: self.slots[:, None] + total * torch.arange(heads, device=pos.device)[:, None]
            for heads in {buffer.shape[1] for buffer in self.buffers}
        }
        return [
            read_stream(x.flatten(0, 2), table=tables[x.shape[1]]) for x in self.buffers
        ], key_pos

    def write(self, slots: Tensor, new: tuple[Tensor, ...]) -> None:
        only_row, places = torch.zeros_like(slots), self.slots.gather(1, slots)
        for buffer, x in zip(self.buffers, new, strict=True):
            buffer[only_row, :, places] = x.transpose(1, 2).to(buffer.dtype)


class Pool:
    def __init__(self, model: GPT, blocks: int, block_size: int, int8: bool = False) -> None:
        self.block_size, self.int8 = block_size, int8
        self.device = model.embed.weight.device
        layers = model.new_cache(1, 1, int8=int8).layers
        one_slot = [x for layer in layers for x in layer.buffers]
        buffers = iter(in_one_block([x.expand(-1, -1, blocks * block_size, -1) for x in one_slot]))
        self.memory = KVCache([LayerCache([next(buffers) for _ in x.buffers]) for x in layers])

        # What a step needs for each slot that it reads.
        described = describe(model).layers
        self.index_bytes = 8 * (max(layer.kv_heads for layer in described) + 8)
        self.copy_bytes = max(layer.token_bytes(*number_bytes(model)) for layer in described)
        if int8:  # it is gathered, and then expanded
            self.copy_bytes += max(x.token_bytes(*number_bytes(model, int8)) for x in described)

    def view(self, length: int, tables: Tensor) -> KVCache:
        """The first `length` positions of the rows whose block tables are `tables` (B, blocks)."""
        within = torch.arange(self.block_size, device=tables.device)
        slots = (tables[:, :, None] * self.block_size + within).flatten(1)
        slots = slots[:, :length].contiguous()
        layers = [PagedLayer(layer.buffers, slots) for layer in self.memory.layers]
        return KVCache([Int8Cache(layer) if self.int8 else layer for layer in layers])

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

    def copy(self, pairs: list[tuple[int, int]]) -> None:
        if pairs:
            sources, targets = torch.tensor(pairs, device=self.device).T
            for buffer in (x for layer in self.memory.layers for x in layer.buffers):
                blocks = buffer.unflatten(2, (-1, self.block_size))
                blocks[:, :, targets] = blocks[:, :, sources]
