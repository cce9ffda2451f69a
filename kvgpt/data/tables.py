"""Find the text or the chats in a table: CSV, TSV, Parquet, or records from anywhere else."""

import csv
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import IO, Any

from kvgpt.common.console import note
from kvgpt.common.errors import UserError
from kvgpt.data.chats import EXTRAS, Chat, chat_shape, fold, read_chat
from kvgpt.tokens.tokenizer import require_unicode

TEXT_COLUMNS = ("text", "content", "body", "code", "document")
TOP = 50  # lines, or records, that decide the header and the column
PROSE = re.compile(r"[^\W\d]{2}\W? +[^\W\d]|.{41}")  # two words, or one that is no label
Record = Mapping[str, Any]


def match_column(columns: Iterable[str], wanted: Sequence[str]) -> str | None:
    columns = list(columns)
    if wanted[0] in columns:
        return wanted[0]
    folded = {name.strip().lower(): name for name in reversed(columns)}
    return next((folded[key] for name in wanted if (key := name.strip().lower()) in folded), None)


def text_column(columns: Iterable[str], asked: str | None) -> str | None:
    """The one that --column names, or else one with a usual name for text."""
    return match_column(columns, [asked] if asked else TEXT_COLUMNS)


def key_column(columns: Iterable[str], asked: str | None) -> str | None:
    """The text column, or else the first of a chat's."""
    columns = list(columns)
    chosen, shape = text_column(columns, asked), chat_shape(columns, asked)
    return match_column(columns, shape[:1]) if chosen is None and shape else chosen


def _choose(columns: Sequence[str], name: str, column: str | None) -> str:
    chosen = key_column(columns, column)
    if chosen is None and (column or len(columns) != 1):
        raise UserError(
            f"{name} has no column {column or 'text'!r}: "
            f"pass --column with one of {[c[:40] for c in columns[:20]]}"
        )
    return columns[0] if chosen is None else chosen


def _guess(top: list[Record], name: str) -> str | None:
    """The text column, when none is named. A `code` can be a product's, so look inside it."""
    columns = list(dict.fromkeys(key for row in top for key in row))
    if not columns:
        return None
    chosen = match_column(next(filter(None, top)), TEXT_COLUMNS) or _choose(columns, name, None)
    values = {c: [row[c].strip() for row in top if isinstance(row.get(c), str)] for c in columns}
    wordy = [c for c in columns if any(map(PROSE.search, values[c]))]
    labels = values[chosen] and all(x.isascii() for x in values[chosen]) and chosen not in wordy
    if wordy and labels and not match_column([chosen], ["text"]):
        raise UserError(
            f"{name}: the column {chosen!r} holds single words, and {wordy[0][:40]!r} looks more "
            "like text. Say which to read with --column"
        )
    return chosen


def documents_in(rows: Iterable[Record], name: str, column: str | None) -> Iterator[Iterable[str]]:
    """One document for each record: its text, or its chat."""
    rows = iter(rows)
    top = list(itertools.islice(rows, TOP))
    rows = itertools.chain(top, rows)
    columns = [key for row in top for key in row]
    shape = chat_shape(columns, column)
    if shape and not column and (text := text_column(columns, None)):
        note(f"{name}: reading {text!r}. For its chats, give --column {'+'.join(shape)}")
    elif shape and _holds_chats(top, shape):
        return _chats(rows, name, column)
    return _texts(rows, name, column or _guess(top, name))


def _holds_chats(top: list[Record], shape: tuple[str, ...]) -> bool:
    """A column may be called `conversation`, and hold plain text."""
    cells = [value for row in top for key, value in row.items() if fold(key) == shape[0] and value]
    is_text = (isinstance(x, str) and not re.match(r"\s*\[\s*\{", x) for x in cells)
    return len(shape) == 2 or not all(is_text)


def _chats(rows: Iterable[Record], name: str, column: str | None) -> Iterator[Chat]:
    for number, row in enumerate(rows, 1):
        if not any(str(value).strip() for value in row.values() if value is not None):
            continue
        where = f"{name} record {number}"
        filled = [key for key, value in row.items() if value not in (None, "", [])]
        try:
            if not (shape := chat_shape(filled, column) or chat_shape(row, column)):
                raise UserError(f"it is not a chat, as the others are: it has {[*row]!s:.200}")
            yield read_chat(row, shape, where)
        except UserError as error:
            raise UserError(f"{where}: {error}") from None


def _texts(rows: Iterable[Record], name: str, key: str | None) -> Iterator[list[str]]:
    for number, row in enumerate(rows, 1):
        if not row:
            continue
        if key is None or key not in row:
            key = _choose(list(row), f"{name} record {number}", key)
        value = row[key]
        if value is not None and not isinstance(value, str):
            raise UserError(f"{name} record {number}: {key!r} is not text. Choose another --column")
        if value and value.strip():
            if not value.isascii():
                require_unicode(value, f"{name} record {number}")
            yield [value.removeprefix("\ufeff").replace("\r\n", "\n")]


def _header(
    top: list[str], name: str, column: str | None, usual: str
) -> tuple[int, str, list[str]]:
    """Its line, its separator and its cells. It is the first line to name the text column."""

    def cells(line: str, separator: str) -> list[str]:
        return next(csv.reader([line], delimiter=separator), [])

    def shape(row: list[str]) -> tuple[int, bool]:  # a title's commas have spaces after them
        return sum(bool(cell.strip()) for cell in row), all(x.startswith(" ") for x in row[1:])

    found = (
        (start, separator, cells(line, separator))
        for start, line in enumerate(top)
        for separator in sorted(usual + ",;\t|", key=line.count, reverse=True)
        if key_column(cells(line, separator), column) is not None
    )
    start, separator, header = next(found, (0, "", []))
    first = next((line.strip() for line in top if line.strip()), "")
    if not header:
        raise UserError(
            f"{name} has no column {column or 'text'!r}: pass --column with a name from its "
            f"header (the file starts {first[:80]!r})"
        )
    # It may be a row of data under the real header, or a title over it.
    others = [cells(line, separator) for line in top[: start + 4]]
    rivals = [i for i in range(start) if len(header) > 1 and shape(others[i]) == shape(header)]
    if not match_column(header, ["text"]) and match_column(header[:1], TEXT_COLUMNS):
        rivals += [i for i in range(start + 1, len(others)) if match_column(others[i], ["text"])]
    if rivals and not column:
        one, other = (f"line {i + 1} ({top[i].strip()[:60]!r})" for i in sorted([start, rivals[0]]))
        raise UserError(f"{name}: the header could be {one} or {other}: give --column")
    return start, separator, header


def _cells(
    lines: Iterator[str], separator: str, header: list[str], name: str, start: int
) -> Iterator[tuple[int, list[str]]]:
    """Each row with its line number. Between tabs, a quotation mark may be just that."""
    raw: list[str] = []  # the lines of the row being read

    def noted(line: str) -> str:
        raw.append(line)
        return line

    def could_be_unquoted() -> bool:
        rows = (line.split("\t") for line in raw if line.strip())
        return separator == "\t" and all(len(row) == len(header) and row[0] for row in rows)

    spaced = len(header) > 1 and all(cell.startswith(" ") for cell in header[1:])
    reader = csv.reader(
        map(noted, lines), delimiter=separator, skipinitialspace=spaced, strict=True
    )
    while True:
        raw.clear()
        try:
            rows = [next(reader)]
        except StopIteration:
            return
        except csv.Error as error:
            if not could_be_unquoted():
                raise UserError(
                    f"{name} line {start + reader.line_num}: {error}. Put such a cell in quotes, "
                    "and double the quotes inside it"
                ) from None
            rows = [line.removesuffix("\n").split("\t") for line in raw]
        else:
            if len(raw) > 1 and len(header) > 1 and could_be_unquoted():
                raise UserError(
                    f"{name} lines {start + reader.line_num - len(raw) + 1} to "
                    f"{start + reader.line_num} could be one quoted cell or several rows: save it "
                    "as CSV or JSON Lines"
                )
        yield from ((start + reader.line_num, row) for row in rows)


def read_csv(lines: Iterator[str], name: str, column: str | None, usual: str) -> Iterator[Record]:
    return (record for _, record in read_table(lines, name, column, usual))


def read_table(
    lines: Iterator[str], name: str, column: str | None, usual: str, once: Sequence[str] = ()
) -> Iterator[tuple[int, Record]]:
    """Each row's line and cells. `usual` is the separator to assume if the header shows none.

    The header may not repeat a name in `once`.
    """
    before = csv.field_size_limit(2**31 - 1)  # one setting for the whole process
    try:
        yield from _csv_records(lines, name, column, usual, once)
    finally:
        csv.field_size_limit(before)


def _csv_records(
    lines: Iterator[str], name: str, column: str | None, usual: str, once: Sequence[str]
) -> Iterator[tuple[int, Record]]:
    top = list(itertools.islice(lines, TOP))
    start, separator, header = _header(top, name, column, usual)
    key, body = _choose(header, name, column), itertools.chain(top[start + 1 :], lines)
    index = header.index(key)
    for wanted in once:
        if [cell.strip().lower() for cell in header].count(wanted) > 1:
            raise UserError(f"{name} has two columns named {wanted!r}: keep one")
    for number, cells in _cells(body, separator, header, name, start + 1):
        if any(cell.strip() for cell in cells[len(header) :]):
            problem = f"more cells than the header has; quote text that has {separator!r}"
            raise UserError(f"{name} line {number}: {problem}")
        if len(cells) <= index and any(cell.strip() for cell in cells):
            raise UserError(f"{name} line {number}: the row ends before the column {key!r}")
        if len(cells) > index and cells != header:
            yield number, dict(zip(header, cells, strict=False)) | {key: cells[index]}


def read_parquet(file: IO[bytes], name: str, column: str | None) -> Iterator[Record]:
    try:
        import pyarrow.parquet
    except ImportError:
        raise UserError("reading Parquet needs pyarrow: pip install pyarrow") from None
    try:
        table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        names = table.schema_arrow.names
        wanted = [_choose(names, name, column)]
        if shape := chat_shape(names, column):
            wanted = [x for x in names if x in wanted or fold(x) in (*shape, *EXTRAS)]
        for batch in table.iter_batches(batch_size=256, columns=wanted):
            yield from batch.to_pylist()
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"{name} is not a readable Parquet file: {error}") from None
