"""Pass a batch of chats through the model with little padding."""

import torch
import torch.nn.functional as F
from torch import Tensor

from kvgpt.data.replies import is_scored, plain

SHORTEST_PASS = 256  # tokens. A shorter one would spend its time on reading the weights.


def reply_tokens(batch: Tensor) -> Tensor:
    return is_scored(batch[:, 1:]).sum()


def in_passes(batch: Tensor, room: int) -> list[Tensor]:
    """Rows of like length go together, up to `room` tokens. Each ends with its last reply."""
    places = torch.arange(batch.shape[1], device=batch.device)
    lengths, order = (places * is_scored(batch)).amax(dim=1).sort(descending=True, stable=True)
    groups: list[tuple[int, list[int]]] = []  # a length, and its rows
    for length, row in zip(lengths.tolist(), order.tolist(), strict=True):
        longest, rows = groups[-1] if groups else (0, [])
        tokens = longest * len(rows)
        mostly_padding = 2 * length < longest and tokens >= SHORTEST_PASS
        if not rows or tokens + longest > room or mostly_padding:
            groups.append((length, [row]))
        else:
            rows.append(row)
    return [batch[rows, : length + 1] for length, rows in groups]


def at_full_length(batch: Tensor, context: int) -> Tensor:
    """The largest batch that there can be, for trying a path and measuring its memory."""
    return F.pad(plain(batch), (0, context + 1 - batch.shape[1]))
