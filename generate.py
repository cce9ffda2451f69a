"""Generate text with a KV cache: read the prompt once (prefill), then add one token at a time.

    python generate.py [MODEL] --prompt "def "

or from Python:

    model, tokenizer = load("HuggingFaceTB/SmolLM2-135M")
    report = generate(model, tokenizer, "Once upon a time", max_new_tokens=50)
    print(report.completions[0].text, report, sep="\\n")
"""

if __name__ == "__main__":  # first, so that --help need not wait for torch
    from kvgpt.cli import script

    script("generate")

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kvgpt.completion import Completion
from kvgpt.device import clock, require_memory
from kvgpt.errors import UserError
from kvgpt.fast.paths import PLAIN, choose_paths
from kvgpt.fast.stepper import Stepper
from kvgpt.memory import request_bytes
from kvgpt.model import GPT
from kvgpt.options import Generating, build
from kvgpt.prefill import Reader, context_limit, last_tokens, newer_half
from kvgpt.prefix import common_prefix
from kvgpt.report import Report
from kvgpt.sampling import Sampler
from kvgpt.tidy import leaving_no_trace
from kvgpt.tokenizer import Tokenizer

Watcher = Callable[[Report, int, str], None]  # told each row's new text as it comes


@torch.inference_mode()
def greedy(model: GPT, prompt: list[int], count: int) -> list[int]:
    """The whole idea. The rest of this file adds batches, sampling, speed and the report."""
    cache = model.new_cache(batch=1, length=len(prompt) + count)
    tokens, cached = list(prompt), 0
    for _ in range(count):
        new = torch.tensor([tokens[cached:]], device=model.embed.weight.device)
        logits = model(new, cached, cache.view(len(tokens)))  # all the prompt; then one token
        cached = len(tokens)
        tokens.append(int(logits[0, -1].argmax()))
    return tokens[len(prompt) :]


def generate(
    model: GPT,
    tokenizer: Tokenizer,
    /,
    prompt: str | list[str] = "",
    watch: Watcher | None = None,
    **settings: Any,
) -> Report:
    """Continue a prompt, or several. `settings` are generate.py's flags, such as temperature=0."""
    options = build(Generating, settings)
    texts = [prompt] if isinstance(prompt, str) else list(prompt) or [""]
    encoded = [tokenizer.encode_prompt(text) for text in texts]
    length = max(map(len, encoded)) + options.max_new_tokens
    with leaving_no_trace(model):
        generator = Generator(model, tokenizer, options, len(texts) * options.num_samples, length)
        return generator.run(encoded, watch)


class Generator:
    """A model, and a cache for `rows` texts of `length` tokens that lasts from run to run."""

    def __init__(
        self, model: GPT, tokenizer: Tokenizer, options: Generating, rows: int, length: int
    ) -> None:
        self.model, self.tokenizer, self.options = model, tokenizer, options
        self.device = model.embed.weight.device
        self.context = context_limit(model, options.context)
        length, int8 = min(length, self.context), options.int8_cache
        if int8 and not options.cache:
            raise UserError("--int8-cache and --no-cache contradict each other: drop one")
        self.estimate = request_bytes(model, options, rows, length)
        remedy = "ask for fewer tokens or samples"
        require_memory(self.estimate, self.device, "this request", remedy)
        self.cache = cache = model.new_cache(rows, length, int8=int8) if options.cache else None
        self.cached: list[list[int]] = []  # the tokens that each row of it holds
        self.sample = Sampler(model, tokenizer)

        def step(model: GPT, filled: int, tokens: Tensor, pos: Tensor) -> Tensor:
            return model.forward(tokens, pos, cache and cache.view(filled))[:, 0]

        # `step` is all of decoding. A Stepper runs it on the fastest path that is worth preparing.
        paths, new = [PLAIN], options.max_new_tokens
        if cache:
            prompt = max(0, length - new)
            paths = choose_paths(model, options.compile, new, cache.nbytes, prompt=prompt)
        widest = max(attn.window or length for attn in model.attentions())
        self.step = Stepper(model, step, paths, min(length, widest + 1), int8)
        self.reader = Reader(model, self.step, options.compile)

    def prefill(self, row: int, tokens: list[int]) -> tuple[Tensor, int]:
        """Make a row of the cache hold `tokens`. Returns the next logits, and the count read."""
        old, self.cached[row] = self.cached[row], list(tokens)
        if (cache := self.cache) is None:
            return self.reader.read_uncached(tokens), len(tokens)
        known = common_prefix(old, tokens[:-1])  # in a chat, all the earlier turns
        if known < len(old) and any(layer.ring for layer in cache.view(len(old)).layers):
            known = 0  # a ring cannot be rewound: what it overwrote is gone
        logits = self.reader.read(partial(cache.view, rows=slice(row, row + 1)), tokens, known)
        return logits, len(tokens) - known

    def copy_row(self, source: int, row: int) -> None:
        self.cached[row] = list(self.cached[source])
        for layer in self.cache.view(len(self.cached[row])).layers if self.cache else []:
            for buffer in layer.buffers:
                buffer[row] = buffer[source]

    def decode(self, rows: list[Completion], steps: int) -> list[list[int]]:
        """Feed each row its last token and sample the next, `steps` times."""
        tokens = self.tensor([row.tokens[-1:] for row in rows])  # (B, 1)
        draws = self.tensor([[[row.draw()] for row in rows] for _ in range(steps)])
        # A finished row idles at position 0, where it reads next to nothing.
        live = [not row.finish_reason for row in rows]
        at = [len(cached) if on else 0 for cached, on in zip(self.cached, live, strict=True)]
        pos, moves = self.tensor([at, live])[..., None]  # each (B, 1)
        picked = []
        for i in range(steps):
            if self.cache:
                logits = self.step(max(at) + i + 1, tokens, pos)
            else:  # all the work again, for every token
                texts = [
                    held[:p] + row.tokens[-1:]
                    for held, row, p in zip(self.cached, rows, at, strict=True)
                ]
                logits = torch.cat([self.reader.read_uncached(text) for text in texts])
            tokens, pos = self.sample(logits, draws[i], self.options), pos + moves
            picked.append(tokens)
            tokens = tokens.clamp(min=0)  # a failed row is reported below, once it is read
        new: list[list[int]] = torch.cat(picked, dim=1).tolist()  # the one wait for the device
        for cached, row, ids, on in zip(self.cached, rows, new, live, strict=True):
            if on:  # what was fed; the newest token is not in the cache yet
                cached += [row.tokens[-1], *ids[:-1]]
        return new

    @torch.inference_mode()
    def run(
        self, prompts: list[list[int]], watch: Watcher | None = None, is_reply: bool = False
    ) -> Report:
        options, samples = self.options, self.options.num_samples
        rows = [
            Completion(p, self.tokenizer, options, i, is_reply)
            for p in prompts
            for i in range(samples)
        ]
        if len(rows) > 1 or not self.cached:  # idling spoils a row, so only a lone one is kept
            self.cached = [[] for _ in rows]
        report = Report(self.model, self.cache, rows, self.cached, self.estimate)

        def deliver(new: list[list[int]]) -> None:
            for index, (row, ids) in enumerate(zip(rows, new, strict=True)):
                for token in ids:
                    if not row.finish_reason:
                        if len(row.tokens) > row.prompt_length:  # the first came from prefill
                            report.decode_tokens += 1
                        text = row.add(token)
                        if watch:
                            watch(report, index, text)

        def now() -> float:
            """A clock that stands still during warm-up."""
            report.path, report.warmup_seconds = self.step.ran, self.step.warmup_seconds - warm
            return clock(self.device) - report.warmup_seconds

        # Prefill: each prompt once, however many samples it has.
        warm, first = self.step.warmup_seconds, []
        start = now()
        for index, prompt in enumerate(prompts):
            fitting = last_tokens(prompt, self.context, self.tokenizer)
            logits, count = self.prefill(index * samples, fitting)
            first.append(logits.expand(samples, -1))
            for sample in range(1, samples):
                self.copy_row(index * samples, index * samples + sample)
            report.prefill_tokens += count
            report.prompt_tokens_dropped += max(0, len(prompt) - self.context)
        draws = self.tensor([[row.draw()] for row in rows])
        tokens = self.sample(torch.cat(first), draws, options).tolist()
        report.prefill_seconds, report.prefill_path = now() - start, self.reader.ran
        deliver(tokens)

        # Decode. A GPU runs several steps ahead, so that it seldom waits for Python.
        ahead = 16 if self.cache and self.device.type != "cpu" else 1
        start = now()
        while live := [i for i, row in enumerate(rows) if not row.finish_reason]:
            for i in live:
                if len(self.cached[i]) == self.context:  # full: start over from the newer half
                    full, self.cached[i] = self.cached[i] + rows[i].tokens[-1:], []
                    if kept := newer_half(full, self.context, self.tokenizer)[:-1]:
                        self.prefill(i, kept)
                    rows[i].context_restarts += 1
            room = min(min(self.context - len(self.cached[i]), rows[i].remaining) for i in live)
            new = self.decode(rows, min(ahead, room))
            report.decode_seconds = now() - start
            deliver(new)
        return report

    def tensor(self, values: list[Any]) -> Tensor:
        return torch.tensor(values, device=self.device)
