"""Coordinates in which a stream loses little by being rounded.

A few numbers of a key are far larger than the rest, and would take all sixteen levels. So each
head's vectors are centred, each number is weighed by how much the queries read it, and a rotation
then spreads every number over all the others. With no rounding, none of this changes a result.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Rotation(NamedTuple):
    matrix: Tensor  # (D, D)
    inverse: Tensor

    @classmethod
    def random(cls, width: int, device: torch.device) -> "Rotation":
        """Any rotation that mixes all the numbers will do, and one serves every head."""
        noise = torch.randn(width, width, generator=torch.Generator().manual_seed(0), device="cpu")
        matrix = torch.linalg.qr(noise).Q.to(device)
        return cls(matrix.contiguous(), matrix.T.contiguous())


class Basis(NamedTuple):
    """Its methods take (B, heads, T, D), and give fp32."""

    mean: Tensor  # (heads, 1, D)
    weights: Tensor  # (heads, 1, D)
    rotation: Rotation

    def enter(self, x: Tensor) -> Tensor:
        return F.linear((x - self.mean) * self.weights, self.rotation.matrix)

    def leave(self, x: Tensor) -> Tensor:
        """It serves for an average of values too, as an average's weights add up to 1."""
        return F.linear(x.float(), self.rotation.inverse) / self.weights + self.mean

    def query(self, q: Tensor) -> Tensor:
        """The mean is left out. It adds the same to all a query's scores, so moves no weight."""
        return F.linear(q / self.weights, self.rotation.matrix)
