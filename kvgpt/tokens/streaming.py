"""Turn tokens into text as they come. A character may span several, and then arrives whole."""

import codecs

from kvgpt.tokens.tokenizer import BROKEN, Tokenizer


class ByteStream:
    """For tokenizers whose every token is some bytes."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.utf8 = codecs.getincrementaldecoder("utf-8")("replace")

    def step(self, token: int) -> str:
        return self.utf8.decode(self.tokenizer.as_bytes([token]))

    def flush(self) -> str:
        return self.utf8.decode(b"", final=True)


class LibraryStream:
    """For the `tokenizers` library, where a token's text can depend on the tokens before it."""

    def __init__(self, tokenizer: Tokenizer, before: list[int]) -> None:
        self.tokenizer = tokenizer
        # The library would take a last U+FFFD for half a character, and repeat all that is before.
        looks_unfinished = tokenizer.backend.decode(list(before)).endswith(BROKEN)
        self.start_after(tokenizer.plain_word if looks_unfinished else before)

    def start_after(self, before: list[int]) -> None:
        from tokenizers.decoders import DecodeStream

        self.stream = DecodeStream(list(before), skip_special_tokens=True)
        self.waiting: list[int] = []  # tokens that have given no text yet

    def step(self, token: int) -> str:
        self.waiting.append(token)
        try:
            text: str | None = self.stream.step(self.tokenizer.backend, token)
        except Exception:  # bytes that are no character spoil those before them, which are gone
            return self.flush()
        if text:
            self.waiting.clear()
        return text or ""

    def flush(self) -> str:
        """What is still waiting for more bytes, with U+FFFD for those that make no character."""
        text = self.tokenizer.decode_midway(self.waiting) if self.waiting else ""
        self.start_after(self.tokenizer.plain_word)
        return text


def text_stream(tokenizer: Tokenizer, before: list[int]) -> ByteStream | LibraryStream:
    """For the text that follows the tokens `before`."""
    if tokenizer.kind == "huggingface":
        return LibraryStream(tokenizer, before)
    return ByteStream(tokenizer)
