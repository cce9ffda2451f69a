"""What to keep. A policy scores all that one layer has stored, and the highest scores stay.

There is one budget for all heads and layers, so scores must be comparable between them. The first
few tokens and the latest ones stay whatever their scores. To add a policy, put it in POLICIES.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from kvgpt.eviction.stored import Stored

Policy = Callable[[Stored], Tensor]  # it gives (KV, S)


def recent(layer: Stored) -> Tensor:
    """The latest tokens, which with the first few is StreamingLLM's rule."""
    return layer.positions.float()


def attended(layer: Stored) -> Tensor:
    """What the latest tokens attended to, and what is next to it, as in SnapKV."""
    return F.avg_pool1d(layer.attention_seen(), kernel_size=5, stride=1, padding=2)


def keys(layer: Stored) -> Tensor:
    """The keys that are least like their head's usual one, as in KeyDiff. It runs no model."""
    directions = F.normalize(layer.keys, dim=-1)  # padding is zeros, and stays so
    usual = directions.sum(dim=1, keepdim=True)
    return -F.cosine_similarity(directions, usual, dim=-1)


def reread(layer: Stored) -> Tensor:
    """What the model needs in order to repeat the text, as in KVzip."""
    return torch.maximum(layer.attention_in_rereading(), layer.earlier_scores)


POLICIES: dict[str, Policy] = {
    "reread": reread,
    "attended": attended,
    "keys": keys,
    "recent": recent,
}
DEFAULT = "reread"
