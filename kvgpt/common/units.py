"""Sizes in bytes, read and written as people do. GB is 10^9 bytes and GiB is 2^30."""

import re

from kvgpt.common.errors import UserError

PREFIXES = ["", "k", "m", "g", "t", "p"]


def parse_bytes(size: str | int) -> int:
    match = re.fullmatch(r"(\d{1,18}(?:\.\d+)?)\s*(?:([kmgtp])(i?))?b?", str(size).strip().lower())
    if not match or float(match[1]) == 0:
        raise UserError(f"{size!r} is not a size: write it like 60GB, 24MB or 8GiB")
    unit: int = (1024 if match[3] else 1000) ** PREFIXES.index(match[2] or "")
    return round(float(match[1]) * unit)


def format_bytes(count: float, binary: bool = False) -> str:
    base, power = 1024 if binary else 1000, 0
    while count >= base and power < len(PREFIXES) - 1:
        count, power = count / base, power + 1
    if not power:
        return f"{count:.0f} B"
    return f"{count:,.1f} {PREFIXES[power].upper()}{'i' * binary}B"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
