"""Reading small documents safely, and writing files so that a crash never leaves half of one."""

import atexit
import errno
import functools
import hashlib
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from kvgpt.common.errors import UserError

PARTIAL = ".partial-"  # begins the name of a folder in which something is being written
UNSAVED = ".unsaved"  # marks a run's folder whose files, so far, are not worth keeping
NO_ROOM = (errno.ENOSPC, errno.EFBIG, errno.EIO, getattr(errno, "EDQUOT", errno.ENOSPC))
# Text is decoded with "surrogateescape", which keeps a bad byte as one of these. A zero is UTF-16.
NOT_TEXT = re.compile("[\0\udc80-\udcff]")


def is_writable(folder: str | Path) -> bool:
    """Whether files can be made in this folder, once it has been made itself."""
    path = Path(folder).absolute()
    nearest = next(x for x in (path, *path.parents) if os.path.exists(x))  # noqa: PTH110
    return nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)


@functools.cache
def _passing_cache() -> Path:
    folder = tempfile.mkdtemp(prefix="kvgpt-")
    owner = os.getpid()

    @atexit.register
    def remove() -> None:
        if os.getpid() == owner:  # and not a fork of it
            shutil.rmtree(folder, ignore_errors=True)

    return Path(folder)


def cache_dir() -> Path:
    """Where things that can be made again are kept. KVGPT_CACHE moves it.

    Where that cannot be written, as in a read-only home, they last for this process only.
    """
    import platformdirs

    path = Path(os.environ.get("KVGPT_CACHE") or platformdirs.user_cache_dir("kvgpt"))
    with suppress(OSError):
        path.mkdir(parents=True, exist_ok=True)
        if is_writable(path):
            return path
    return _passing_cache()


def digest(value: object, length: int = 24) -> str:
    """A short name for anything that JSON can hold."""
    text = json.dumps(value, sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:length]


def only_utf8(chunks: Iterable[str], name: object) -> Iterator[str]:
    """Pass on a text that was decoded with "surrogateescape", or name its first bad byte."""
    line = 1
    for chunk in chunks:
        if ("\0" in chunk or not chunk.isascii()) and (bad := NOT_TEXT.search(chunk)):
            line += chunk.count("\n", 0, bad.start())
            raise UserError(
                f"{name} is not UTF-8 text: line {line:,} has the byte {ord(bad[0]) % 256:#04x}. "
                "Save it as UTF-8, or convert it with `iconv -f ITS_ENCODING -t UTF-8` (often "
                "windows-1252 or UTF-16)"
            )
        line += chunk.count("\n")
        yield chunk


def read_text(path: Path, limit: int = 16_000_000, stdin: bool = False) -> str:
    """With `stdin`, that is read in place of the file."""
    source = 0 if stdin else path
    try:
        with open(
            source, encoding="utf-8-sig", errors="surrogateescape", closefd=not stdin
        ) as file:
            (text,) = only_utf8([file.read(limit + 1)], path)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}") from None
    if len(text) > limit:
        raise UserError(f"{path} is over the limit of {limit:,} characters: is it the right file?")
    return text


def parse_object(text: str, name: object, **options: Any) -> dict[str, Any]:
    try:
        value = json.loads(text, **options)
    except ValueError as error:
        raise UserError(f"{name} is not valid JSON: {error}") from None
    except RecursionError:
        raise UserError(f"{name} is nested too deeply") from None
    if not isinstance(value, dict):
        raise UserError(f"{name} must be a JSON object, in {{braces}}")
    return value


def read_json(path: Path, limit: int = 16_000_000) -> dict[str, Any]:
    return parse_object(read_text(path, limit), path)


def _flush(path: Path) -> None:
    if os.name == "posix" or path.is_file():  # Windows cannot open a folder
        descriptor = os.open(path, os.O_RDONLY if os.name == "posix" else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def require_writable(path: Path) -> None:
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    try:
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UserError(f"cannot write {path} ({error.strerror}): choose another place") from None


@contextmanager
def _holding(scratch: Path) -> Iterator[None]:
    """The system frees the lock however a process ends. Afterwards, the folder is removed."""
    from filelock import FileLock

    lock = scratch.with_name(f"{scratch.name}.lock")
    held = FileLock(lock, timeout=0).acquire()
    try:
        with held:
            try:
                yield
            finally:
                shutil.rmtree(scratch, ignore_errors=True)
    finally:
        with suppress(OSError):
            lock.unlink()


def remove_leftovers(folder: Path) -> None:
    """What killed processes were writing there. A live one's lock cannot be had."""
    for scratch in folder.glob(f"{PARTIAL}????????"):
        with suppress(OSError), _holding(scratch):
            pass


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a scratch path for a file or folder. It becomes `path`, whole, if all goes well."""
    require_writable(path)
    folder = path.parent / f"{PARTIAL}{os.urandom(4).hex()}"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        remove_leftovers(path.parent)
        with _holding(folder):
            folder.mkdir()
            yield folder / path.name
            _flush(folder / path.name)
            (folder / path.name).replace(path)
        _flush(path.parent)
    except OSError as error:
        if error.errno not in NO_ROOM:
            raise
        raise UserError(f"cannot write {path} ({error.strerror}): free some disk space") from None


def write_json(path: Path, value: object) -> None:
    with atomic(path) as scratch:
        scratch.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")


def require_new(folder: Path, takes_unsaved: bool = False) -> None:
    """With `takes_unsaved`, a folder that a run left before its first save counts as new."""
    require_writable(folder)
    if folder.is_dir():
        remove_leftovers(folder)
        if takes_unsaved and (folder / UNSAVED).exists():
            return
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise UserError(f"{folder} exists and is not empty: choose another --out")
