"""The pool's tensors, seen by model.py as an ordinary cache through each row's block table."""

from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from torch import Tensor

from kvgpt.device import scratch_budget
from kvgpt.model import GPT, KVCache, LayerCache
from kvgpt.weights import in_one_block


@dataclass(frozen=True)
class PagedLayer(LayerCache):
    """Its buffers are one long row. `slots` (B, S) says where each row's positions are in it."""

    slots: Tensor = field(kw_only=True)

    @property
    def length(self) -> int:
        return self.slots.shape[1]

    def update(self, pos: Tensor, *new: Tensor) -> tuple[list[Tensor], Tensor]:
        self.write(torch.zeros_like(pos), self.slots.gather(1, pos), self.pack(new))
        # As written, this gathers a dense copy. The fast paths see that only attention reads it,
        # and give their kernels the table instead.
        total = self.buffers[0].shape[2]
        tables = {
            heads: self.slots[:, None] + total * torch.arange(heads, device=pos.device)[:, None]
            for heads in {buffer.shape[1] for buffer in self.buffers}
        }
        stored = [F.embedding(tables[x.shape[1]], x.flatten(0, 2)) for x in self.buffers]
        return self.unpack(stored), self.positions(pos[:, -1:])


class Pool:
    def __init__(self, model: GPT, blocks: int, block_size: int, int8: bool = False) -> None:
        self.block_size = block_size
        layers = model.new_cache(1, 1, int8=int8).layers
        one_slot = [x for layer in layers for x in layer.buffers]
        shapes = [x.expand(-1, -1, blocks * block_size, -1) for x in one_slot]
        buffers = iter(in_one_block(shapes))
        self.memory = KVCache([LayerCache([next(buffers) for _ in x.buffers]) for x in layers])
        self.device = shapes[0].device
        self.index_bytes = 8 * (max(x.shape[1] for x in one_slot) + 8)
        widest = max(sum(x.nbytes for x in layer.buffers) for layer in layers)
        self.slot_bytes = self.index_bytes + widest * (3 if int8 else 1)

    def view(self, tables: Tensor, length: int) -> KVCache:
        """The first `length` positions of the rows whose block tables are `tables` (B, blocks)."""
        within = torch.arange(self.block_size, device=tables.device)
        slots = (tables[:, :, None] * self.block_size + within).flatten(1)
        slots = slots[:, :length].contiguous()
        return KVCache([PagedLayer(layer.buffers, slots=slots) for layer in self.memory.layers])

    def slots_per_pass(self, copied: bool) -> int:
        """The most that rows x length may be in a step, so that its scratch memory is bounded.

        Each slot takes a table entry for each KV head, and a few positions. On a path where the
        cache is `copied`, it also takes its keys and values in one layer.
        """
        if copied:
            return scratch_budget(self.device) // self.slot_bytes
        # Several recordings exist at once, and on a CPU each keeps its own tables.
        recordings = 4 if self.device.type == "cpu" else 2
        return scratch_budget(self.device) // (recordings * self.index_bytes)

    def copy(self, pairs: list[tuple[int, int]]) -> None:
        if pairs:
            buffers = [buffer for layer in self.memory.layers for buffer in layer.buffers]
            sources, targets = torch.tensor(pairs, device=buffers[0].device).T
            for buffer in buffers:
                blocks = buffer.unflatten(2, (-1, self.block_size))
                blocks[:, :, targets] = blocks[:, :, sources]
