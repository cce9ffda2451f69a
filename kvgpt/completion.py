"""One sequence being written: its tokens, its text so far, and whether it has ended."""

import random
from typing import Any

from kvgpt.errors import UserError
from kvgpt.options import Sampling
from kvgpt.tokenizer import Tokenizer

NOT_FINITE = (
    "the model's logits are not finite: its weights are damaged, or too large for float16. "
    "Try --dtype float32"
)
BROKEN = "\ufffd"  # what half a character decodes to


class Completion:
    def __init__(
        self, prompt: list[int], tokenizer: Tokenizer, settings: Sampling, sample: int = 0
    ) -> None:
        self.tokenizer, self.settings = tokenizer, settings
        self.tokens, self.prompt_length = list(prompt), len(prompt)
        self.finish_reason = None if settings.max_new_tokens else "length"  # or "eos", or "stop"
        seed = None if settings.seed is None else f"{settings.seed} {sample} {prompt}"
        self._random = random.Random(seed)
        self._released: list[str] = []
        self._held = ""  # text that may yet turn out to begin a stop string
        self._from = self._seen = 0  # tokens to decode from; characters of that already given
        self._anchor(0)

    @property
    def token_ids(self) -> list[int]:
        return self.tokens[self.prompt_length :]

    @property
    def text(self) -> str:
        return "".join(self._released)

    @property
    def remaining(self) -> int:
        return self.settings.max_new_tokens - (len(self.tokens) - self.prompt_length)

    def draw(self) -> float:
        """The random number for the next token."""
        return 1 - self._random.random()

    def add(self, token: int) -> str:
        """Append a token, and return whatever text has now become certain."""
        if token < 0:
            raise UserError(NOT_FINITE)
        self.tokens.append(token)
        if token in self.tokenizer.eos_ids and not self.settings.ignore_eos:
            self.finish_reason = "eos"
        elif not self.remaining:
            self.finish_reason = "length"
        text, stops = self._held + self._decode_new(), self.settings.stop
        keep = 0
        if found := [at for stop in stops if (at := text.find(stop)) >= 0]:
            text, self.finish_reason = text[: min(found)], "stop"
        elif not self.finish_reason:
            starts = (
                n
                for s in stops
                for n in range(1, min(len(s), len(text) + 1))
                if text.endswith(s[:n])
            )
            keep = max(starts, default=0)
        text, self._held = text[: len(text) - keep], text[len(text) - keep :]
        self._released.append(text)
        return text

    def _decode_new(self) -> str:
        """A token's text can depend on its neighbours, so decode a few together."""
        end = len(self.tokens) - (self.finish_reason == "eos")
        text = whole = self.tokenizer.decode(self.tokens[self._from : end])
        if not self.finish_reason:  # the last character may be waiting for more bytes
            text = text[: max(len(text.rstrip(BROKEN)), len(text) - 16)]
        new, self._seen = text[self._seen :], max(self._seen, len(text))
        if end - self._from > 24:
            self._anchor(len(whole) - self._seen)
        return new

    def _anchor(self, pending: int) -> None:
        """From now on decode only from a few tokens back, at the start of a character."""
        for back in range(4 + 4 * pending, 12 + 4 * pending):
            self._from = max(0, len(self.tokens) - back)
            text = self.tokenizer.decode(self.tokens[self._from :])
            if text and not text.startswith(BROKEN):
                break
        self._seen = len(text) - pending

    def as_json(self) -> dict[str, Any]:
        return {"text": self.text, "token_ids": self.token_ids, "finish_reason": self.finish_reason}
