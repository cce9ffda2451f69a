"""Turn `--data` into documents: find the files, and read each format as a stream of text."""

import csv
import glob
import io
import itertools
import os
import re
import shutil
import sysconfig
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any
from urllib.parse import urlparse

from kvgpt.console import note
from kvgpt.errors import UserError
from kvgpt.files import atomic, cache_dir, digest, not_utf8, parse_object
from kvgpt.hub import MANIFEST, RUNS
from kvgpt.options import Data
from kvgpt.tokenizer import require_unicode

Document = Iterable[str]  # in chunks, as one document may be larger than memory
Source = Path | str  # a file, or the name of a dataset

TABLES = {".jsonl", ".ndjson", ".csv", ".tsv", ".parquet"}
TEXTS = {
    f".{suffix}"
    for suffix in """txt text md markdown mdx rst tex org adoc html htm xml css py pyi js jsx ts tsx
    c h cc cpp hpp cu cs java kt scala go rs rb php pl lua r jl swift m sh bash sql hs ml ex erl clj
    lisp zig dart vue toml yaml yml ini cfg""".split()  # noqa: SIM905
} | {""}
TEXT_COLUMNS = ("text", "content", "body", "code", "document")


def find_sources(data: Data) -> list[Source]:
    if not data.data:  # the top level of the standard library: about 4 MB, with no download
        return sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    found: list[Source] = []
    for item in data.data:
        path = Path(item).expanduser()
        if item.startswith("hf:"):
            found.append(item[3:])
        elif item.lower().startswith(("http://", "https://")):
            found.append(_download(item))
        else:
            names = [path] if path.exists() else sorted(glob.glob(str(path), recursive=True))  # noqa: PTH207
            if not names:
                raise UserError(f"--data {item} matches no file. For a Hub dataset, write hf:NAME")
            for match in map(Path, names):
                found += _walk(match) if match.is_dir() else [match.resolve()]
    if not found:
        raise UserError(f"--data {' '.join(data.data)} holds no text, CSV, JSON Lines or Parquet")
    return list(dict.fromkeys(found))


def _walk(folder: Path) -> list[Path]:
    files, skipped = [], []
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__pycache__")))
        ours = MANIFEST in names or Path(parent).resolve() == RUNS.resolve()
        if ours or "pyvenv.cfg" in names:  # what kvgpt wrote, or installed packages
            folders.clear()
            continue
        for path in (Path(parent, name) for name in sorted(names) if not name.startswith(".")):
            if path.suffix.lower() in TEXTS | TABLES and path.is_file():
                files.append(path.resolve())
            else:
                skipped.append(path.suffix.lower())
    if skipped:
        note(f"{folder}: left out {len(skipped)} files ({' '.join(sorted(set(skipped))[:8])})")
    return files


def _download(url: str) -> Path:
    import http.client
    import urllib.request

    suffix = Path(urlparse(url).path).suffix[:16]
    path = cache_dir() / "downloads" / (digest(url) + suffix)
    if not path.exists():
        note(f"downloading {Path(urlparse(url).path).name}")
        try:
            with atomic(path) as scratch, urllib.request.urlopen(url, timeout=60) as response:
                with scratch.open("wb") as file:
                    shutil.copyfileobj(response, file)
                if response.length:
                    raise OSError("the connection closed early")
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise UserError(f"cannot download {url}: {error}. Pass --data a local file") from None
    return path


def stamp(source: Source) -> list[object]:
    """Something that changes whenever the source does. A Hub dataset is known by its name."""
    path = Path(source)
    files = sorted(path.rglob("*")) if path.is_dir() else [path] * path.exists()
    return [[str(f), (s := f.stat()).st_size, s.st_mtime_ns, s.st_ctime_ns] for f in files]


def read_documents(sources: Sequence[Source], data: Data) -> Iterator[Document]:
    for source in sources:
        if isinstance(source, Path):
            with source.open("rb") as file:
                yield from _read_file(file, str(source), source.suffix.lower(), data.column)
        else:
            yield from _read_dataset(source, data)


def _read_file(file: IO[bytes], name: str, suffix: str, column: str | None) -> Iterator[Document]:
    if suffix == ".parquet":
        yield from _rows(_parquet(file, name, column), name, column)
        return
    text = io.TextIOWrapper(file, encoding="utf-8-sig")  # drops a BOM, and reads CRLF as LF
    if suffix not in TABLES:
        yield _checked(iter(lambda: text.read(1 << 20), ""), name)
    elif suffix in (".csv", ".tsv"):
        yield from _rows(_csv(_checked(text, name), name, column), name, column)
    else:
        lines = enumerate(_checked(text, name), 1)
        rows = (parse_object(line, f"{name} line {n}") for n, line in lines if line.strip())
        yield from _rows(rows, name, column)


def _checked(chunks: Iterable[str], name: str) -> Iterator[str]:
    try:
        for chunk in chunks:
            if "\0" in chunk:  # UTF-16, or not text at all
                raise not_utf8(name)
            yield chunk
    except UnicodeDecodeError:
        raise not_utf8(name) from None


def _match(columns: Iterable[str], column: str | None) -> str | None:
    columns = list(columns)
    if column in columns:
        return column
    folded = {name.strip().lower(): name for name in reversed(columns)}
    wanted = [column.strip().lower()] if column else TEXT_COLUMNS
    return next((folded[name] for name in wanted if name in folded), None)


def _choose(columns: Sequence[str], name: str, column: str | None) -> str:
    chosen = _match(columns, column)
    if chosen is None and (column or len(columns) != 1):
        raise UserError(
            f"{name} has no column {column or 'text'!r}: "
            f"pass --column with one of {[c[:40] for c in columns[:20]]}"
        )
    return columns[0] if chosen is None else chosen


def _rows(rows: Iterable[Mapping[str, Any]], name: str, column: str | None) -> Iterator[Document]:
    key = None
    for number, row in enumerate(rows, 1):
        if not row:
            continue
        if key is None or key not in row:
            key = _choose(list(row), f"{name} record {number}", column or key)
        value = row[key]
        if value is not None and not isinstance(value, str):
            raise UserError(f"{name} record {number}: {key!r} is not text. Choose another --column")
        if value and value.strip():
            if not value.isascii():
                require_unicode(value, f"{name} record {number}")
            yield [value.removeprefix("\ufeff").replace("\r\n", "\n")]


def _csv(lines: Iterator[str], name: str, column: str | None) -> Iterator[dict[str, str]]:
    """The header is the first row that names the text column; its separator is the file's."""
    csv.field_size_limit(2**31 - 1)
    top = list(itertools.islice(lines, 50))
    headers = (
        (start, separator, cells)
        for start, line in enumerate(top)
        for separator in sorted(",;\t|", key=line.count, reverse=True)
        if _match(cells := next(csv.reader([line], delimiter=separator), []), column) is not None
    )
    start, separator, header = next(headers, (0, "", []))
    if not header:
        first = next((line.strip() for line in top if line.strip()), "")
        raise UserError(
            f"{name} has no column {column or 'text'!r}: pass --column with a name from its "
            f"header (the file starts {first[:80]!r})"
        )
    index = header.index(_choose(header, name, column))
    body = itertools.chain(top[start + 1 :], lines)
    spaced = len(header) > 1 and all(cell.startswith(" ") for cell in header[1:])
    reader = csv.reader(body, delimiter=separator, skipinitialspace=spaced, strict=True)
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells[len(header) :]):
                raise csv.Error(
                    f"more cells than the header has; quote text that has {separator!r}"
                )
            if len(cells) <= index and any(cell.strip() for cell in cells):
                raise csv.Error(f"the row ends before the column {header[index]!r}")
            if len(cells) > index and cells != header:
                yield {header[index]: cells[index]}
    except csv.Error as error:
        raise UserError(f"{name} line {start + 1 + reader.line_num}: {error}") from None


def _parquet(file: IO[bytes], name: str, column: str | None) -> Iterator[dict[str, Any]]:
    try:
        import pyarrow.parquet
    except ImportError:
        raise UserError("reading Parquet needs pyarrow: pip install pyarrow") from None
    try:
        table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        key = _choose(table.schema_arrow.names, name, column)
        for batch in table.iter_batches(batch_size=256, columns=[key]):
            yield from batch.to_pylist()
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"{name} is not a readable Parquet file: {error}") from None


def _read_dataset(name: str, data: Data) -> Iterator[Document]:
    try:
        import datasets
    except ImportError:
        raise UserError("hf: datasets need the datasets package: pip install datasets") from None
    try:
        builder = datasets.load_dataset_builder(name, data.dataset_config)
        splits = builder.config.data_files
        if data.split not in splits:
            raise ValueError(f"it has no split {data.split!r}; pass --split, one of {list(splits)}")
        if builder.name not in ("csv", "text"):
            yield from _rows(builder.as_streaming_dataset(data.split), name, data.column)
            return
        # `datasets` drops a text file's newlines and turns the cell 007 into 7, so it only
        # finds and opens these.
        for url in splits[data.split]:
            file = datasets.download.StreamingDownloadManager().download_and_extract(url)
            remote = re.search("://", file)
            with (datasets.utils.file_utils.xopen if remote else open)(file, "rb") as stream:
                yield from _read_file(stream, url, f".{builder.name}", data.column)
    except UserError:
        raise
    except Exception as error:  # from the network, the Hub, or any of its file formats
        raise UserError(f"cannot read the dataset {name}: {error}") from None
