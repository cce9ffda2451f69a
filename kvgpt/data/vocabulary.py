"""From `--tokenizer` to a tokenizer: bytes, a tiktoken encoding, a model's, or one learned here."""

import base64
import json

from kvgpt.common.console import quiet
from kvgpt.common.errors import UserError, first_line
from kvgpt.data.corpus import piece_batches
from kvgpt.data.documents import read_documents
from kvgpt.data.sources import find_sources
from kvgpt.load import load_tokenizer
from kvgpt.options import Data
from kvgpt.storage.hub import fetch
from kvgpt.tokens.tokenizer import END_OF_TEXT, Tokenizer, byte_alphabet, train_bpe

BPE_CHARACTERS = 100_000_000  # a BPE is learned from at most this much text
OFFLINE_REMEDY = "With no network, use --tokenizer bytes, or learn one with bpe:4096"


def choose_tokenizer(name: str, data: Data) -> Tokenizer:
    if name == "bytes":
        return Tokenizer()
    if name.startswith("bpe"):
        size = name.removeprefix("bpe").removeprefix(":") or "4096"
        if not (size.isdecimal() and 257 <= int(size) <= 1_000_000):
            raise UserError(f"{name!r} must be bpe:N, with a vocabulary of 257 to 1,000,000")
        texts: list[str] = []
        characters = 0
        with quiet():  # `prepare` will say what was left out
            sources = find_sources(data)
        for batch in piece_batches(read_documents(sources, data), Tokenizer()):
            texts += [piece.text for piece, _ in batch]
            characters += sum(len(piece.text) for piece, _ in batch)
            if characters > BPE_CHARACTERS:
                break
        return train_bpe(texts, int(size))
    import tiktoken

    if name in tiktoken.list_encoding_names():
        return from_tiktoken(name)
    return load_tokenizer(name)


def from_tiktoken(name: str) -> Tokenizer:
    import tiktoken
    from tiktoken_ext.openai_public import r50k_pat_str

    if name in ("gpt2", "r50k_base"):  # the same table, from a host that is more often in reach
        try:
            vocab = json.loads(fetch("openai-community/gpt2", "vocab.json").read_bytes())
        except UserError as error:
            raise UserError(f"{error}. {OFFLINE_REMEDY}") from None
        end, pattern, alphabet = vocab.pop(END_OF_TEXT), r50k_pat_str, byte_alphabet()
        ranks = {bytes(map(alphabet.__getitem__, token)): rank for token, rank in vocab.items()}
    else:
        try:
            encoding = tiktoken.get_encoding(name)
        except OSError as error:
            raise UserError(
                f"cannot download the {name} tokenizer ({first_line(error)}). {OFFLINE_REMEDY}"
            ) from None
        end, pattern, ranks = encoding.eot_token, encoding._pat_str, encoding._mergeable_ranks
    table = {base64.b64encode(token).decode(): rank for token, rank in ranks.items()}
    spec = json.dumps({"name": name, "pattern": pattern, "ranks": table})
    return Tokenizer("tiktoken", spec, (end,))
