"""Cut a long text into pieces that give the tokens of the whole, whatever the tokenizer.

A cut must fall between two tokens, so each one is tried on the text around it. And a tokenizer may
treat the start of a text specially, as Llama 2's does by adding a space. So a piece begins a little
before its cut, and the tokens of that lead-in are dropped.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

PIECE = 65_536  # characters tokenised at once
LEAD_IN = 64  # characters
# Before a lone space, or after a line, between two words: few tokenizers join across these.
LIKELY_CUTS = [re.compile(r"(?s).*\S(?= \S)"), re.compile(r"(?s).*\S\n(?=\w)")]

Encode = Callable[[str], list[int]]


class Piece(NamedTuple):
    text: str
    lead_in: int = 0  # how many of its first tokens belong to the piece before


def _candidates(text: str, start: int, end: int) -> Iterator[int]:
    for rule in LIKELY_CUTS:
        if found := rule.match(text, start, end):
            yield found.end()
    yield from range(end, max(start, end - 64), -1)


def _lead_in_tokens(encode: Encode, text: str, cut: int) -> int | None:
    """How many tokens the lead-in has, if the text after the cut leaves them as they are."""
    # In a long run, such as of digits, tokens are counted off from its start. Lead-ins of three
    # lengths do not all agree there, so no cut is made.
    afters = set()
    for length in (LEAD_IN - 2, LEAD_IN - 1, LEAD_IN):
        first = max(0, cut - length)
        before = encode(text[first:cut])
        across = encode(text[first : cut + LEAD_IN])
        if across[: len(before)] != before:
            return None
        afters.add(tuple(across[len(before) :]))
    return len(before) if len(afters) == 1 else None


def _next_cut(encode: Encode | None, text: str, start: int, end: int) -> tuple[int, int] | None:
    for cut in _candidates(text, start, end):
        if encode is None:
            return cut, 0
        if (lead_in := _lead_in_tokens(encode, text, cut)) is not None:
            return cut, lead_in
    return None


def pieces(chunks: Iterable[str], encode: Encode | None, longest: int = 0) -> Iterator[Piece]:
    """With no `encode`, any cut will do. A stretch with no good cut is cut at `longest` anyway."""
    text, lead_in = "", 0
    start = searched = 0  # where the piece begins, and how far a cut has been looked for
    for chunk in chunks:
        text, searched, start = text[start:] + chunk, searched - start, 0
        while len(text) > searched + PIECE + LEAD_IN:
            found = _next_cut(encode, text, searched, searched + PIECE)
            searched += PIECE
            if found or searched - start >= longest:
                cut, next_lead_in = found or (searched, 0)
                yield Piece(text[start:cut], lead_in)
                start = max(0, cut - LEAD_IN) if next_lead_in else cut
                lead_in, searched = next_lead_in, cut
    if text[start:]:
        yield Piece(text[start:], lead_in)
