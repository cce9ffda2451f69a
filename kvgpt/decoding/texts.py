"""The texts of one request as they are written: their tokens, their positions and the report.

To read a token from a GPU, Python must wait for it. So tokens stay on the device for a burst of
several steps, and are then read together. On a CPU, a burst is one step.
"""

import time
from collections.abc import Callable

import torch
from torch import Tensor

from kvgpt.common.device import clock
from kvgpt.decoding.completion import Completion
from kvgpt.decoding.context import last_tokens, newer_half
from kvgpt.decoding.notebook import meter_in_a_notebook
from kvgpt.decoding.report import Report
from kvgpt.decoding.session import Session

Watcher = Callable[[Report, int, str], None]  # is told each row's new text as it comes
GPU_BURST = 16  # steps


class Texts:
    def __init__(
        self,
        session: Session,
        prompts: list[list[int]],
        watch: Watcher | None = None,
        is_reply: bool = False,
        prepared: bool = False,
    ) -> None:
        """If the rows are `prepared`, each already holds the start of its prompt."""
        self.session, self.watch = session, watch or meter_in_a_notebook()
        tokenizer, options, context = session.tokenizer, session.options, session.context
        self.rows = [
            Completion(prompt, tokenizer, options, sample, is_reply)
            for prompt in prompts
            for sample in range(options.num_samples)
        ]
        self.prompts = [last_tokens(prompt, context, tokenizer) for prompt in prompts]
        # A row that ends before the others writes over its own start, so only a lone row is reused.
        if not prepared and (len(self.rows) > 1 or not session.cached):
            session.cached = [[] for _ in self.rows]
        self.report = Report(session, self.rows, session.cached)
        self.report.is_chat = is_reply
        self.report.prompt_tokens_dropped = sum(max(0, len(x) - context) for x in prompts)

        self.finished = False
        self.prefilling = True
        self.burst = 1  # its length in steps. The first is the token that follows the prompt.
        self.unread: list[Tensor] = []  # the tokens of this burst, each (B, 1)
        self.planned = False  # whether this burst's positions and random numbers are ready
        stepper = session.runner.stepper
        self.earlier_warmup = stepper.warmup_seconds if session.tokens_read else 0.0
        self.waited, self.last_token = 0.0, time.monotonic()
        self.started = self.now()

    def now(self) -> float:
        """A clock that stands still during warm-up, and while --pace waits."""
        self.report.warmup_seconds = (
            self.session.runner.stepper.warmup_seconds - self.earlier_warmup
        )
        return clock(self.session.device) - self.report.warmup_seconds - self.waited

    def plan_burst(self) -> None:
        """Send the device what the next few steps need, unless that has been done."""
        if self.planned:
            return
        session, device = self.session, self.session.device
        self.live = [not row.finish_reason for row in self.rows]
        # A finished row idles at position 0, where it reads next to nothing.
        starts = [
            len(held) if live else 0 for held, live in zip(session.cached, self.live, strict=True)
        ]
        self.longest_start = max(starts)
        if not self.prefilling:
            self.burst = GPU_BURST if session.options.cache and device.type != "cpu" else 1
            for index, row in enumerate(self.rows):
                if self.live[index]:
                    self.burst = min(self.burst, row.remaining, session.make_room(index))
        steps = range(self.burst)
        positions = [
            [[start + step if live else 0] for start, live in zip(starts, self.live, strict=True)]
            for step in steps
        ]
        self.burst_positions = torch.tensor(positions, device=device)
        self.draws = torch.tensor(
            [[[row.draw()] for row in self.rows] for _ in steps], device=device
        )
        self.planned = True

    @property
    def positions(self) -> Tensor:
        """Of each row's newest token, (B, 1)."""
        self.plan_burst()
        return self.burst_positions[len(self.unread)]

    @property
    def longest(self) -> int:
        """The longest row's length, with its newest token."""
        self.plan_burst()
        return self.longest_start + len(self.unread) + 1

    def draw_random_numbers(self) -> Tensor:
        self.plan_burst()
        return self.draws[len(self.unread)]

    def append(self, tokens: Tensor) -> None:
        self.plan_burst()
        self.unread.append(tokens)
        if len(self.unread) == self.burst:
            self.read_burst()

    def read_burst(self) -> None:
        new: list[list[int]] = torch.cat(self.unread, dim=1).tolist()  # this waits for the device
        self.unread, self.planned = [], False
        report, session = self.report, self.session
        if self.prefilling:
            report.prefill_seconds = self.now() - self.started
            report.prefill_tokens = session.tokens_read
        else:
            report.decode_seconds = self.now() - self.started
            for held, row, ids, live in zip(session.cached, self.rows, new, self.live, strict=True):
                if live:  # the newest token has not been through the model yet
                    held += [row.tokens[-1], *ids[:-1]]
        report.paths = session.runner.paths_as_json()
        if session.evictor:
            report.gaps, report.cuts = session.evictor.gaps(), session.evictor.cuts
        for index, ids in enumerate(new):
            self.deliver(index, ids)
        self.finished = all(row.finish_reason for row in self.rows)
        if self.prefilling:
            self.prefilling, self.started = False, self.now()

    def deliver(self, index: int, ids: list[int]) -> None:
        row, first_live = self.rows[index], self.live.index(True) if any(self.live) else 0
        for token in ids:
            if row.finish_reason:
                break
            if index == first_live and self.session.options.pace:
                self.wait(1 / self.session.options.pace)
            text = row.add(token)
            if not self.prefilling:
                self.report.decode_tokens += 1
            if self.watch:
                self.watch(self.report, index, text)

    def wait(self, seconds: float) -> None:
        """Until this long after the last token."""
        start = time.monotonic()
        time.sleep(max(0.0, self.last_token + seconds - start))
        self.last_token = time.monotonic()
        self.waited += self.last_token - start

    def rows_at_the_limit(self) -> list[int]:
        """Those whose newest token has no room in the context. A burst ends where one fills it."""
        if self.unread:
            return []
        rows = enumerate(zip(self.rows, self.session.cached, strict=True))
        return [
            i
            for i, (row, held) in rows
            if len(held) == self.session.context and not row.finish_reason
        ]

    def keep_newer_half(self, row: int) -> list[int]:
        """What that row's cache should hold from now on."""
        session = self.session
        self.rows[row].context_restarts += 1
        whole = session.cached[row] + self.rows[row].tokens[-1:]
        return newer_half(whole, session.context, session.tokenizer)[:-1]
