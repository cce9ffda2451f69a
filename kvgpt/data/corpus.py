"""Tokenise text once into a memory-mapped file, split it, and cut it into batches."""

import itertools
import json
import os
import zlib
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import asdict, dataclass, fields
from functools import lru_cache
from pathlib import Path
from typing import IO, Any

import numpy as np
from filelock import FileLock

from kvgpt.common.console import note, progress
from kvgpt.common.errors import UserError
from kvgpt.common.files import atomic, cache_dir, digest, write_json
from kvgpt.common.limits import usable_cores
from kvgpt.common.units import counted
from kvgpt.data.chats import Chat
from kvgpt.data.documents import Document, read_documents, stamp
from kvgpt.data.housekeeping import trim_cache
from kvgpt.data.replies import PADDING, chat_encoder, is_scored, plain
from kvgpt.data.sources import find_sources
from kvgpt.options import Data
from kvgpt.tokens.pieces import Piece
from kvgpt.tokens.tokenizer import Ids, Tokenizer

BATCH_CHARACTERS = 500_000  # handed to one tokenising thread
FEWEST_TO_HOLD_OUT = 200  # chats. Of fewer, each one is likely meant to be learned.
CACHE_VERSION = 4


@dataclass(frozen=True)
class Split:
    """Some stretches of the token file, read as if they stood end to end."""

    tokens: Ids
    starts: Ids
    offsets: Ids  # where each stretch begins in the joined text, and then the joined length
    chats: bool = False  # each stretch is one, marked as in replies.py

    @classmethod
    def of(cls, tokens: Ids, starts: Any, ends: Any, chats: bool = False) -> "Split":
        offsets = np.r_[0, np.cumsum(np.subtract(ends, starts))]
        return cls(tokens, np.asarray(starts), offsets, chats)

    @property
    def lengths(self) -> Ids:
        return np.diff(self.offsets)

    def __len__(self) -> int:
        return int(self.offsets[-1])

    def windows(self, starts: Any, length: int, opening: Sequence[int] = ()) -> Ids:
        """A model that expects a begin-of-text token gets that `opening` in place of the first."""
        at = np.asarray(starts)[:, None] + np.arange(length)
        stretch = np.searchsorted(self.offsets, at, side="right") - 1
        rows = np.array(self.tokens[self.starts[stretch] + at - self.offsets[stretch]], np.int64)
        rows[:, : len(opening)] = opening[:length]
        return plain(rows) if self.chats else rows

    def chat_rows(self, which: Any) -> Ids:
        """These chats, one to a row, padded to the longest."""
        starts, lengths = self.starts[which], self.offsets[1:][which] - self.offsets[which]
        rows = np.full((len(starts), lengths.max()), PADDING, np.int64)
        for row, start, length in zip(rows, starts, lengths, strict=True):
            row[:length] = self.tokens[start : start + length]
        return rows

    def chats_within(self, context: int) -> "Split":
        """A longer chat loses its end. If that leaves it no reply, it is left out."""
        lengths = np.minimum(self.lengths, context + 1)
        too_long = np.flatnonzero(self.lengths > lengths)
        kept = np.ones(len(lengths), bool)
        for index in too_long:
            start = self.starts[index]
            kept[index] = is_scored(self.tokens[start + 1 : start + context + 1]).any()
        longest = f"the longest chat has {self.lengths.max():,} tokens"
        if not kept.any():
            raise UserError(f"no reply begins within the context of {context:,}, and {longest}")
        if len(too_long):
            note(
                f"cut {counted(len(too_long), 'chat')} to the context of {context:,}, and left out "
                f"{int((~kept).sum()):,} of them whose reply begins after it: {longest}"
            )
        return Split.of(self.tokens, self.starts[kept], (self.starts + lengths)[kept], chats=True)


@dataclass(frozen=True)
class Corpus:
    tokens: Ids
    starts: Ids  # of the documents
    checksum: int
    chats: bool = False

    @property
    def ends(self) -> Ids:
        return np.append(self.starts[1:], len(self.tokens))

    def whole(self) -> Split:
        if self.chats:
            return Split.of(self.tokens, self.starts, self.ends, chats=True)
        return Split.of(self.tokens, [0], [len(self.tokens)])

    def split(self) -> tuple[Split, Split]:
        """Training text and validation text, which is about a tenth.

        A document above 1% of the corpus gives its last tenth. Of the others, every tenth is
        held out whole. So no one file decides the validation loss.
        """
        if self.chats:
            return hold_out_chats(self.whole())
        starts, ends = self.starts, self.ends
        long = (ends - starts) * 100 > len(self.tokens)
        held_out = np.cumsum(~long) % 10 == 5
        cuts = np.where(long, ends - (ends - starts) // 10, np.where(held_out, starts, ends))
        return Split.of(self.tokens, starts, cuts), Split.of(self.tokens, cuts, ends)


def hold_out_chats(chats: Split) -> tuple[Split, Split]:
    """Every tenth is held out. A few chats are all trained on, and serve for validation too."""
    if len(chats.starts) < FEWEST_TO_HOLD_OUT:
        return chats, chats
    held_out, ends = np.arange(len(chats.starts)) % 10 == 5, chats.starts + chats.lengths
    train, val = (
        Split.of(chats.tokens, chats.starts[which], ends[which], chats=True)
        for which in (~held_out, held_out)
    )
    return train, val


def training_batch(
    text: Split, step: int, rows: int, context: int, seed: int, opening: Sequence[int] = ()
) -> Ids:
    """(rows, context + 1) tokens. Each epoch visits the text once, cut and shuffled afresh.

    The batch depends on nothing but these arguments, so a resumed run has no data state to
    restore, and any number of processes can share one batch.
    """
    if text.chats:
        places = (divmod(i, len(text.starts)) for i in range(step * rows, (step + 1) * rows))
        return text.chat_rows([_shuffled(len(text.starts), seed, epoch)[i] for epoch, i in places])
    per_epoch = max(1, (len(text) - 1) // context - 1)
    starts = []
    for index in range(step * rows, (step + 1) * rows):
        epoch, place = divmod(index, per_epoch)
        starts.append(_epoch(len(text), per_epoch, context, seed, epoch)[place])
    return text.windows(starts, context + 1, opening)


@lru_cache(maxsize=2)
def _shuffled(count: int, seed: int, epoch: int) -> Ids:
    return np.random.default_rng([seed, epoch]).permutation(count)


@lru_cache(maxsize=2)
def _epoch(length: int, windows: int, context: int, seed: int, epoch: int) -> Ids:
    random = np.random.default_rng([seed, epoch])
    return random.permutation(windows) * context + random.integers(length - windows * context)


def prepare(data: Data, tokenizer: Tokenizer) -> Corpus:
    """Tokenise `data`, or reuse the last result if no input has changed since."""
    sources = find_sources(data)
    if data.max_tokens is None and any(not Path(source).exists() for source in sources):
        raise UserError("a Hub dataset can be larger than your disk: give --max-tokens")
    settings = [getattr(data, item.name) for item in fields(Data) if item.name != "data"]
    where = [os.path.abspath(item) for item in data.data] or sources  # noqa: PTH100
    folder = cache_dir() / "tokens" / digest([where, settings, asdict(tokenizer)])
    inputs = digest([CACHE_VERSION, [stamp(source) for source in sources]])
    folder.mkdir(parents=True, exist_ok=True)
    os.utime(folder)  # which marks it as used
    index, token_file, start_file = (folder / name for name in ("index.json", "tokens", "starts"))
    with FileLock(folder / "lock"):
        saved = json.loads(index.read_bytes()) if index.exists() else {}
        sizes = [path.stat().st_size for path in (token_file, start_file) if path.exists()]
        if (saved.get("inputs"), saved.get("sizes")) != (inputs, sizes):
            index.unlink(missing_ok=True)
            in_use = [folder, *map(Path, sources)]
            trim_cache(in_use)
            with (
                atomic(token_file) as a, a.open("wb") as tokens,
                atomic(start_file) as b, b.open("wb") as starts,
            ):  # fmt: skip
                size = sum(s.stat().st_size for s in sources if isinstance(s, Path))
                documents = read_documents(sources, data, tokenizer)
                found = _write(documents, size, tokenizer, data, tokens, starts)
            sizes = [path.stat().st_size for path in (token_file, start_file)]
            write_json(index, saved := {"inputs": inputs, "sizes": sizes} | found)
            trim_cache(in_use)
        ids = np.memmap(token_file, _dtype(tokenizer, saved["chats"]), mode="r")
        return Corpus(ids, np.fromfile(start_file, np.int64), saved["checksum"], saved["chats"])


def _dtype(tokenizer: Tokenizer, chats: bool) -> Any:
    return np.int32 if chats else np.uint16 if tokenizer.vocab_size <= 2**16 else np.uint32


def piece_batches(
    documents: Iterable[Document], tokenizer: Tokenizer
) -> Iterator[list[tuple[Piece, bool]]]:
    """Pieces of text, each with whether it begins a document."""
    batch, size = [], 0
    for document in documents:
        for index, piece in enumerate(tokenizer.cut(document)):
            batch.append((piece, index == 0))
            if (size := size + len(piece.text)) >= BATCH_CHARACTERS:
                yield batch
                batch, size = [], 0
    if batch:
        yield batch


def _encoded_chats(chats: Iterable[Any], tokenizer: Tokenizer, special_tokens: bool | None) -> Any:
    encode = chat_encoder(tokenizer, special_tokens)
    answered, unanswered = 0, []
    for chat in chats:
        if not chat.has_a_reply:
            unanswered.append(chat.name)
            continue
        answered += 1
        yield encode(chat).astype(_dtype(tokenizer, chats=True)), [0], sum(map(len, chat))
    if not answered:
        raise UserError(f"no chat has a reply to learn from, beginning with {unanswered[0]}")
    if unanswered:
        note(f"left out {counted(len(unanswered), 'chat')} with no reply, such as {unanswered[0]}")


def _encoded(
    documents: Iterable[Document], tokenizer: Tokenizer, special_tokens: bool | None
) -> Any:
    """(tokens, document starts, characters) for each batch in order, with few in memory."""
    dtype = _dtype(tokenizer, chats=False)
    tokenizer = tokenizer.with_special_tokens if special_tokens else tokenizer
    separator = np.array([tokenizer.eos_ids[0], *tokenizer.prefix], dtype)

    def encode(batch: list[tuple[Piece, bool]]) -> tuple[Ids, list[int], int]:
        parts: list[Ids] = []
        starts, length, pieces = [], 0, [piece for piece, _ in batch]
        for (_, first), ids in zip(batch, tokenizer.encode_pieces(pieces), strict=True):
            if first:
                starts.append(length)
                parts.append(separator)
                if special_tokens and ids[: len(tokenizer.prefix)].tolist() == tokenizer.prefix:
                    ids = ids[len(tokenizer.prefix) :]  # the text has brought its own
            parts.append(ids)
            length += len(ids) + first * len(separator)
        characters = sum(len(piece.text) for piece in pieces)
        return np.concatenate(parts, dtype=dtype, casting="unsafe"), starts, characters

    threads = min(usable_cores(), 16)
    with ThreadPoolExecutor(threads) as pool:
        waiting: deque[Future[tuple[Ids, list[int], int]]] = deque()
        for batch in piece_batches(documents, tokenizer):
            waiting.append(pool.submit(encode, batch))
            if len(waiting) > 2 * threads:
                yield waiting.popleft().result()
        yield from (future.result() for future in waiting)


def _write(
    documents: Iterator[Document], size: int, tokenizer: Tokenizer, data: Data,
    token_file: IO[bytes], start_file: IO[bytes],
) -> dict[str, Any]:  # fmt: skip
    first = next(documents, [])
    chats, limit = isinstance(first, Chat), data.max_tokens
    encoded = _encoded_chats if chats else _encoded
    count = checksum = 0
    with (
        progress("tokenising", size or None) as advance,
        closing(
            encoded(itertools.chain([first], documents), tokenizer, data.special_tokens)
        ) as batches,
    ):
        for ids, starts, characters in batches:
            if not count and tokenizer.prefix and not chats:  # the first text follows no other
                ids, starts = ids[1:], [max(0, start - 1) for start in starts]
            ids = ids[: limit - count] if limit and not chats else ids  # a chat stays whole
            start_file.write(np.array([count + s for s in starts if s < len(ids)], np.int64).data)
            token_file.write(ids.data)
            count, checksum = count + len(ids), zlib.crc32(ids.data, checksum)
            advance(characters, f"{count:,} tokens")
            if limit and count >= limit:
                break
    if count < 2:
        raise UserError("the data holds no text")
    return {"checksum": checksum, "chats": chats}
