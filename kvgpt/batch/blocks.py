"""Who holds which block of the pool. There are no tensors here: a block is just a number.

A sequence's cache is a list of small blocks from anywhere in the pool, so it takes memory as it
grows, and sequences that begin alike can point at the same blocks. Each kind of layer has its own
blocks, so a list of counts here has one for each kind.
"""

import hashlib
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field

from kvgpt.cache.kinds import Kind
from kvgpt.cache.paged import Copy


@dataclass(eq=False)
class Sequence:
    tokens: list[int]
    tables: list[list[int]] = field(default_factory=list)  # its blocks of each kind
    stored: int = 0  # how many of its tokens are in the cache
    hashes: list[bytes] = field(default_factory=list)  # of its full blocks


class Blocks:
    """Those of one kind."""

    def __init__(self, kind: Kind, count: int) -> None:
        self.kind, self.count = kind, count
        self.holders = [0] * count
        # Longest unused first. A free block keeps its contents until it is taken again.
        self.free: OrderedDict[int, None] = OrderedDict.fromkeys(range(count))
        self.by_hash: dict[bytes, int] = {}
        self.hash_of: dict[int, bytes] = {}

    def take(self) -> int:
        block, _ = self.free.popitem(last=False)
        if block in self.hash_of:
            del self.by_hash[self.hash_of.pop(block)]
        self.holders[block] = 1
        return block

    def hold(self, block: int) -> None:
        self.holders[block] += 1
        self.free.pop(block, None)

    def let_go(self, block: int) -> None:
        self.holders[block] -= 1
        if not self.holders[block]:
            self.free[block] = None

    def must_take(self, table: list[int], position: int) -> bool:
        """Whether this token needs a free block: there is none for it, or only a shared one."""
        index = self.kind.block_of(position)
        return index == len(table) or self.holders[table[index]] > 1


def never_overwritten(kinds: list[Kind]) -> bool:
    """Only then does a full block stand for the text up to it. A ring or a state moves on."""
    return [kind.capacity for kind in kinds] == [0]


class BlockManager:
    def __init__(
        self, kinds: list[Kind], counts: list[int], copy: Callable[[list[Copy]], None]
    ) -> None:
        """`copy` copies the contents of blocks."""
        self.kinds, self.copy = kinds, copy
        self.each = [Blocks(kind, count) for kind, count in zip(kinds, counts, strict=True)]
        self.finds_prefixes = never_overwritten(kinds)

    def blocks_for(self, tokens: int) -> list[int]:
        return [kind.blocks_for(tokens) for kind in self.kinds]

    def has_free(self, needed: list[int]) -> bool:
        return all(count <= len(x.free) for count, x in zip(needed, self.each, strict=True))

    def block_hash(self, sequence: Sequence, index: int) -> bytes:
        """Keys and values depend on all that came before, so a block's hash does too."""
        hashes, size = sequence.hashes, self.kinds[0].block_size
        while len(hashes) <= index:
            tokens = sequence.tokens[len(hashes) * size : (len(hashes) + 1) * size]
            hashes.append(hashlib.sha256(repr((hashes[-1:], tokens)).encode()).digest())
        return hashes[index]

    def known_prefix(self, sequence: Sequence) -> list[int]:
        """Blocks that already hold its start. Its last token must still run, to give logits."""
        found = []
        for index in range((len(sequence.tokens) - 1) // self.kinds[0].block_size):
            if (block := self.each[0].by_hash.get(self.block_hash(sequence, index))) is None:
                break
            found.append(block)
        return found

    def share(self, sequence: Sequence, tables: list[list[int]], stored: int) -> None:
        sequence.tables, sequence.stored = [list(table) for table in tables], stored
        for blocks, table in zip(self.each, tables, strict=True):
            for block in table:
                blocks.hold(block)

    def fork(self, parent: Sequence) -> Sequence:
        child = Sequence(list(parent.tokens), hashes=list(parent.hashes))
        self.share(child, parent.tables, parent.stored)
        return child

    def lasting(self, stored: int) -> list[int]:
        """How many of the blocks that hold this many tokens will never be written again."""
        return [0 if kind.capacity else stored // kind.block_size for kind in self.kinds]

    def start_from(self, source: Sequence, sequence: Sequence) -> None:
        """Give it what `source` has stored: the blocks that last, and copies of the others."""
        lasting = zip(source.tables, self.lasting(source.stored), strict=True)
        self.share(sequence, [table[:count] for table, count in lasting], source.stored)
        self.grow(sequence, source.stored)
        self.copy([
            (number, theirs, ours)
            for number, pair in enumerate(zip(source.tables, sequence.tables, strict=True))
            for theirs, ours in zip(*pair, strict=False)
            if theirs != ours
        ])  # fmt: skip

    def grow(self, sequence: Sequence, tokens: int) -> None:
        for blocks, table in zip(self.each, sequence.tables, strict=True):
            while len(table) < blocks.kind.blocks_for(tokens):
                table.append(blocks.take())

    def can_write(self, sequence: Sequence) -> bool:
        """Whether there are the free blocks that its next token needs."""
        pairs = zip(self.each, sequence.tables, strict=True)
        return all(x.free or not x.must_take(table, sequence.stored) for x, table in pairs)

    def make_writable(self, sequence: Sequence) -> list[Copy]:
        """Give its next token a slot of its own. Returns the blocks to copy first."""
        self.grow(sequence, sequence.stored + 1)
        copies = []
        for number, (blocks, table) in enumerate(zip(self.each, sequence.tables, strict=True)):
            if blocks.must_take(table, sequence.stored):  # copy on write
                index = blocks.kind.block_of(sequence.stored)
                source, table[index] = table[index], blocks.take()
                blocks.let_go(source)
                copies.append((number, source, table[index]))
        return copies

    def mark_stored(self, sequence: Sequence, stored: int) -> None:
        """Its tokens up to `stored` are written, so others can now find its full blocks."""
        if self.finds_prefixes:
            blocks, size = self.each[0], self.kinds[0].block_size
            for index in range(sequence.stored // size, stored // size):
                key, block = self.block_hash(sequence, index), sequence.tables[0][index]
                if key not in blocks.by_hash:
                    blocks.by_hash[key], blocks.hash_of[block] = block, key
        sequence.stored = stored

    def release(self, sequence: Sequence) -> None:
        for blocks, table in zip(self.each, sequence.tables, strict=True):
            for block in reversed(table):  # so that a prefix outlasts what follows it
                blocks.let_go(block)
        sequence.tables, sequence.stored = [], 0
