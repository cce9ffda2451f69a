"""Run many requests through one pool. Each step: admit, prefill a little, decode everyone."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kvgpt.batch.beams import Beams
from kvgpt.batch.blocks import BlockManager, Sequence
from kvgpt.batch.budget import Demand, divide, pool_bytes
from kvgpt.batch.passes import into_passes, padded_rows
from kvgpt.batch.requests import Request, parse_requests
from kvgpt.batch.scheduler import Job, Scheduler
from kvgpt.batch.stats import Stats, summary
from kvgpt.cache.describe import growth, longest_that_matters
from kvgpt.cache.kinds import sort_into_kinds
from kvgpt.cache.paged import Pool
from kvgpt.common.device import free_memory, peak_memory, require_memory
from kvgpt.common.display import displayed
from kvgpt.common.errors import UserError
from kvgpt.common.tidy import leaving_no_trace
from kvgpt.common.units import parse_bytes
from kvgpt.data.replies import prompt_encoder
from kvgpt.decoding.completion import Completion
from kvgpt.decoding.context import context_limit, last_tokens, newer_half
from kvgpt.decoding.memory import generation_bytes
from kvgpt.decoding.prefill import choose_precision, chunk_size
from kvgpt.decoding.runner import Runner
from kvgpt.fast.paths import choose_paths
from kvgpt.fast.stepper import READ_IN_PLACE, widest_bucket
from kvgpt.generate import decode_step, sample
from kvgpt.model import GPT, KVCache
from kvgpt.options import Serving, build
from kvgpt.storage.weights import weight_bytes
from kvgpt.tokens.tokenizer import Tokenizer

Result = dict[str, Any]


@displayed(summary)
def batch(
    model: GPT,
    tokenizer: Tokenizer,
    /,
    requests: list[dict[str, Any]],
    on_result: Callable[[Result], None] | None = None,
    **settings: Any,
) -> Result:
    """What `kvgpt batch --json` prints. `settings` are its flags, such as cache_memory="1GB"."""
    options = build(Serving, settings)
    rows = ((f"request {number}", row) for number, row in enumerate(requests, 1))
    with leaving_no_trace(model):
        return Engine(model, tokenizer, parse_requests(rows, options), options).run(on_result)


class Engine:
    def __init__(
        self, model: GPT, tokenizer: Tokenizer, requests: list[Request], options: Serving,
        finished: Iterable[Result] = (),
    ) -> None:  # fmt: skip
        self.model, self.tokenizer, self.requests = model, tokenizer, requests
        self.device, self.context = model.embed.weight.device, context_limit(model, options.context)
        memory = parse_bytes(options.cache_memory or min(10**9, free_memory(self.device) // 2))
        require_memory(memory, self.device, "the pool", "lower --cache-memory")
        reserve = min(self.context, model.config.context) if options.reserve else 0
        self.results = {(row["index"], row["sample"]): row for row in finished}
        self.work: dict[int, tuple[int, int, Completion, Beams | None]] = {}  # by arrival
        self.encode = prompt_encoder(tokenizer, options.special_tokens)
        jobs: list[Job] = []
        demands = [self.plan(index, reserve, jobs) for index in range(len(requests))]

        # The pool.
        bits = options.cache_bits
        self.longest = max((job.longest for job in jobs), default=1)
        kinds = sort_into_kinds(model, max(self.longest, reserve), options.block_size, bits)
        counts = divide(memory, kinds, demands, options.max_running)
        rows = min(options.max_running, *counts, sum(job.width for job in jobs))
        longest_prompt = max((len(job.sequences[0].tokens) for job in jobs), default=1)
        chunk = min(longest_prompt, chunk_size(model))
        working = generation_bytes(model, rows, chunk, self.longest, copied=True)
        self.estimate = pool_bytes(kinds, counts) + working
        require_memory(self.estimate, self.device, "this batch", "lower --cache-memory")
        self.pool = Pool(model, kinds, counts, choose_precision(bits, model, tokenizer))

        self.blocks = BlockManager(kinds, counts, self.pool.copy)
        self.scheduler = Scheduler(self.blocks, options.max_running, chunk_size(model), reserve)
        for job in jobs:
            self.scheduler.add(job)

        lengths = [row.remaining for _, _, row, _ in self.work.values()]
        steps = max([sum(lengths) // options.max_running, *lengths])  # at the least
        paths = choose_paths(model, options.compile, steps, paged=True, in_parts=bits == 4)
        limit = longest_that_matters(model, self.longest, bits)
        self.runner = Runner(model, tokenizer, options, decode_step, self.pool, paths, limit)

    def plan(self, index: int, reserve: int, jobs: list[Job]) -> Demand:
        """Add a job for each sample of this request that is still to be run."""
        request, tokenizer, before = self.requests[index], self.tokenizer, len(jobs)
        try:
            prompt, settings = self.encode(request.prompt), request.settings
        except UserError as error:
            raise UserError(f"{request.name}: {error}") from None
        is_reply = not isinstance(request.prompt, str)
        total = len(prompt) + settings.max_new_tokens - 1  # the last token is never fed
        longest, width = min(total, self.context), settings.num_beams
        if reserve and width > 1:
            raise UserError("beams share blocks, which --reserve switches off: drop one of them")
        for number in range(settings.num_samples):  # a sample finds the prompt as any prefix is
            if (index, number) not in self.results:
                ends = () if settings.ignore_eos else tokenizer.eos_ids
                beams = Beams(width, settings.max_new_tokens, ends) if width > 1 else None
                fitting = Sequence(last_tokens(prompt, self.context, tokenizer))
                job = Job(len(self.work), [fitting], longest, width)
                completion = Completion(prompt, tokenizer, settings, number, is_reply)
                self.work[job.arrival] = index, number, completion, beams
                if not completion.finish_reason:
                    jobs.append(job)
        common = len(prompt) - 1 if total <= self.context else 0
        return Demand(request.name, max(1, longest, reserve), width, common, len(jobs) - before)

    def tables(self, sequences: list[Sequence], length: int) -> list[Tensor]:
        """For each kind, each one's blocks, as far as they hold its first `length` positions."""
        tables = []
        for number, count in enumerate(self.blocks.blocks_for(length)):
            table = np.zeros((len(sequences), count), np.int64)
            for row, sequence in zip(table, sequences, strict=True):
                blocks = sequence.tables[number]
                row[: len(blocks)] = blocks[:count]
            tables.append(torch.from_numpy(table).to(self.device))
        return tables

    def prefill(self, sequence: Sequence, end: int) -> None:
        tables = self.tables([sequence], end)

        def cache_for(length: int) -> KVCache:
            return self.pool.view(length, *tables)

        self.runner.reader.read(cache_for, sequence.tokens[sequence.stored : end], sequence.stored)

    def decode(self, sequences: list[Sequence]) -> Tensor:
        """The next logits of every sequence, in their order."""
        room = self.pool.slots_per_pass(copied=self.runner.stepper.path not in READ_IN_PLACE)
        passes = into_passes([s.stored + 1 for s in sequences], self.runner.stepper.rounded, room)
        if len(passes) == 1:
            logits = self.decode_pass(sequences)
        else:
            logits = self.model.embed.weight.new_empty(len(sequences), self.model.config.vocab_size)
            for rows in passes:
                logits[rows] = self.decode_pass([sequences[row] for row in rows])
        for sequence in sequences:
            self.blocks.mark_stored(sequence, sequence.stored + 1)
        return logits

    def decode_pass(self, sequences: list[Sequence]) -> Tensor:
        filler = min(sequences, key=lambda s: s.stored)  # a repeat rewrites the same numbers
        rows = sequences + [filler] * (padded_rows(len(sequences)) - len(sequences))
        inputs = torch.tensor([[s.tokens[-1], s.stored] for s in rows], device=self.device)
        filled = max(s.stored for s in rows) + 1
        tables = self.tables(rows, min(widest_bucket(filled), self.longest))
        logits = self.runner.stepper(filled, inputs[:, :1], inputs[:, 1:], *tables)
        return self.runner.usable(logits[: len(sequences)])

    def advance(self, jobs: list[Job], logits: Tensor) -> None:
        """Give every job its next token."""
        alike: dict[object, list[tuple[int, Job, Completion]]] = defaultdict(list)
        row = 0
        for job in jobs:
            _, _, completion, beams = self.work[job.arrival]
            settings, parents = completion.settings, job.sequences
            if beams is None:
                alike[settings.temperature, settings.top_k, settings.top_p].append(
                    (row, job, completion)
                )
            else:
                moves = beams.step(logits[row : row + len(parents)].float())
                job.sequences = [self.blocks.fork(parents[parent]) for parent, _ in moves]
                for sequence, (_, token) in zip(job.sequences, moves, strict=True):
                    sequence.tokens.append(token)
                for parent in parents:
                    self.blocks.release(parent)
                for token in [] if moves else beams.ended[0][1]:
                    if not completion.finish_reason:
                        completion.add(token)
            row += len(parents)
        for group in alike.values():
            draws = torch.tensor(
                [[completion.draw()] for _, _, completion in group], device=self.device
            )
            rows = logits if len(group) == len(logits) else logits[[row for row, _, _ in group]]
            tokens = sample(rows, draws, group[0][2].settings).tolist()
            for (_, job, completion), (token,) in zip(group, tokens, strict=True):
                completion.add(token)
                job.sequences[0].tokens.append(token)

    @torch.inference_mode()
    def run(
        self,
        on_result: Callable[[Result], None] | None = None,
        on_step: Callable[[Stats], None] | None = None,
    ) -> Result:
        scheduler, stats = self.scheduler, Stats(self.scheduler)

        def finish(arrival: int) -> None:
            index, number, completion, _ = self.work.pop(arrival)
            request, stats.finished = self.requests[index], stats.finished + 1
            result = {"index": index, "sample": number} | request.as_json()
            result["prompt_tokens_dropped"] = max(0, completion.prompt_length - self.context)
            self.results[index, number] = result | completion.as_json()
            if on_result:
                on_result(self.results[index, number])

        for arrival in [arrival for arrival, work in self.work.items() if work[2].finish_reason]:
            finish(arrival)  # it asked for no tokens
        while scheduler.running or scheduler.waiting:
            for sequence, end in scheduler.prefills():
                self.prefill(sequence, end)
                stats.prefill_tokens += end - sequence.stored
            jobs = scheduler.decodes()
            stats.step()
            if jobs:
                logits = self.decode([sequence for job in jobs for sequence in job.sequences])
                self.advance(jobs, logits)
                stats.warmup_seconds = self.runner.stepper.warmup_seconds
            for job in jobs:
                done = self.work[job.arrival][2].finish_reason is not None
                stats.token(job.arrival, done)
                if done:
                    scheduler.remove(job)
                    finish(job.arrival)
                elif job.sequences[0].stored == self.context:  # the same rule as generate.py
                    scheduler.remove(job)
                    job.sequences = [
                        Sequence(newer_half(s.tokens, self.context, self.tokenizer))
                        for s in job.sequences
                    ]
                    self.work[job.arrival][2].context_restarts += 1
                    scheduler.add(job)
            if on_step:
                on_step(stats)
        return stats.as_json() | {
            "completions": [self.results[key] for key in sorted(self.results)],
            "cache_bytes_allocated": self.pool.memory.nbytes,
            "cache_growth": growth(self.model, self.pool.precision.bits),
            "blocks": sum(blocks.count for blocks in self.blocks.each),
            **self.runner.paths_as_json(),
            "weight_bytes": weight_bytes(self.model),
            "peak_memory_bytes": peak_memory(self.device),
            "estimated_memory_bytes": weight_bytes(self.model) + self.estimate,
        }
