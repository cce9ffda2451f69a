"""A strided cache, after the Sparse Transformer (Child et al., 2019), in constant memory.

Every `stride`-th token is a landmark, and goes into a slow ring. The others go into a fast ring.
kvgpt wants the first tokens to fill the slots in order, so the rings start only after that.
"""

import torch
from torch import Tensor

from kvgpt.model import VARIANTS, GPTConfig, GroupedAttention


class StridedAttention(GroupedAttention):
    def __init__(
        self, config: GPTConfig, layer: int, stride: int = 3, far: int = 4, near: int = 6
    ) -> None:
        super().__init__(config, layer)
        self.stride, self.far, self.near = stride, far, near
        self.window = far + near

    def slot(self, pos: Tensor) -> Tensor:
        n = pos - self.window  # counted from when the slots were full
        landmarks = n // self.stride
        others = n - landmarks - 1
        ring = torch.where(
            n % self.stride == 0, landmarks % self.far, self.far + others % self.near
        )
        return torch.where(n < 0, pos, ring)

    def occupant(self, slot: Tensor, last: Tensor) -> Tensor:
        n = last - self.window
        landmarks = n // self.stride  # the number of the newest landmark
        others = n - landmarks - 1  # and that of the newest other token
        i = landmarks - (landmarks - slot) % self.far
        j = others - (others - slot + self.far) % self.near
        held = torch.where(slot < self.far, i * self.stride, j + j // (self.stride - 1) + 1)
        return torch.where(held < 0, slot, held + self.window)

    def visible(self, pos: Tensor, key_pos: Tensor) -> Tensor:
        """A query sees just what the cache holds at its turn."""
        query, key = pos[:, None, :, None], key_pos[:, None, None, :]
        return (key >= 0) & (key <= query) & (self.occupant(self.slot(key), query) == key)


VARIANTS["strided"] = StridedAttention
