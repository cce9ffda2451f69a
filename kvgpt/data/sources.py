"""From `--data` to files and datasets: folders, globs, URLs and pipes."""

import glob
import hashlib
import os
import shutil
import stat
import sys
import sysconfig
from dataclasses import replace
from pathlib import Path
from urllib.parse import urlparse

from kvgpt.common.console import note, quiet
from kvgpt.common.errors import UserError
from kvgpt.common.files import atomic, cache_dir, digest
from kvgpt.common.units import counted
from kvgpt.data.documents import PIPED, TABLES, Source, format_of, holds_records
from kvgpt.options import Data
from kvgpt.storage.hub import MANIFEST, RUNS, TOKENIZER

TEXTS = {
    f".{suffix}"
    for suffix in """txt text md markdown mdx rst tex org adoc html htm xml css py pyi js jsx ts tsx
    c h cc cpp hpp cu cs java kt scala go rs rb php pl lua r jl swift m sh bash sql hs ml ex erl clj
    lisp zig dart vue toml yaml yml ini cfg""".split()  # noqa: SIM905
} | {""}
STDIN = "-"
# A pipe can be read only once. By its identity and the time of its last write, where it was put.
_drained: dict[tuple[int, int, int], Path] = {}


def is_remote(item: str) -> bool:
    return item.lower().startswith(("hf:", "http://", "https://"))


def find_sources(data: Data) -> list[Source]:
    return _find(data, _Exclusions(data.exclude))


def _find(data: Data, exclusions: "_Exclusions") -> list[Source]:
    found: list[Source] = []
    if not data.data:  # the top level of the standard library: about 4 MB, with no download
        found += sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    for item in data.data:
        found += _sources_of(item, data, exclusions)
    if not found:
        raise UserError(f"--data {' '.join(data.data)} holds no text, CSV, JSON or Parquet")
    return list(dict.fromkeys(found))


class _Exclusions:
    def __init__(self, patterns: list[str]) -> None:
        self.patterns = list(filter(None, patterns))
        self.unused = set(self.patterns)

    def match(self, path: Path) -> bool:
        matching = set(filter(path.match, self.patterns))
        self.unused -= matching
        return bool(matching)


def require_effect(given: Data, whole: Data | None = None) -> None:
    """Refuse a setting that does nothing. `whole` adds what is taken from another run."""
    exclusions = _Exclusions((whole or given).exclude)
    if replace(Data(**given.only(Data)), data=[], max_tokens=None) == Data():
        return
    with quiet():  # reading the data will say what was left out
        sources = _find(whole or given, exclusions)
    unused = exclusions.unused & set(given.exclude)
    datasets = any(isinstance(source, str) for source in sources)
    tables = any(isinstance(x, Path) and format_of(x.name) in TABLES for x in sources)
    if given.column and not (tables or datasets):
        raise UserError(
            f"--column {given.column} has no effect, as this data is read as plain text. Drop it, "
            f"or give a table one of the endings {' '.join(sorted(TABLES))}"
        )
    for flag in ("dataset_config", "split"):
        if getattr(given, flag) != getattr(Data(), flag) and not datasets:
            name = flag.replace("_", "-")
            raise UserError(f"--{name} has no effect, as --data names no hf: dataset. Drop it")
    if unused:
        raise UserError(
            f"--exclude {min(unused)} matches nothing in --data: correct it, or drop it"
        )


def _sources_of(item: str, data: Data, exclusions: _Exclusions) -> list[Source]:
    if item.startswith("hf:"):
        return [item[3:]]
    if is_remote(item):
        return [_download(item)]
    path = Path(os.path.expanduser(item))  # noqa: PTH111  (Path's raises for a file named ~x)
    if item == STDIN or item == "/dev/stdin" or path.is_fifo():
        return [_drain(item, data.column)]
    names = [path] if path.exists() else sorted(glob.glob(str(path), recursive=True))  # noqa: PTH207
    if not names:
        raise UserError(
            f"--data {item} matches no file from {Path.cwd()}. For a Hub dataset, write hf:NAME"
        )
    found: list[Source] = []
    for match in map(Path, names):
        if not any(map(exclusions.match, (match, *match.parents))):
            found += _walk(match, data, exclusions) if match.is_dir() else [_real(match)]
    return found


def _real(path: Path) -> Path:
    """Where a link leads, unless only the link's name gives the format, as in the Hub's cache."""
    target = path.resolve()
    only_the_link = format_of(path.name) in TABLES and format_of(target.name) not in TABLES
    if only_the_link or (path.suffix and not target.suffix):
        return path.parent.resolve() / path.name
    return target


def _walk(folder: Path, data: Data, exclusions: _Exclusions) -> list[Path]:
    files, skipped, passed = [], [], []
    for parent, folders, names in os.walk(folder):
        folders[:] = sorted(name for name in folders if not exclusions.match(Path(parent, name)))
        folders[:] = [name for name in folders if not name.startswith((".", "__pycache__"))]
        ours = {MANIFEST, TOKENIZER} <= set(names) or Path(parent).resolve() == RUNS.resolve()
        if ours or "pyvenv.cfg" in names or Path(parent).relative_to(folder).name == "node_modules":
            folders.clear()
            passed.append(parent)
            continue
        passed += [str(link) for name in folders if (link := Path(parent, name)).is_symlink()]
        for path in (Path(parent, name) for name in sorted(names)):
            if exclusions.match(path) or path.name.startswith("."):
                continue
            kind = format_of(path.name)
            readable = kind in TEXTS | TABLES and path.is_file()
            # Most .json files in a folder are settings, and not data.
            if readable and (kind != ".json" or holds_records(path, data.column)):
                files.append(_real(path))
            else:
                skipped.append(path)
    if not files:  # chats do not mix with text, so they are taken only if there is none
        as_json = (path for path in skipped if format_of(path.name) == ".json" and path.is_file())
        chats = [path for path in as_json if holds_records(path, data.column, chats=True)]
        files, skipped = list(map(_real, chats)), sorted(set(skipped) - set(chats))
    if skipped:
        kinds = " ".join(sorted({path.suffix.lower() for path in skipped})[:8])
        count = counted(len(skipped), "file")
        note(f"{folder}: left out {count} ({kinds}). To read such files, name them in --data")
    if passed:
        note(f"left out runs, installed packages and linked folders: {', '.join(passed[:8])}")
    return files


def _ending(name: str) -> str:
    """Such as .jsonl.gz."""
    return "".join(suffix[:16] for suffix in Path(name).suffixes[-2:])


def _download(url: str) -> Path:
    import http.client
    import urllib.request

    name = Path(urlparse(url).path).name
    path = cache_dir() / "downloads" / (digest(url) + _ending(name))
    if not path.exists():
        note(f"downloading {name}")
        try:
            with atomic(path) as scratch, urllib.request.urlopen(url, timeout=60) as response:
                with scratch.open("wb") as file:
                    shutil.copyfileobj(response, file)
                if response.length:
                    raise OSError("the connection closed early")
        except UserError:
            raise
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise UserError(f"cannot download {url}: {error}. Pass --data a local file") from None
    return path


def _drain(item: str, column: str | None) -> Path:
    """A pipe's content, as a file in the cache that is named after it."""
    source = 0 if item in (STDIN, "/dev/stdin") else os.path.expanduser(item)  # noqa: PTH111

    def identity() -> tuple[int, int, int]:
        status = os.stat(source)  # noqa: PTH116
        return status.st_dev, status.st_ino, status.st_mtime_ns * stat.S_ISFIFO(status.st_mode)

    if identity() in _drained:
        return _drained[identity()]
    if source == 0 and sys.stdin.isatty():
        raise UserError("--data - reads standard input: pipe the text into it")
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise UserError("several processes cannot share a pipe: save the data to a file")
    arrived = cache_dir() / "downloads" / f"{PIPED}{os.urandom(8).hex()}"
    with (
        open(source, "rb", closefd=source != 0) as pipe,
        atomic(arrived) as scratch,
        scratch.open("wb") as file,
    ):
        shutil.copyfileobj(pipe, file)
    with arrived.open("rb") as whole:
        content = hashlib.file_digest(whole, "sha256").hexdigest()[:24]
    ending = _ending(item) or _guess_ending(arrived, column)
    path = arrived.with_name(f"{PIPED}{content}{ending}")
    if path.exists():
        arrived.unlink()
    else:
        arrived.rename(path)
    _drained[identity()] = path
    return path


def _guess_ending(path: Path, column: str | None) -> str:
    """A pipe has no name. It is JSON if it begins so, and otherwise a table if it has a column."""
    with path.open("rb") as raw:
        if raw.read(4).startswith((b"\x1f\x8b", b"PAR1")):
            raise UserError("a pipe must carry text: unpack it first, or give the file's name")
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        lines = file.read(4096).strip().split("\n")
    starts = ["".join("".join(lines[skip:]).split()) for skip in range(3)]  # it may have a title
    if starts[0].startswith('["') or any(start.startswith(('{"', '[{"')) for start in starts):
        return ".json"
    return ".csv" if column else ".txt"
