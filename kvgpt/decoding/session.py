"""A model with a cache for some rows of text. In a chat, it lasts from one turn to the next."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from kvgpt.cache.describe import caching, has_state, longest_that_matters, measure
from kvgpt.cache.four_bits import WHOLE_TOKENS
from kvgpt.common.cores import most_threads
from kvgpt.common.device import clock, require_memory
from kvgpt.common.errors import UserError
from kvgpt.common.prefix import common_prefix
from kvgpt.decoding import reuse
from kvgpt.decoding.context import context_limit
from kvgpt.decoding.memory import request_bytes
from kvgpt.decoding.pieces import PieceReader, can_repeat_a_token
from kvgpt.decoding.prefill import choose_precision
from kvgpt.decoding.runner import DecodeStep, Runner
from kvgpt.eviction.evictor import Budget, Evictor, find_policy
from kvgpt.eviction.limits import require_evictable
from kvgpt.fast.paths import CPU_GRAPH, PLAIN, choose_paths
from kvgpt.model import GPT, KVCache
from kvgpt.options import Generating
from kvgpt.tokens.tokenizer import Tokenizer

CHAT_STEPS = 1000  # that a chat is expected to take over all its turns


class Session:
    def __init__(
        self,
        model: GPT,
        tokenizer: Tokenizer,
        options: Generating,
        rows: int,
        length: int,
        decode_step: DecodeStep,
        question: int = 0,
        is_chat: bool = False,
    ) -> None:
        """`length` is the most tokens in a row. Of those, a `question` comes after any cut."""
        self.model, self.tokenizer, self.options = model, tokenizer, options
        self.device = model.embed.weight.device
        self.context = context_limit(model, options.context)
        steps, bits = options.max_new_tokens, options.cache_bits
        prompt = min(max(1, length - steps - question), self.context)
        if length > self.context:  # the text may come to be read again, with what is generated
            prompt = max(prompt, self.context // 2)
        length = min(length, self.context)
        if not options.cache and (bits or options.evicts):
            flag = f"--int{bits}-cache" if bits else "--keep or --bound"
            raise UserError(f"{flag} and --no-cache contradict each other: drop one")

        budget, policy = None, find_policy(options.evict)
        if options.evicts:
            require_evictable(model)
            budget = Budget.of(options, prompt, min(question + steps, length), self.context)
        kept = reuse.take(model)
        self.estimated_bytes = request_bytes(model, options, rows, length, budget)
        remedy = "ask for fewer tokens or samples"
        require_memory(self.estimated_bytes, self.device, "this request", remedy)

        paths = [PLAIN]
        self.cache_bytes = measure(model, rows, length, bits) if options.cache else 0
        if options.cache:
            in_parts = bits == 4 or budget is not None
            # PyTorch alone would copy such a cache at every step.
            read = measure(model, rows, length) * 4 if in_parts else self.cache_bytes
            expected = max(steps, CHAT_STEPS) if is_chat else steps
            paths = choose_paths(model, options.compile, expected, read, False, prompt, in_parts)

        # An earlier call may have left a cache, and recordings of steps on it.
        self.identity = None
        if paths != [PLAIN] and not budget and (state := reuse.identify(model)):
            self.identity = reuse.Identity(state, (rows, bits, paths, most_threads(), decode_step))
        self.length = length
        if kept and kept.identity == self.identity and kept.length < length:
            roomy = min(reuse.with_room_to_spare(length), self.context)
            self.length = roomy if measure(model, rows, roomy, bits) <= reuse.MOST_BYTES else length
        if not (kept and kept.serves(model, self.identity, length)):
            kept = None

        started = clock(self.device)
        self.precision = kept.precision if kept else choose_precision(bits, model, tokenizer)
        calibrating = clock(self.device) - started
        self.evictor: Evictor | None = None
        self.cache = KVCache([])
        if budget:
            self.evictor = Evictor(model, tokenizer, policy, self.precision, budget, rows, length)
            self.cache = self.evictor.cache
            self.cache_bytes = self.cache.nbytes
        elif kept:
            self.cache, self.length = kept.cache, kept.length
        elif options.cache:
            self.cache = self.precision.new_cache(model, rows, self.length)
        longest = budget.slots if budget else longest_that_matters(model, self.length, bits)
        self.runner = Runner(model, tokenizer, options, decode_step, self.cache, paths, longest)
        self.runner.stepper.warmup_seconds = calibrating if bits == 4 else 0.0

        # Recording a prompt's pass repays its warm-up only over many prompts.
        many_prompts = paths[0] == CPU_GRAPH and (is_chat or options.compile)
        if many_prompts and rows == 1 and not budget and can_repeat_a_token(model, bits):
            self.runner.pieces = PieceReader(
                model, self.cache, longest, bits, bool(options.compile)
            )
        if kept:
            self.runner.adopt(kept.recorded)
        self.cached: list[list[int]] = []  # the tokens that each row of the cache stands for
        self.tokens_read = 0  # by the last prefill
        self.cuts_prompts = not question

    def __enter__(self) -> "Session":
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        """Leave the cache and the recordings for the next call on this model."""
        if self.identity and not failure and not self.runner.stepper.reason:
            recorded = self.runner.recorded()
            reuse.keep(self.model, self.identity, self.length, self.cache, self.precision, recorded)

    def prefill(self, prompts: list[list[int]]) -> Tensor:
        """Fill the rows, and return their next logits. A prompt's samples share one reading."""
        samples = self.options.num_samples
        logits, self.tokens_read = [], 0
        for index, prompt in enumerate(prompts):
            first = index * samples
            known = self.reusable(first, prompt)
            logits.append(self.read(first, prompt, known, self.cuts_prompts).expand(samples, -1))
            self.tokens_read += len(prompt) - known
            if samples > 1:
                restore = self.saved(first, lasting=False)
                for row in range(first + 1, first + samples):
                    restore(row)
        return self.runner.usable(torch.cat(logits))

    def refill(self, row: int, tokens: list[int]) -> None:
        """Make a row hold these tokens, in place of what it has."""
        self.cached[row] = []
        if tokens:
            self.read(row, tokens, 0, cut=True)

    def make_room(self, row: int) -> int:
        """How many more tokens this row can take at once. A cache that is at its bound is cut."""
        held = self.cached[row]
        if not self.evictor:
            return self.context - len(held)
        if not self.evictor.room(row, len(held)):
            self.evictor.make_room(row, held)
        return min(self.context - len(held), self.evictor.room(row, len(held)))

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
        if known == len(held):
            return known
        # A state or a cut cannot be undone, and nor can a ring that has gone round.
        windows = [attn.window for attn in caching(self.model)]
        if self.options.int4_cache:
            windows.append(WHOLE_TOKENS.window)
        overwritten = any(0 < window < len(held) for window in windows)
        overwritten |= has_state(self.model) or self.evictor is not None
        return 0 if overwritten else known

    def read(self, row: int, tokens: list[int], known: int, cut: bool) -> Tensor:
        self.cached[row] = list(tokens)
        if not self.options.cache:
            return self.runner.reader.read_uncached(tokens)
        if evictor := self.evictor:
            cut = cut or not known
            if cut or len(tokens) - known > evictor.room(row, known):
                return evictor.read(self.runner.reader.read, row, tokens, known, cut)
        this_row = partial(self.cache.view, rows=slice(row, row + 1))
        return self.runner.read(this_row, tokens[known:], known)

    def saved(self, source: int, lasting: bool = True) -> Callable[[int], None]:
        """A function that gives any row what this one holds. If `lasting`, it has its own copy."""
        tokens = list(self.cached[source])
        cache = self.evictor.inner if self.evictor else self.cache
        buffers = [x for layer in cache.view(len(tokens)).layers for x in layer.buffers]
        contents = [x[source].clone() if lasting else x[source] for x in buffers]
        restore_archive = self.evictor.saved(source) if self.evictor else None

        def restore(row: int) -> None:
            self.cached[row] = list(tokens)
            for buffer, content in zip(buffers, contents, strict=True):
                buffer[row] = content
            if restore_archive:
                restore_archive(row)

        return restore
