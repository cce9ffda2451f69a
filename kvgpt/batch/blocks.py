"""Who holds which block of the pool. There are no tensors here: a block is just a number.

A sequence's cache is a list of small blocks from anywhere in the pool, so it takes memory as it
grows, and sequences that begin alike can point at the same blocks.
"""

import hashlib
from collections import OrderedDict
from dataclasses import dataclass, field


@dataclass(eq=False)
class Sequence:
    tokens: list[int]
    blocks: list[int] = field(default_factory=list)  # the block table
    stored: int = 0  # how many of its tokens are in the cache
    hashes: list[bytes] = field(default_factory=list)  # of its full blocks
    dropped: int = 0  # its first blocks that have left the window, and are no longer its own

    @property
    def held(self) -> list[int]:
        return self.blocks[self.dropped :]


class BlockManager:
    def __init__(self, count: int, size: int, window: int = 0) -> None:
        """`window` is how far back the model can look at all; 0 is no limit."""
        self.count, self.size, self.window = count, size, window
        self.holders = [0] * count
        # Longest unused first. A free block keeps its contents until it is taken again.
        self.free: OrderedDict[int, None] = OrderedDict.fromkeys(range(count))
        self.by_hash: dict[bytes, int] = {}
        self.hash_of: dict[int, bytes] = {}

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.size)

    def block_hash(self, sequence: Sequence, index: int) -> bytes:
        """Keys and values depend on all that came before, so a block's hash does too."""
        hashes = sequence.hashes
        while len(hashes) <= index:
            tokens = sequence.tokens[len(hashes) * self.size : (len(hashes) + 1) * self.size]
            hashes.append(hashlib.sha256(repr((hashes[-1:], tokens)).encode()).digest())
        return hashes[index]

    def known_prefix(self, sequence: Sequence) -> list[int]:
        """Blocks that already hold its start. Its last token must still run, to give logits."""
        found = []
        for index in range((len(sequence.tokens) - 1) // self.size):
            if (block := self.by_hash.get(self.block_hash(sequence, index))) is None:
                break
            found.append(block)
        return found

    def share(self, sequence: Sequence, blocks: list[int], stored: int) -> None:
        sequence.blocks, sequence.stored = list(blocks), stored
        for block in sequence.held:
            self.holders[block] += 1
            self.free.pop(block, None)

    def fork(self, parent: Sequence) -> Sequence:
        child = Sequence(list(parent.tokens), hashes=list(parent.hashes), dropped=parent.dropped)
        self.share(child, parent.blocks, parent.stored)
        return child

    def grow(self, sequence: Sequence, tokens: int) -> None:
        while len(sequence.blocks) < self.blocks_for(tokens):
            sequence.blocks.append(self._take())

    def must_take(self, sequence: Sequence) -> bool:
        """Whether its next token needs a free block: there is none for it, or only a shared one."""
        index = sequence.stored // self.size
        return index == len(sequence.blocks) or self.holders[sequence.blocks[index]] > 1

    def make_writable(self, sequence: Sequence) -> list[tuple[int, int]]:
        """Give its next token a slot of its own. Returns the (source, target) to copy, if any."""
        self.grow(sequence, sequence.stored + 1)
        if not self.must_take(sequence):
            return []
        index = sequence.stored // self.size
        source, sequence.blocks[index] = sequence.blocks[index], self._take()  # copy on write
        self.holders[source] -= 1
        return [(source, sequence.blocks[index])]

    def mark_stored(self, sequence: Sequence, stored: int) -> None:
        """Its tokens up to `stored` are written, so others can now find its full blocks."""
        for index in range(sequence.stored // self.size, stored // self.size):
            key, block = self.block_hash(sequence, index), sequence.blocks[index]
            if key not in self.by_hash:
                self.by_hash[key], self.hash_of[block] = block, key
        sequence.stored = stored
        while self.window and (sequence.dropped + 1) * self.size <= stored + 1 - self.window:
            self._let_go(sequence.blocks[sequence.dropped])  # the mask hides it from now on
            sequence.dropped += 1

    def release(self, sequence: Sequence) -> None:
        for block in reversed(sequence.held):  # so that a prefix outlasts what follows it
            self._let_go(block)
        sequence.blocks, sequence.stored, sequence.dropped = [], 0, 0

    def _let_go(self, block: int) -> None:
        self.holders[block] -= 1
        if not self.holders[block]:
            self.free[block] = None

    def _take(self) -> int:
        block, _ = self.free.popitem(last=False)
        if block in self.hash_of:
            del self.by_hash[self.hash_of.pop(block)]
        self.holders[block] = 1
        return block
