"""Find the records in JSON: an array of them, one after another, or a list inside an object."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

from kvgpt.errors import UserError, first_line
from kvgpt.files import parse_object
from kvgpt.tables import TEXT_COLUMNS, Record, match_column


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
    data = ijson.from_iter(chunk.encode() for chunk in itertools.chain([first], chunks))
    is_array = first.lstrip().startswith("[")
    number = 0
    try:
        values = ijson.items(data, "item" if is_array else "", multiple_values=True)
        top = list(itertools.islice(values, 2))
        if len(top) == 1 and not is_array:
            top = _unwrapped(top[0], column)
        for number, value in enumerate(itertools.chain(top, values), 1):
            if not isinstance(value, dict | str | None):
                raise UserError(f"{name} record {number} is neither an object nor text")
            yield value if isinstance(value, dict) else {column or "text": value}
    except ijson.JSONError as error:
        where = f" after record {number}" if number else ""
        raise UserError(f"{name} is not valid JSON{where}: {first_line(error)}") from None


def _unwrapped(whole: Any, column: str | None) -> list[Any]:
    """A lone object is one record, unless it holds them: {"data": [...]}, or a table by columns."""
    if not isinstance(whole, dict):
        return [whole]
    if (key := match_column(whole, [column] if column else TEXT_COLUMNS)) is not None:
        cells = whole[key]
        if isinstance(cells, dict) and all(label.isdecimal() for label in cells):  # from pandas
            return list(cells.values())
        return cells if isinstance(cells, list) else [whole]
    lists = [x for x in whole.values() if isinstance(x, list) and x and isinstance(x[0], dict)]
    return lists[0] if len(lists) == 1 else [whole]
