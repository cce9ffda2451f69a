"""Read a short prompt by replaying a recorded pass, as a decode step is replayed.

On a CPU, Python takes longer to dispatch a pass over a few tokens than the processor takes to run
it. So passes over a few fixed lengths are recorded. A shorter piece repeats its last token at
the same position, which stores the same key and value in the same slot again.
"""

import torch
from torch import Tensor

from kvgpt.cache.describe import caching, has_state
from kvgpt.common.cores import give_way
from kvgpt.fast.paths import CPU_GRAPH, PLAIN
from kvgpt.fast.stepper import Stepper
from kvgpt.model import GPT, KVCache

SHORT, USUAL, LONG = 8, 16, 48  # tokens in a piece
LONGEST = 256  # tokens in a prompt. Beyond it, Python's share is small, and attention's large.


def can_repeat_a_token(model: GPT, bits: int) -> bool:
    """A ring or a state takes each token for a new one. A 4-bit cache has a ring."""
    return bits != 4 and not has_state(model) and not any(x.window for x in caching(model))


class PieceReader(Stepper):
    """For a cache of one row. `all_sizes` of piece read faster, and each takes a warm-up."""

    def __init__(self, model: GPT, cache: KVCache, limit: int, bits: int, all_sizes: bool) -> None:
        def forward(model: GPT, length: int, *inputs: Tensor) -> Tensor:
            """A piece gives features. Only the last piece's go on, as a step of their own."""
            if len(inputs) == 1:
                return model.logits(*inputs)
            tokens, pos = inputs
            return model.features(tokens, pos, cache.view(length))[:, -1]

        super().__init__(model, forward, [CPU_GRAPH, PLAIN], limit, cache, bits)
        self.all_sizes = all_sizes

    def plainly(self, length: int, inputs: tuple[Tensor, ...]) -> Tensor:
        """Without the repeats, so that warm-up finds a variant in which they change something."""
        if len(inputs) == 2:
            tokens, pos = inputs
            count = int(pos[0, -1] - pos[0, 0]) + 1
            inputs = tokens[:, :count], pos[:, :count]
        return super().plainly(length, inputs)

    def replayed(self, length: int, *inputs: Tensor) -> Tensor | None:
        recording = self.path == CPU_GRAPH and self.checked_recording(length, inputs)
        return recording(inputs) if recording else None

    def size_for(self, unread: int) -> int:
        """The next piece's size, with this many tokens still to read."""
        if self.all_sizes and unread > LONG - USUAL:
            return LONG
        if self.all_sizes and unread <= SHORT:
            return SHORT
        return USUAL

    def piece(self, tokens: list[int], start: int, size: int) -> Tensor | None:
        places = [min(i, len(tokens) - 1) for i in range(size)]
        inputs = torch.tensor([[tokens[i] for i in places]]), start + torch.tensor([places])
        return self.replayed(start + len(tokens), *inputs)

    def read(self, tokens: list[int], start: int) -> Tensor | None:
        """Store these from position `start` on. Returns the last logits, (1, vocab).

        None means that the recording has been given up, and that they must be read another way.
        """
        give_way()
        if not self.tried:  # both of warm-up's checks are made on pieces that have repeats
            for count in (3, 5):
                self.piece(tokens[:count], start, USUAL)
            self.piece(tokens[:3], start, self.size_for(1))  # so that a later call need not wait
        while tokens:
            size = self.size_for(len(tokens))
            features = self.piece(tokens[:size], start, size)
            tokens, start = tokens[size:], start + size
        return None if features is None else self.replayed(1, features)
