"""Find the records in JSON: an array of them, one after another, or a list inside an object."""

import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any

from kvgpt.common.errors import UserError, first_line
from kvgpt.common.files import parse_object
from kvgpt.data.chats import chat_shape, fold
from kvgpt.data.tables import Record, text_column

# An escaped backslash, or the first half of an emoji with no second half. ijson reads that as "?".
HALF_CHARACTER = re.compile(r"\\\\|(\\ud[89ab]..)(?!\\ud[c-f])", re.I)


def read_json_lines(lines: Iterable[str], name: str) -> Iterator[Record]:
    for number, line in enumerate(lines, 1):
        if line.strip():
            yield parse_object(line, f"{name} line {number}")


def read_json_records(chunks: Iterator[str], name: str, column: str | None) -> Iterator[Record]:
    """As a stream, so that an array may be larger than memory."""
    import ijson

    first = next((chunk for chunk in chunks if chunk.strip()), "")
    if not first:
        return
    data = ijson.from_iter(_checked(itertools.chain([first], chunks), name))
    is_array = first.lstrip().startswith("[")
    number = 0
    try:
        values = ijson.items(data, "item" if is_array else "", multiple_values=True)
        top = list(itertools.islice(values, 2))
        if len(top) == 1 and not is_array:
            top = _unwrapped(top[0], name, column)
        for number, value in enumerate(itertools.chain(top, values), 1):
            if not isinstance(value, dict | str | None):
                raise UserError(f"{name} record {number} is neither an object nor text")
            yield value if isinstance(value, dict) else {column or "text": value}
    except (ijson.JSONError, UnicodeDecodeError) as error:
        where = f" after record {number}" if number else ""
        raise UserError(f"{name} is not valid JSON{where}: {first_line(error)}") from None


def _checked(chunks: Iterator[str], name: str) -> Iterator[bytes]:
    waiting = ""
    for chunk in chunks:
        text = waiting + chunk
        # Escapes at the very end may go on in the next chunk, so they are checked with it.
        whole = text.rstrip("\\uABCDEFabcdef0123456789")
        waiting = text[len(whole) :]
        for match in HALF_CHARACTER.finditer(whole):
            if match[1]:
                raise UserError(f"{name} holds {match[1]}, which is half a character")
        yield chunk.encode()


def _is_one_chat(whole: dict[str, Any], column: str | None) -> bool:
    """A list under "messages" may also be a log's, or hold whole conversations."""
    if not (shape := chat_shape(whole, column)):
        return False
    first = next(value for key, value in whole.items() if fold(key) == shape[0])
    turn = first[0] if isinstance(first, list) and first else None
    keys = set(map(fold, turn)) if isinstance(turn, dict) else set()
    return len(shape) == 2 or "role" in keys or {"from", "value"} <= keys


def _unwrapped(whole: Any, name: str, column: str | None) -> list[Any]:
    """A lone object is one record, unless it holds them: {"data": [...]}, or a table by columns."""
    if not isinstance(whole, dict) or _is_one_chat(whole, column):
        return [whole]
    lists = [x for x in whole.values() if isinstance(x, list) and x and isinstance(x[0], dict)]
    key = text_column(whole, column)
    if key is None or isinstance(whole[key], int | float | None):  # such as "code": 200
        return lists[0] if len(lists) == 1 else [whole]

    cells = whole[key]
    if isinstance(cells, dict) and all(label.isdecimal() for label in cells):  # from pandas
        return list(cells.values())
    if isinstance(cells, list):
        return cells
    if any(text_column(records[0], column) for records in lists):
        raise UserError(
            f"{name} has text under {key!r}, and also a list of records with text. Name the "
            "records' text with --column, or save the list by itself"
        )
    return [whole]
