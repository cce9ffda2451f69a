"""Read a short prompt by replaying a recorded pass, as a decode step is replayed.

On a CPU, Python takes longer to dispatch a pass over a few tokens than the processor takes to run
it. So passes over one or two fixed lengths are recorded. A shorter piece repeats its last token at
the same position, which stores the same key and value in the same slot again.
"""

import torch
from torch import Tensor

from kvgpt.cache.describe import caching, has_state
from kvgpt.common.cores import give_way
from kvgpt.fast.eager import MANY_ROWS, good_kernels
from kvgpt.fast.paths import CPU_GRAPH, PLAIN
from kvgpt.fast.stepper import Stepper
from kvgpt.model import GPT, KVCache

SHORT, LONG = 16, 48  # tokens in a piece
LONGEST = 256  # tokens in a prompt. Beyond it, Python's share is small, and attention's large.


def can_repeat_a_token(model: GPT, bits: int) -> bool:
    """A ring or a state takes each token for a new one. A 4-bit cache has a ring."""
    return bits != 4 and not has_state(model) and not any(x.window for x in caching(model))


class PieceReader(Stepper):
    """For a cache of one row. `long_pieces` read faster, and take another warm-up."""

    def __init__(
        self, model: GPT, cache: KVCache, limit: int, bits: int, long_pieces: bool
    ) -> None:
        def forward(model: GPT, length: int, tokens: Tensor, pos: Tensor) -> Tensor:
            return model.features(tokens, pos, cache.view(length))[:, -1]

        super().__init__(model, forward, [CPU_GRAPH, PLAIN], limit, cache, bits)
        self.long_pieces = long_pieces

    def plainly(self, length: int, inputs: tuple[Tensor, ...]) -> Tensor:
        """Without the repeats, so that warm-up finds a variant in which they change something."""
        tokens, pos = inputs
        count = int(pos[0, -1] - pos[0, 0]) + 1
        with good_kernels(self.model, MANY_ROWS):
            return self.forward(self.model, length, tokens[:, :count], pos[:, :count])

    def piece(self, tokens: list[int], start: int) -> Tensor | None:
        size = SHORT if len(tokens) <= SHORT else LONG
        places = [min(i, len(tokens) - 1) for i in range(size)]
        inputs = torch.tensor([[tokens[i] for i in places]]), start + torch.tensor([places])
        recording = self.path == CPU_GRAPH and self.checked_recording(start + len(tokens), inputs)
        return recording(inputs) if recording else None

    def read(self, tokens: list[int], start: int) -> Tensor | None:
        """Store these from position `start` on. Returns the last one's features, (1, C).

        None means that the recording has been given up, and that they must be read another way.
        """
        give_way()
        if not self.tried:  # both of warm-up's checks are made on pieces that have repeats
            for count in (3, 5):
                self.piece(tokens[:count], start)
        while tokens:
            count = LONG if self.long_pieces and len(tokens) > LONG - SHORT else SHORT
            features = self.piece(tokens[:count], start)
            tokens, start = tokens[count:], start + count
        return features
