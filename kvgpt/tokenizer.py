"""Text to token ids and back: raw bytes, a tiktoken encoding, or a Hugging Face tokenizer.

One rule holds for all three: text is only ever text. `<|endoftext|>` in a file or a prompt is
spelled out like any other characters, and never becomes the special token.
"""

import base64
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from kvgpt.errors import UserError

Ids = NDArray[np.integer[Any]]
END_OF_TEXT = "<|endoftext|>"
PIECE = 65_536  # characters tokenised at once; tiktoken crashes on far longer runs of spaces
# Before a lone space, or after a line, between two words: no tokenizer joins across these.
LAST_SAFE_CUT = [re.compile(r"(?s).*\S(?= \S)"), re.compile(r"(?s).*\S\n(?=\w)")]


def pieces(chunks: Iterable[str]) -> Iterator[str]:
    """Cut a stream of text into pieces that tokenise just as the whole would."""
    text = ""
    for chunk in chunks:
        text, start = text + chunk, 0
        while len(text) - start > PIECE:
            cuts = (rule.match(text, start, start + PIECE) for rule in LAST_SAFE_CUT)
            end = next((cut.end() for cut in cuts if cut), start + PIECE)
            yield text[start:end]
            start = end
        text = text[start:]
    if text:
        yield text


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
        import tokenizers

        try:
            backend = tokenizers.Tokenizer.from_str(self.spec)
        except Exception as error:  # the library raises nothing narrower
            raise UserError(f"the model's tokenizer.json is damaged: {error}") from None
        backend.no_truncation()
        backend.no_padding()
        backend.encode_special_tokens = True  # as ordinary text
        return backend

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

    def encode_pieces(self, texts: list[str]) -> list[Ids]:
        if self.kind == "bytes":
            return [np.frombuffer(text.encode(), np.uint8) for text in texts]
        if self.kind == "tiktoken":
            return [self.backend.encode_to_numpy(text, disallowed_special=()) for text in texts]
        encodings = self.backend.encode_batch_fast(texts, add_special_tokens=False)
        return [np.array(encoding.ids, np.uint32) for encoding in encodings]

    def encode(self, text: str) -> list[int]:
        require_unicode(text, "the text")
        return [i for ids in self.encode_pieces(list(pieces([text]))) for i in ids.tolist()]

    def encode_with_special_tokens(self, text: str) -> list[int]:
        """The one exception to the rule, for what a chat template has written."""
        self.backend.encode_special_tokens = False
        try:
            return list(self.backend.encode(text, add_special_tokens=False).ids)
        finally:
            self.backend.encode_special_tokens = True

    def encode_prompt(self, text: str) -> list[int]:
        return self.prefix + self.encode(text) or self.start

    def decode(self, ids: Sequence[int]) -> str:
        """Special tokens have no text, and a broken character becomes U+FFFD."""
        if self.kind == "huggingface":
            return str(self.backend.decode(ids))
        return self._bytes(ids).decode(errors="replace")

    def count_bytes(self, ids: Sequence[int]) -> int:
        return len(self.decode(ids).encode() if self.kind == "huggingface" else self._bytes(ids))

    def _bytes(self, ids: Sequence[int]) -> bytes:
        ids = [i for i in ids if i != self.eos_ids[0]]
        return bytes(ids if self.kind == "bytes" else self.backend.decode_bytes(ids))


def require_unicode(text: str, name: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise UserError(f"{name} is not valid Unicode: it holds half a character") from None
    return text


def from_tiktoken(name: str) -> Tokenizer:
    import tiktoken
    from tiktoken_ext.openai_public import r50k_pat_str

    if name in ("gpt2", "r50k_base"):  # the same table, from a host that is more often in reach
        from kvgpt.hub import fetch

        vocab = json.loads(Path(fetch("openai-community/gpt2", "vocab.json")).read_bytes())
        end, pattern, alphabet = vocab.pop(END_OF_TEXT), r50k_pat_str, byte_alphabet()
        ranks = {bytes(map(alphabet.__getitem__, token)): rank for token, rank in vocab.items()}
    else:
        try:
            encoding = tiktoken.get_encoding(name)
        except OSError as error:
            raise UserError(f"cannot download the {name} tokenizer: {error}") from None
        end, pattern, ranks = encoding.eot_token, encoding._pat_str, encoding._mergeable_ranks
    table = {base64.b64encode(token).decode(): rank for token, rank in ranks.items()}
    spec = json.dumps({"name": name, "pattern": pattern, "ranks": table})
    return Tokenizer("tiktoken", spec, (end,))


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
