"""Coordinates in which a stream loses little by being rounded.

A few numbers of a key are far larger than the rest, and would take all sixteen levels. So each
head's vectors are centred, each number is weighed by how much the queries read it, and a rotation
then spreads every number over all the others. With no rounding, none of this changes a result.
"""

from typing import NamedTuple

import torch
from torch import Tensor


def _times(x: Tensor, matrices: Tensor) -> Tensor:
    """(B, heads, T, D) times each head's matrix, in fp32."""
    B, heads, T, D = x.shape
    product = torch.bmm(x.transpose(0, 1).reshape(heads, B * T, D).float(), matrices)
    return product.view(heads, B, T, D).transpose(0, 1)


class Basis(NamedTuple):
    mean: Tensor  # (heads, 1, D)
    into: Tensor  # (heads, D, D)
    back: Tensor  # its inverse
    for_queries: Tensor  # that, transposed

    @classmethod
    def of(cls, mean: Tensor, weights: Tensor) -> "Basis":
        """`weights`, (heads, D), multiply the numbers before they are rotated."""
        width = mean.shape[-1]
        noise = torch.randn(width, width, generator=torch.Generator().manual_seed(0), device="cpu")
        rotation = torch.linalg.qr(noise).Q.to(mean.device)
        into = weights[:, :, None] * rotation
        for_queries = rotation / weights[:, :, None]
        matrices = (x.contiguous() for x in (into, for_queries.mT, for_queries))
        return cls(mean[:, None], *matrices)

    def enter(self, x: Tensor) -> Tensor:
        return _times(x - self.mean, self.into)

    def leave(self, x: Tensor) -> Tensor:
        """It serves for an average of values too, as its weights add up to 1."""
        return _times(x, self.back) + self.mean

    def query(self, q: Tensor) -> Tensor:
        """The mean is left out. It adds the same to each of a query's scores, and so to no weight."""
        return _times(q, self.for_queries)
