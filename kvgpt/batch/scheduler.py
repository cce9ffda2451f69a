"""Which requests run in the next step. There are no tensors here either.

Requests start in order of arrival, and when the pool runs out the newest one is paused. The
oldest is therefore never held up for ever, and so, in turn, nor is any other.
"""

import heapq
import operator
from bisect import insort
from collections.abc import Iterator
from dataclasses import dataclass, field

from kvgpt.batch.blocks import BlockManager, Sequence
from kvgpt.cache.kinds import Kind
from kvgpt.cache.paged import Copy
from kvgpt.common.prefix import common_prefix

HEADROOM = 4  # blocks kept free for each running sequence to grow into
SHORTEST_SNAPSHOT = 16  # tokens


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
        # Rings and states are written over, so nobody can find a prefix in their blocks. Instead,
        # a copy is set aside at the point up to which the next request is the same.
        self.snapshot: Sequence | None = None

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
                budget -= end - sequence.stored
                if sequence.stored < (common := self._worth_a_snapshot(sequence)) <= end:
                    yield sequence, common
                    self.blocks.mark_stored(sequence, common)
                    self._take_snapshot(sequence)
                if sequence.stored < end:
                    yield sequence, end
                    self.blocks.mark_stored(sequence, end)

    def decodes(self) -> list[Job]:
        """The jobs that take a token now. Each has a slot of its own for it."""
        jobs, copies = [], []
        for job in self.running:  # pausing shortens this list from its far end
            if job.ready and (needed := self._make_room(job)) is not None:
                jobs.append(job)
                copies += needed
        self.blocks.copy(copies)
        return jobs

    def _make_room(self, job: Job) -> list[Copy] | None:
        copies = []
        for sequence in job.sequences:
            while not self.blocks.can_write(sequence):
                if self.snapshot:
                    self._drop_snapshot()
                    continue
                newest = self.running[-1]
                self.remove(newest)  # its tokens are kept, and its cache is computed again later
                self.add(newest)
                self.paused.add(newest.arrival)
                self.preemptions += 1
                if newest is job:
                    return None
            copies += self.blocks.make_writable(sequence)
        return copies

    def _worth_a_snapshot(self, sequence: Sequence) -> int:
        """How many of its tokens the next request begins with, if that is a good part of it."""
        if self.blocks.finds_prefixes or self.reserve or not self.waiting:
            return 0
        following = self.waiting[0].sequences[0].tokens
        common = min(common_prefix(sequence.tokens, following), len(following) - 1)
        common = min(common, len(sequence.tokens) - 1)
        return common if common >= max(SHORTEST_SNAPSHOT, len(following) // 4) else 0

    def _take_snapshot(self, sequence: Sequence) -> None:
        self._drop_snapshot()
        blocks, stored = self.blocks, sequence.stored
        if blocks.has_free(_less(blocks.blocks_for(stored), blocks.lasting(stored))):
            self.snapshot = Sequence(sequence.tokens[:stored])
            blocks.start_from(sequence, self.snapshot)

    def _drop_snapshot(self) -> None:
        if self.snapshot:
            self.blocks.release(self.snapshot)
        self.snapshot = None

    def _growth(self, job: Job, kind: Kind) -> int:
        """The blocks that it may soon take. A newcomer that took them would only be paused."""
        length = len(job.sequences[0].tokens)
        soon = min(job.longest, length + HEADROOM * kind.block_size)
        more = kind.blocks_for(soon) - kind.blocks_for(max(length, self.reserve))
        return job.width * max(0, more)

    def _fits(self, job: Job, needed: list[int]) -> bool:
        """Beside those that are running."""
        jobs = [*self.running, job]
        if sum(each.width for each in jobs) > self.max_rows:
            return False
        growth = [sum(self._growth(each, kind) for each in jobs) for kind in self.blocks.kinds]
        return self.blocks.has_free(list(map(operator.add, needed, growth)))

    def _admit(self) -> Job | None:
        if not self.waiting:
            self._drop_snapshot()
            return None
        job = self.waiting[0]
        length = max(len(job.sequences[0].tokens), self.reserve)
        needed = [len(job.sequences) * count for count in self.blocks.blocks_for(length)]
        start = self._start_in_blocks if self.blocks.finds_prefixes else self._start_from_snapshot
        if not start(job, length, needed):
            return None
        insort(self.running, heapq.heappop(self.waiting))
        self.paused.discard(job.arrival)
        return job

    def _start_in_blocks(self, job: Job, length: int, needed: list[int]) -> bool:
        """If it fits, give it its blocks, beginning with any that hold its start already."""
        blocks, size = self.blocks, self.blocks.kinds[0].block_size
        first, *others = job.sequences
        known = [] if self.reserve else blocks.known_prefix(first)
        common = [common_prefix(first.tokens[:-1], s.tokens) // size for s in others]
        spared = sum(common) + sum(blocks.each[0].holders[block] > 0 for block in known)
        if self.running and not self._fits(job, _less(needed, [spared])):
            return False
        blocks.share(first, [known], len(known) * size)
        blocks.grow(first, length)
        for sequence, count in zip(others, common, strict=True):  # beams, after a pause
            blocks.share(sequence, [first.tables[0][:count]], count * size)
            blocks.grow(sequence, length)
        return True

    def _start_from_snapshot(self, job: Job, length: int, needed: list[int]) -> bool:
        """Likewise, beginning with the snapshot if that is of its start."""
        blocks = self.blocks
        if self.snapshot:
            prefix = self.snapshot.tokens
            spared = [len(job.sequences) * count for count in blocks.lasting(len(prefix))]
            begins_so = all(s.tokens[:-1][: len(prefix)] == prefix for s in job.sequences)
            if begins_so and (self.running or blocks.has_free(_less(needed, spared))):
                needed = _less(needed, spared)
            else:
                self._drop_snapshot()
        if self.running and not self._fits(job, needed):
            return False
        for sequence in job.sequences:
            if self.snapshot:
                blocks.start_from(self.snapshot, sequence)
            else:
                blocks.share(sequence, [[] for _ in blocks.kinds], 0)
            blocks.grow(sequence, length)
        return True


def _less(counts: list[int], spared: list[int]) -> list[int]:
    return list(map(operator.sub, counts, spared))
