"""One model's prefill and decode on their fastest paths. `generate` and `batch` both use this."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kvgpt.cache.paged import Pool
from kvgpt.decoding.logits import ids_with_no_text
from kvgpt.decoding.pieces import LONGEST, PieceReader
from kvgpt.decoding.prefill import Reader
from kvgpt.fast.paths import CPU_GRAPH
from kvgpt.fast.stepper import Stepper
from kvgpt.model import GPT, KVCache
from kvgpt.options import Generating, Serving
from kvgpt.tokens.tokenizer import Tokenizer

DecodeStep = Callable[[GPT, KVCache, Tensor, Tensor], Tensor]


class Runner:
    def __init__(
        self,
        model: GPT,
        tokenizer: Tokenizer,
        options: Generating | Serving,
        decode_step: DecodeStep,
        cache: KVCache | Pool,
        paths: list[str],
        longest: int,
    ) -> None:
        """`longest` is the length beyond which a longer text changes nothing about a step."""

        def forward(model: GPT, length: int, tokens: Tensor, pos: Tensor, *tables: Any) -> Tensor:
            return decode_step(model, cache.view(length, *tables), tokens, pos)

        paged = isinstance(cache, Pool)
        memory = cache.memory if isinstance(cache, Pool) else cache
        self.stepper = Stepper(model, forward, paths, longest, memory, options.cache_bits, paged)
        self.reader = Reader(model, self.stepper, options.compile)
        self.unusable = ids_with_no_text(model, tokenizer)
        self.pieces: PieceReader | None = None

    def read(self, cache_for: Callable[[int], KVCache], tokens: list[int], start: int) -> Tensor:
        """Store one row's tokens from position `start`. Returns the last logits, (1, vocab)."""
        pieces = self.pieces
        if not (pieces and pieces.path == CPU_GRAPH and len(tokens) <= LONGEST):
            return self.reader.read(cache_for, tokens, start)
        if self.stepper.narrow:
            pieces.narrow = self.stepper.narrow
        logits = pieces.read(tokens, start)
        self.stepper.narrow = pieces.narrow
        self.stepper.warmup_seconds += pieces.warmup_seconds
        pieces.warmup_seconds, self.reader.replayed = 0.0, logits is not None
        return self.reader.read(cache_for, tokens, start) if logits is None else logits

    def recorded(self) -> dict[str, Any]:
        """What warm-up has made, with no reference to the model."""
        pieces = self.pieces.recorded() if self.pieces and not self.pieces.reason else {}
        prompts = {"own": self.reader.own, "needs_mask": self.reader.needs_mask}
        return {"stepper": self.stepper.recorded(), "pieces": pieces, "reader": prompts}

    def adopt(self, recorded: dict[str, Any]) -> None:
        for name, values in recorded.items():
            if part := getattr(self, name):
                vars(part).update(values)

    def usable(self, logits: Tensor) -> Tensor:
        """With no chance left for a token that has no text."""
        return logits if self.unusable is None else logits.masked_fill(self.unusable, -torch.inf)

    def paths_as_json(self) -> dict[str, object]:
        """What really ran."""
        paths = {"path": self.stepper.ran, "prefill_path": self.reader.ran}
        return paths | self.stepper.coverage.as_json()
