"""What a policy is given: all that one layer holds for one text."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor


@dataclass
class Stored:
    """Heads hold different numbers of tokens, so each is padded to S, with the position -1."""

    layer: int  # among those that have a cache
    positions: Tensor  # (KV, S)
    earlier_scores: Tensor  # (KV, S), from the last cut; -inf for what it did not score
    read_streams: Callable[[], list[Tensor]]
    attention_seen: Callable[[], Tensor]  # (KV, S): the mean weight from the latest tokens
    # (KV, S): the most weight from any token, as the model reads again what is new since that cut
    attention_in_rereading: Callable[[], Tensor]

    @cached_property
    def streams(self) -> list[Tensor]:
        return [x.float() * (self.positions >= 0)[..., None] for x in self.read_streams()]

    @property
    def keys(self) -> Tensor:
        """(KV, S, D), after RoPE."""
        return self.streams[0]

    @property
    def values(self) -> Tensor:
        return self.streams[-1]
