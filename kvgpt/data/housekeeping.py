"""Keep the cache folder's tokens and downloads within a bound, by removing the longest unused."""

import os
import re
import shutil
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from filelock import FileLock

from kvgpt.common.files import cache_dir, remove_leftovers
from kvgpt.common.units import parse_bytes
from kvgpt.data.documents import PIPED

USUAL_LIMIT = "10GB"
# KVGPT_CACHE may be a folder that has other uses, so only the names that we make are touched.
OUR_NAME = re.compile(rf"({PIPED})?[0-9a-f]{{24}}(\..*)?")


def _size(entry: Path) -> int:
    return sum(path.stat().st_size for path in ([entry] if entry.is_file() else entry.rglob("*")))


def trim_cache(in_use: Collection[Path]) -> None:
    """What is `in_use` stays, even if it is over the bound by itself."""
    limit = parse_bytes(os.environ.get("KVGPT_CACHE_LIMIT") or USUAL_LIMIT)
    entries = []
    for entry in [*cache_dir().glob("tokens/*"), *cache_dir().glob("downloads/*")]:
        with suppress(OSError):  # another process may have just removed it
            if OUR_NAME.fullmatch(entry.name):
                remove_leftovers(entry)
                entries.append((entry.stat().st_mtime, _size(entry), entry))
    remove_leftovers(cache_dir() / "downloads")
    total = sum(size for _, size, _ in entries)
    for _, size, entry in sorted(entries):
        if total <= limit:
            break
        if entry not in in_use:
            with suppress(OSError):  # it is being written, or Windows has it open
                _remove(entry)
                total -= size


def _remove(entry: Path) -> None:
    if entry.is_file():
        entry.unlink()
        return
    with FileLock(entry / "lock", timeout=0):
        (entry / "index.json").unlink(missing_ok=True)  # first, so that no part is taken as whole
        shutil.rmtree(entry, ignore_errors=True)
