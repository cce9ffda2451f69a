"""Which requests run in the next step. There are no tensors here either.

Requests start in order of arrival, and when the pool runs out the newest one is paused. The
oldest is therefore never held up for ever, and so, in turn, nor is any other.
"""

import heapq
from bisect import insort
from collections.abc import Iterator
from dataclasses import dataclass, field

from kvgpt.batch.blocks import BlockManager, Sequence
from kvgpt.common.prefix import common_prefix

HEADROOM = 4  # blocks kept free for each running sequence to grow into


@dataclass(order=True)
class Job:
    arrival: int
    sequences: list[Sequence] = field(compare=False)  # one, or one for each beam
    longest: int = field(compare=False)  # the most tokens that each can come to store
    width: int = field(compare=False, default=1)  # the most sequences that it can have

    @property
    def ready(self) -> bool:
        """All but the last token is stored. Decoding takes over from there."""
        return all(s.stored == len(s.tokens) - 1 for s in self.sequences)


class Scheduler:
    def __init__(self, blocks: BlockManager, max_rows: int, chunk: int, reserve: int = 0) -> None:
        """With `reserve`, each sequence takes room for that many tokens at once: no paging."""
        self.blocks, self.max_rows, self.chunk, self.reserve = blocks, max_rows, chunk, reserve
        self.waiting: list[Job] = []  # a heap
        self.running: list[Job] = []  # oldest first
        self.paused: set[int] = set()
        self.preemptions = 0

    def add(self, job: Job) -> None:
        heapq.heappush(self.waiting, job)

    def remove(self, job: Job) -> None:
        self.running.remove(job)
        for sequence in job.sequences:
            self.blocks.release(sequence)

    def prefills(self) -> Iterator[tuple[Sequence, int]]:
        """Yield (sequence, end): store its tokens up to `end` before asking for the next.

        At most `chunk` tokens a step, so that a long prompt cannot stall those that are decoding.
        """
        budget, unready = self.chunk, [job for job in self.running if not job.ready]
        while budget and (job := unready.pop(0) if unready else self._admit()):
            for sequence in job.sequences:
                end = min(len(sequence.tokens) - 1, sequence.stored + budget)
                if end > sequence.stored:
                    budget -= end - sequence.stored
                    yield sequence, end
                    self.blocks.mark_stored(sequence, end)

    def decodes(self) -> tuple[list[Job], list[tuple[int, int]]]:
        """The jobs that take a token now, and the blocks to copy before they do."""
        jobs, copies = [], []
        for job in self.running:  # pausing shortens this list from its far end
            if job.ready and (needed := self._make_room(job)) is not None:
                jobs.append(job)
                copies += needed
        return jobs, copies

    def _make_room(self, job: Job) -> list[tuple[int, int]] | None:
        copies = []
        for sequence in job.sequences:
            while self.blocks.must_take(sequence) and not self.blocks.free:
                newest = self.running[-1]
                self.remove(newest)  # its tokens are kept, and its cache is computed again later
                self.add(newest)
                self.paused.add(newest.arrival)
                self.preemptions += 1
                if newest is job:
                    return None
            copies += self.blocks.make_writable(sequence)
        return copies

    def _growth(self, job: Job) -> int:
        """The blocks that it may soon take. A newcomer that took them would only be paused."""
        blocks, length = self.blocks, len(job.sequences[0].tokens)
        soon = min(job.longest, length + HEADROOM * blocks.size)
        more = blocks.blocks_for(soon) - blocks.blocks_for(max(length, self.reserve))
        if blocks.window:  # past its window, it gives back a block for each that it takes
            more = min(more, max(1, blocks.blocks_for(blocks.window - length) + 1))
        return job.width * max(0, more)

    def _admit(self) -> Job | None:
        if not self.waiting:
            return None
        blocks, job = self.blocks, self.waiting[0]
        first, *others = job.sequences
        known = [] if self.reserve else blocks.known_prefix(first)
        common = [common_prefix(first.tokens[:-1], s.tokens) // blocks.size for s in others]
        length = max(len(first.tokens), self.reserve)
        needed = len(job.sequences) * blocks.blocks_for(length) - sum(common)
        needed -= sum(blocks.holders[block] > 0 for block in known)
        jobs = [*self.running, job]
        if self.running and (
            needed + sum(map(self._growth, jobs)) > len(blocks.free)
            or sum(j.width for j in jobs) > self.max_rows
        ):
            return None
        blocks.share(first, known, len(known) * blocks.size)
        blocks.grow(first, length)
        for sequence, count in zip(others, common, strict=True):  # beams, after a pause
            blocks.share(sequence, first.blocks[:count], count * blocks.size)
            blocks.grow(sequence, length)
        insort(self.running, heapq.heappop(self.waiting))
        self.paused.discard(job.arrival)
        return job
