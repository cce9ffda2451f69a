"""A model with a cache for some rows of text. In a chat, it lasts from one turn to the next."""

from functools import partial

import torch
from torch import Tensor

from kvgpt.cache.describe import caching, has_state, longest_that_matters
from kvgpt.common.device import require_memory
from kvgpt.common.errors import UserError
from kvgpt.common.prefix import common_prefix
from kvgpt.decoding.context import context_limit
from kvgpt.decoding.memory import request_bytes
from kvgpt.decoding.runner import DecodeStep, Runner
from kvgpt.fast.paths import PLAIN, choose_paths
from kvgpt.model import GPT, KVCache
from kvgpt.options import Generating
from kvgpt.tokens.tokenizer import Tokenizer


class Session:
    def __init__(
        self,
        model: GPT,
        tokenizer: Tokenizer,
        options: Generating,
        rows: int,
        length: int,
        decode_step: DecodeStep,
    ) -> None:
        self.model, self.tokenizer, self.options = model, tokenizer, options
        self.device = model.embed.weight.device
        self.context = context_limit(model, options.context)
        length = min(length, self.context)
        if options.int8_cache and not options.cache:
            raise UserError("--int8-cache and --no-cache contradict each other: drop one")
        self.estimated_bytes = request_bytes(model, options, rows, length)
        remedy = "ask for fewer tokens or samples"
        require_memory(self.estimated_bytes, self.device, "this request", remedy)

        self.cache, paths = KVCache([]), [PLAIN]
        if options.cache:
            self.cache = model.new_cache(rows, length, int8=options.int8_cache)
            steps = options.max_new_tokens
            prompt = max(0, length - steps)
            paths = choose_paths(model, options.compile, steps, self.cache.nbytes, prompt=prompt)
        longest = longest_that_matters(model, length)
        self.runner = Runner(model, tokenizer, options, decode_step, self.cache, paths, longest)
        self.cached: list[list[int]] = []  # the tokens that each row of the cache holds
        self.tokens_read = 0  # by the last prefill

    def prefill(self, prompts: list[list[int]]) -> Tensor:
        """Fill the rows, and return their next logits. A prompt's samples share one reading."""
        samples = self.options.num_samples
        logits, self.tokens_read = [], 0
        for index, prompt in enumerate(prompts):
            first = index * samples
            known = self.reusable(first, prompt)
            logits.append(self.read(first, prompt, known).expand(samples, -1))
            self.tokens_read += len(prompt) - known
            for row in range(first + 1, first + samples):
                self.copy_row(first, row)
        return self.runner.usable(torch.cat(logits))

    def refill(self, row: int, tokens: list[int]) -> None:
        """Make a row hold these tokens, in place of what it has."""
        self.cached[row] = []
        if tokens:
            self.read(row, tokens, 0)

    def decode(self, tokens: Tensor, pos: Tensor, longest: int) -> Tensor:
        """The logits after `tokens`. `longest` is the length of the longest row, with its token."""
        if self.options.cache:
            # A row that `sample` has failed on is reported later, once the tokens are read.
            logits = self.runner.stepper(longest, tokens.clamp(min=0), pos)
        else:  # all the work is done again, for every token
            rows = zip(self.cached, pos.tolist(), tokens.tolist(), strict=True)
            texts = [earlier[:at] + newest for earlier, (at,), newest in rows]
            logits = torch.cat([self.runner.reader.read_uncached(text) for text in texts])
        return self.runner.usable(logits)

    def reusable(self, row: int, tokens: list[int]) -> int:
        """How many of these the row already holds. In a chat, that is all the earlier turns."""
        held = self.cached[row]
        known = common_prefix(held, tokens[:-1]) if self.options.cache else 0
        # A state cannot be rewound, and nor can a ring that has gone round.
        windows = (attn.window for attn in caching(self.model))
        overwritten = has_state(self.model) or any(0 < window < len(held) for window in windows)
        return 0 if overwritten and known < len(held) else known

    def read(self, row: int, tokens: list[int], known: int) -> Tensor:
        self.cached[row] = list(tokens)
        if not self.options.cache:
            return self.runner.reader.read_uncached(tokens)
        this_row = partial(self.cache.view, rows=slice(row, row + 1))
        return self.runner.reader.read(this_row, tokens[known:], known)

    def copy_row(self, source: int, row: int) -> None:
        self.cached[row] = list(self.cached[source])
        for layer in self.cache.view(len(self.cached[row])).layers:
            for buffer in layer.buffers:
                buffer[row] = buffer[source]
