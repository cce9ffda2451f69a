"""Text to token ids and back: raw bytes, a tiktoken encoding, or a Hugging Face tokenizer.

One rule holds for all three: text is only ever text. `<|endoftext|>` in a file or a prompt is
spelled out like any other characters. Only `with_special_tokens` reads it as the special token.
"""

import base64
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from kvgpt.common.errors import UserError
from kvgpt.tokens.pieces import Piece, pieces

Ids = NDArray[np.integer[Any]]
Message = dict[str, Any]  # a role and its content, and perhaps more, such as tool calls
END_OF_TEXT = "<|endoftext|>"
BROKEN = "\ufffd"  # what part of a character decodes to
# Characters with no place to cut between tokens. tiktoken crashes on far longer runs of spaces.
LONGEST_PIECE = {"bytes": 0, "tiktoken": 2**16, "huggingface": 2**22}


def byte_alphabet() -> dict[str, int]:
    """The printable character that byte-level BPE files write for each byte."""
    plain = [b for b in range(256) if chr(b).isprintable() and b != ord(" ")]
    moved = [b for b in range(256) if b not in plain]
    return {chr(b): b for b in plain} | {chr(256 + i): b for i, b in enumerate(moved)}


@dataclass(frozen=True)
class Tokenizer:
    """These fields are what a checkpoint stores, so it never needs a download to open."""

    kind: Literal["bytes", "tiktoken", "huggingface"] = "bytes"
    spec: str = field(default="", repr=False)  # JSON: tiktoken's tables, or a tokenizer.json
    eos_ids: tuple[int, ...] = (256,)  # each ends generation; the first separates documents
    chat_template: str | None = field(default=None, repr=False)
    special_names: dict[str, str] = field(default_factory=dict)  # such as bos_token, for templates
    # A published model's generation_config.json, which is kept for `export`.
    generation: dict[str, Any] = field(default_factory=dict, compare=False)

    def __getstate__(self) -> dict[str, Any]:
        """A copy builds its own backend, because a copied one would read text as special tokens."""
        return {stored.name: getattr(self, stored.name) for stored in fields(self)}

    def has_the_ids_of(self, other: "Tokenizer") -> bool:
        """Whether each id means the same in both. They may still cut a text differently."""
        if not self.kind == other.kind == "huggingface":
            return (self.kind, self.spec, self.eos_ids) == (other.kind, other.spec, other.eos_ids)
        ours, theirs = self.backend.get_vocab().items(), other.backend.get_vocab().items()
        return bool(ours <= theirs or theirs <= ours)

    @cached_property
    def backend(self) -> Any:
        if self.kind == "tiktoken":
            import tiktoken

            spec = json.loads(self.spec)
            ranks = {base64.b64decode(token): rank for token, rank in spec["ranks"].items()}
            special = {END_OF_TEXT: self.eos_ids[0]}
            return tiktoken.Encoding(
                spec["name"], pat_str=spec["pattern"], mergeable_ranks=ranks, special_tokens=special
            )
        return self.new_backend()

    def new_backend(self) -> Any:
        import tokenizers

        try:
            backend = tokenizers.Tokenizer.from_str(self.spec)
        except Exception as error:  # the library raises nothing narrower
            raise UserError(f"the model's tokenizer.json is damaged: {error}") from None
        return _for_plain_text(backend)

    def use_backend(self, backend: Any) -> None:
        """One that was built from `spec`, which then need not be parsed again."""
        vars(self)["backend"] = _for_plain_text(backend)

    @cached_property
    def as_huggingface(self) -> "Tokenizer":
        """The same tokenizer, as a tokenizer.json."""
        if self.kind == "huggingface":
            return self
        ranks, pattern = {bytes([b]): b for b in range(256)}, ""
        if self.kind == "tiktoken":
            ranks = self.backend._mergeable_ranks
            # There `{1,3}+` is possessive; in tokenizers' dialect it would repeat. `$` differs too.
            pattern = self.backend._pat_str.replace("}+", "}").replace("$", r"\z")
        letters = {byte: letter for letter, byte in byte_alphabet().items()}
        vocab = {"".join(letters[b] for b in token): rank for token, rank in ranks.items()}
        backend = byte_level_bpe(vocab | {END_OF_TEXT: self.eos_ids[0]}, merges_of(vocab), pattern)
        backend.add_special_tokens([END_OF_TEXT])
        return replace(self, kind="huggingface", spec=backend.to_str())

    @cached_property
    def with_special_tokens(self) -> "Tokenizer":
        """A tokenizer that reads a special token's name as that token."""
        return _ReadingSpecialTokens(**self.as_huggingface.__getstate__())

    @cached_property
    def chat_markers(self) -> list[str]:
        """The names of the special tokens that the chat template writes."""
        template = self.chat_template or ""
        by_variable = {name for key, name in self.special_names.items() if key in template}
        return [x for x in self.special_tokens.values() if x in template or x in by_variable]

    def require_no_markers(self, text: str, name: str) -> None:
        """Someone may have applied the template, or may only be quoting it."""
        if marker := next((x for x in self.chat_markers if x in text), None):
            raise UserError(
                f"{name} holds {marker}, which is one of this model's chat markers. Add "
                "--special-tokens to read it as that token, or --no-special-tokens to keep it as "
                "text"
            )

    @cached_property
    def valid_ids(self) -> Ids:
        if self.kind == "bytes":
            return np.arange(257)
        if self.kind == "tiktoken":
            return np.array([*self.backend._mergeable_ranks.values(), *self.eos_ids])
        return np.array(list(self.backend.get_vocab().values()))

    @property
    def vocab_size(self) -> int:
        return int(self.valid_ids.max()) + 1

    @cached_property
    def prefix(self) -> list[int]:
        """What this tokenizer puts before every text, such as Llama's begin-of-text token."""
        if self.kind != "huggingface":
            return []
        encoding = self.backend.encode("a")
        added = encoding.special_tokens_mask
        return list(encoding.ids[: added.index(0)]) if 0 in added else []

    @property
    def start(self) -> list[int]:
        """What stands before a document, and so what an empty prompt means."""
        return self.prefix or [self.eos_ids[0]]

    @cached_property
    def special_tokens(self) -> dict[int, str]:
        """The tokens that have a name, and no text."""
        if self.kind != "huggingface":
            return {self.eos_ids[0]: END_OF_TEXT}
        added = self.backend.get_added_tokens_decoder()
        return {token_id: token.content for token_id, token in added.items() if token.special}

    def opening(self, tokens: list[int]) -> list[int]:
        """The begin-of-text token that these start with, which must outlast any cut."""
        opening = self.prefix
        if not opening and "bos_token" in (self.chat_template or ""):  # only chats have one
            name = self.special_names.get("bos_token")
            opening = [i for i, other in self.special_tokens.items() if other == name]
        return opening if tokens[: len(opening)] == opening else []

    @cached_property
    def _spellings(self) -> dict[int, list[int]]:
        """BPE builds no special token out of text. A Unigram model may simply look one up."""
        model = self.backend.model
        if type(model).__name__ != "Unigram":
            return {}
        unknown = self.special_names.get("unk_token")
        return {
            token_id: [token.id for letter in name for token in model.tokenize(letter)]
            for token_id, name in self.special_tokens.items()
            if name != unknown
        }

    def spelled_out(self, ids: list[int]) -> list[int]:
        """The ids of some text, with letters in place of any special token among them."""
        if not self._spellings:
            return ids
        return [part for token in ids for part in self._spellings.get(token, [token])]

    def cut(self, chunks: Iterable[str]) -> Iterator[Piece]:
        """One text, in pieces for `encode_pieces`."""

        def encode(text: str) -> list[int]:
            return list(self.encode_pieces([Piece(text)])[0].tolist())

        return pieces(chunks, None if self.kind == "bytes" else encode, LONGEST_PIECE[self.kind])

    def encode_pieces(self, parts: list[Piece]) -> list[Ids]:
        texts = [part.text for part in parts]
        if self.kind == "bytes":
            return [np.frombuffer(text.encode(), np.uint8) for text in texts]
        if self.kind == "tiktoken":
            found = [self.backend.encode_to_numpy(text, disallowed_special=()) for text in texts]
        else:
            encodings = self.backend.encode_batch_fast(texts, add_special_tokens=False)
            found = [np.array(self.spelled_out(encoding.ids), np.uint32) for encoding in encodings]
        return [ids[part.lead_in :] for part, ids in zip(parts, found, strict=True)]

    def encode(self, text: str) -> list[int]:
        require_unicode(text, "the text")
        return [i for ids in self.encode_pieces(list(self.cut([text]))) for i in ids.tolist()]

    def encode_prompt(self, text: str, special_tokens: bool | None = False) -> list[int]:
        """`special_tokens` is the flag of that name: None refuses a text with a chat marker."""
        if special_tokens is None:
            self.require_no_markers(text, "the prompt")
        ids = (self.with_special_tokens if special_tokens else self).encode(text)
        if special_tokens and self.opening(ids):  # the text has brought its own
            return ids
        return self.prefix + ids or self.start

    def decode(self, ids: Sequence[int]) -> str:
        """Special tokens have no text, and a broken character becomes U+FFFD."""
        if self.kind == "huggingface":
            return str(self.backend.decode(ids))
        return self.as_bytes(ids).decode(errors="replace")

    @cached_property
    def plain_word(self) -> list[int]:
        return self.encode("a")

    def decode_midway(self, ids: Sequence[int]) -> str:
        """As they read inside a text. At its start, some tokenizers would drop a space."""
        return self.decode([*self.plain_word, *ids])[len(self.decode(self.plain_word)) :]

    def as_bytes(self, ids: Sequence[int]) -> bytes:
        """For the kinds whose every token is some bytes."""
        ids = [i for i in ids if i != self.eos_ids[0]]
        return bytes(ids if self.kind == "bytes" else self.backend.decode_bytes(ids))

    def bytes_of(self, tokens: Ids) -> int:
        ids, counts = np.unique(tokens, return_counts=True)
        return int(np.dot([self._size(token) for token in ids.tolist()], counts))

    def count_bytes(self, windows: Ids) -> int:
        """The UTF-8 bytes of all but each row's first token. A token may be part of a letter."""
        total = self.bytes_of(windows[:, 1:])
        if added := sum(map(self._size, self.plain_word)) - 1:  # a space before each document
            firsts = windows[:, 1:][windows[:, :-1] == self.start[-1]].tolist()
            total -= added * sum(self.decode_midway([token]).startswith(" ") for token in firsts)
        return total

    @cached_property
    def _sizes(self) -> dict[int, int]:
        return {}

    def _size(self, token: int) -> int:
        if token not in self._sizes:
            self._sizes[token] = self._measure(token)
        return self._sizes[token]

    def _measure(self, token: int) -> int:
        if self.kind != "huggingface":
            return len(self.as_bytes([token]))
        text, spelling = self.decode_midway([token]), self.backend.id_to_token(token)
        if BROKEN not in text or BROKEN in spelling:
            return len(text.encode())
        # It holds part of a character: as one byte in hex, or with a letter for each byte.
        return 1 if re.fullmatch(r"<0x[0-9A-F]{2}>", spelling) else len(spelling)


class _ReadingSpecialTokens(Tokenizer):
    def new_backend(self) -> Any:
        backend = super().new_backend()
        backend.encode_special_tokens = False
        return backend

    def spelled_out(self, ids: list[int]) -> list[int]:
        return ids


def _for_plain_text(backend: Any) -> Any:
    backend.no_truncation()
    backend.no_padding()
    backend.encode_special_tokens = True  # as ordinary text
    return backend


def require_unicode(text: str, name: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise UserError(f"{name} is not valid Unicode: it holds half a character") from None
    return text


def train_bpe(texts: Iterable[str], vocab_size: int) -> Tokenizer:
    """Byte-level BPE. With 257 tokens it has no merges, and is the bytes tokenizer."""
    from tokenizers import trainers

    backend = byte_level_bpe({}, [])
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=[END_OF_TEXT],
        initial_alphabet=list(byte_alphabet()),
        show_progress=False,
    )
    backend.train_from_iterator(texts, trainer)
    return Tokenizer("huggingface", backend.to_str(), (backend.token_to_id(END_OF_TEXT),))


def merges_of(ranks: dict[str, int]) -> list[tuple[str, str]]:
    """For a vocabulary that lists none: any two tokens that make a third, the lowest rank first."""
    return [
        (token[:cut], token[cut:])
        for token in sorted(ranks, key=ranks.__getitem__)
        for cut in range(1, len(token))
        if token[:cut] in ranks and token[cut:] in ranks
    ]


def byte_level_bpe(vocab: dict[str, int], merges: list[tuple[str, str]], split: str = "") -> Any:
    import tokenizers
    from tokenizers import pre_tokenizers

    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, merges))
    steps: list[Any] = [pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not split)]
    if split:
        steps.insert(0, pre_tokenizers.Split(tokenizers.Regex(split), "isolated"))
    backend.pre_tokenizer = pre_tokenizers.Sequence(steps)
    backend.decoder = tokenizers.decoders.ByteLevel()
    return backend
