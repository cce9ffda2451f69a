"""One sequence being written: its tokens, its text so far, and whether it has ended."""

import random
from itertools import compress
from typing import Any

from kvgpt.common.errors import UserError
from kvgpt.options import Sampling
from kvgpt.tokens.streaming import text_stream
from kvgpt.tokens.tokenizer import Tokenizer

NOT_FINITE = (
    "the model's logits are not finite: its weights are damaged, or too large for float16. "
    "Try --dtype float32"
)


class Completion:
    def __init__(
        self,
        prompt: list[int],
        tokenizer: Tokenizer,
        settings: Sampling,
        sample: int = 0,
        is_reply: bool = False,
    ) -> None:
        """A chat's reply is a text of its own. Any other completion goes on from its prompt's."""
        self.tokenizer, self.settings = tokenizer, settings
        self.tokens, self.prompt_length = list(prompt), len(prompt)
        self.finish_reason = None if settings.max_new_tokens else "length"  # or "eos", or "stop"
        self.context_restarts = 0
        seed = None if settings.seed is None else f"{settings.seed} {sample} {prompt}"
        self._random = random.Random(seed)
        self._stream = text_stream(tokenizer, [] if is_reply else prompt)
        self._released: list[str] = []
        self._held = ""  # text that may yet turn out to begin a stop string
        self._shown: list[bool] = []  # for each of its characters: not if it names a special token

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

        if self.finish_reason != "eos":
            self._hold(self._stream.step(token))
        if self.finish_reason:
            self._hold(self._stream.flush())
        # A special token has no text, but a stop string may name it.
        if self.settings.stop and (name := self.tokenizer.special_tokens.get(token)):
            named = any(name in stop for stop in self.settings.stop)
            self._hold(name if named else "", shown=False)
        return self._release()

    def _hold(self, text: str, shown: bool = True) -> None:
        self._held += text
        self._shown += [shown] * len(text)

    def _release(self) -> str:
        held, stops = self._held, self.settings.stop
        if found := [at for stop in stops if (at := held.find(stop)) >= 0]:
            certain, self.finish_reason = min(found), "stop"
        elif self.finish_reason or not stops:
            certain = len(held)
        else:
            may_begin_a_stop = (
                at for at in range(len(held)) if any(stop.startswith(held[at:]) for stop in stops)
            )
            certain = next(may_begin_a_stop, len(held))
        text = "".join(compress(held[:certain], self._shown))
        self._held, self._shown = held[certain:], self._shown[certain:]
        self._released.append(text)
        return text

    def as_json(self) -> dict[str, Any]:
        return {
            "text": self.text,
            "token_ids": self.token_ids,
            "finish_reason": self.finish_reason,
            "context_restarts": self.context_restarts,
        }
