"""Read each format of data as documents, which are streams of text."""

import glob
import io
import itertools
import lzma
import re
import shlex
import zlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, TypeVar

from kvgpt.common.errors import UserError, first_line
from kvgpt.common.files import only_utf8
from kvgpt.data.chats import Chat, chat_shape
from kvgpt.data.records import read_json_lines, read_json_records
from kvgpt.data.tables import PROSE, Record, documents_in, read_csv, read_parquet, text_column
from kvgpt.options import Data
from kvgpt.tokens.tokenizer import Tokenizer

T = TypeVar("T")
Document = Iterable[str]  # in chunks, as one document may be larger than memory
Source = Path | str  # a file, or the name of a dataset

TABLES = {".json", ".jsonl", ".ndjson", ".jsonlines", ".csv", ".tsv", ".parquet"}
COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz", ".zst": "zstd", ".zstd": "zstd"}
NOT_TEXT = {".zip", ".tar", ".tgz", ".pdf", ".docx", ".xlsx", ".epub", ".png", ".jpg", ".jpeg"}
PIPED = "kvgpt-pipe-"  # begins the name of a file that holds what a pipe gave
CHUNK = 1 << 20  # characters


def format_of(name: str) -> str:
    """The ending that says how to read a file: .jsonl for a.jsonl, and for a.jsonl.gz."""
    path = Path(name.lower())
    return (Path(path.stem) if path.suffix in COMPRESSIONS else path).suffix


def _open(path: Path) -> IO[bytes]:
    import fsspec

    compression = COMPRESSIONS.get(path.suffix.lower())
    file: IO[bytes] = fsspec.filesystem("file").open(str(path), compression=compression)
    return file


def _as_text(file: IO[bytes]) -> io.TextIOWrapper:
    """It drops a BOM, and reads CRLF as LF."""
    return io.TextIOWrapper(file, encoding="utf-8-sig", errors="surrogateescape")


def _chunks(file: IO[bytes], name: str) -> Iterator[str]:
    text = _as_text(file)
    return only_utf8(iter(lambda: text.read(CHUNK), ""), name)


def holds_records(path: Path, column: str | None, chats: bool = False) -> bool:
    """Whether a .json file begins with records that have a text column, or else with chats."""
    suits = chat_shape if chats else _has_text
    try:
        with _open(path) as file:
            records = read_json_records(_chunks(file, path.name), path.name, column)
            return any(suits(record, column) for record in itertools.islice(records, 100))
    except UserError:
        return False
    except Exception:  # it cannot be unpacked, which reading it will explain
        return True


def _has_text(record: Record, column: str | None) -> bool:
    key = text_column(record, column)
    text = None if key is None else record[key]
    return isinstance(text, str) and (bool(PROSE.search(text)) or not text.isascii())


def stamp(source: Source) -> list[object]:
    """Something that changes whenever the source does. A Hub dataset is known by its name."""
    path = Path(source)
    files = sorted(path.rglob("*")) if path.is_dir() else [path] * path.exists()
    return [[str(f), (s := f.stat()).st_size, s.st_mtime_ns, s.st_ctime_ns] for f in files]


def read_documents(
    sources: Sequence[Source], data: Data, tokenizer: Tokenizer | None = None
) -> Iterator[Document]:
    """They are all texts, or all chats. A text may not hold the `tokenizer`'s chat markers."""
    refuses_markers = tokenizer and tokenizer.chat_markers and data.special_tokens is None
    first_of_kind: dict[bool, str] = {}
    for source in sources:
        if isinstance(source, Path):
            name, documents = _name(source), _read_path(source, data.column, len(sources) > 1)
        else:
            name, documents = source, _read_dataset(source, data)
        for document in documents:
            is_chat = isinstance(document, Chat)
            first_of_kind.setdefault(is_chat, name)
            if len(first_of_kind) > 1:
                raise UserError(
                    f"{first_of_kind[True]} holds chats, and {first_of_kind[False]} plain text. "
                    "Train on the text first, and then on the chats with --init"
                )
            if tokenizer and refuses_markers and not is_chat:
                document = _without_markers(document, tokenizer, name)
            yield document


def _without_markers(document: Document, tokenizer: Tokenizer, name: str) -> Iterator[str]:
    longest, tail = max(map(len, tokenizer.chat_markers)), ""
    for chunk in document:
        tokenizer.require_no_markers(tail + chunk, name)
        tail = chunk[-longest:]  # a marker may lie across two chunks
        yield chunk


def _name(path: Path) -> str:
    return "the piped data" if path.name.startswith(PIPED) else str(path)


def _read_path(path: Path, column: str | None, one_of_many: bool) -> Iterator[Document]:
    name = _name(path)
    advice = f". Or leave it out: --exclude {shlex.quote(glob.escape(path.name))}" * one_of_many

    def advised(items: Iterable[T]) -> Iterator[T]:
        try:
            yield from items
        except UserError as error:
            raise UserError(f"{error}{advice}") from None
        except Exception as error:
            # Each decompressor has errors of its own, and zstd's share no base with the others.
            damaged = isinstance(error, OSError | EOFError | zlib.error | lzma.LZMAError)
            if not (damaged or type(error).__name__ == "ZstdError"):
                raise
            raise UserError(f"cannot read {name}: {first_line(error)}{advice}") from None

    with _open(path) as file:
        for document in advised(_read_file(file, name, format_of(path.name), column)):
            yield document if isinstance(document, Chat) else advised(document)


def _read_file(file: IO[bytes], name: str, kind: str, column: str | None) -> Iterator[Document]:
    if kind in NOT_TEXT:
        raise UserError(f"{name} is not plain text: unpack it, or save it as text")
    if kind not in TABLES:
        yield _chunks(file, name)
        return
    if kind == ".parquet":
        rows = read_parquet(file, name, column)
    elif kind == ".json":
        rows = read_json_records(_chunks(file, name), name, column)
    elif kind in (".csv", ".tsv"):
        usual = "\t" if kind == ".tsv" else ","
        rows = read_csv(only_utf8(_as_text(file), name), name, column, usual)
    else:
        rows = read_json_lines(only_utf8(_as_text(file), name), name)
    yield from documents_in(rows, name, column)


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
            yield from documents_in(builder.as_streaming_dataset(data.split), name, data.column)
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
