"""What people see: text on stdout; progress and reports on stderr."""

import math
import os
import re
import sys
import textwrap
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TextIO

from kvgpt.common.display import in_notebook

_quiet = ContextVar("quiet", default=False)
_streaming: ContextVar["LiveText | None"] = ContextVar("streaming", default=None)
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """Spell out the characters that could drive a terminal. Newlines and tabs stay."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], text)


@contextmanager
def quiet(enabled: bool = True) -> Iterator[None]:
    """Silence notes and progress bars."""
    token = _quiet.set(enabled or _quiet.get())
    try:
        yield
    finally:
        _quiet.reset(token)


def silence(stream: TextIO) -> None:
    """Send what is still to come nowhere, so that Python does not fail again as it exits."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def _columns(stream: TextIO) -> int:
    return (stream.isatty() and os.get_terminal_size(stream.fileno()).columns) or sys.maxsize


def _fill(line: str, stream: TextIO, indent: int = 2) -> str:
    """On a terminal, break a long line between its words."""
    if len(line) <= (width := _columns(stream)):
        return line
    hang = " " * (indent if 2 * indent < width else 2)
    return textwrap.fill(
        line, width, subsequent_indent=hang, break_long_words=False, break_on_hyphens=False
    )


def note(text: str) -> None:
    if (stream := _streaming.get()) and stream.begun and not _quiet.get():
        stream.held_notes.append(text)  # it would land inside the text
    elif not _quiet.get():
        try:
            lines = (_fill(line, sys.stderr) for line in printable(text).split("\n"))
            # A notebook would draw stderr in red, as if it were an error.
            print("\n".join(lines), file=sys.stdout if in_notebook() else sys.stderr, flush=True)
        except OSError:  # nobody is listening any more, which is no reason to lose the work
            silence(sys.stderr)


def facts(rows: Iterable[tuple[str, str]]) -> str:
    rows = list(rows)
    width = max(len(name) for name, _ in rows)
    return "\n".join(
        _fill(f"{name:<{width}}  {value}", sys.stdout, width + 2) for name, value in rows
    )


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """A Markdown table, padded so that it reads in a terminal too. A narrow one gets a list."""
    cells = [[str(cell).replace("|", "\\|") for cell in row] for row in [header, *rows]]
    widths = [max(3, *map(len, column)) for column in zip(*cells, strict=True)]
    if sum(widths) + 3 * len(widths) + 1 > _columns(sys.stdout):
        return "\n\n".join(facts(zip(cells[0], row, strict=True)) for row in cells[1:])
    cells.insert(1, ["-" * width for width in widths])
    padded = (map(str.ljust, row, widths) for row in cells)
    return "\n".join(f"| {' | '.join(row)} |" for row in padded)


def gauge(share: float, width: int = 20) -> str:
    filled = math.ceil(min(1, share) * width)
    return f"[{'#' * filled}{'.' * (width - filled)}]"


def is_quiet() -> bool:
    return _quiet.get()


@contextmanager
def progress(label: str, total: int | None, done: int = 0) -> Iterator[Callable[[int, str], None]]:
    """Yield `advance(amount, status)`. People get a bar; a log gets a line now and then."""
    if _quiet.get() or not (sys.stderr.isatty() or in_notebook()):
        last = time.monotonic()

        def log(amount: int, status: str) -> None:
            nonlocal done, last
            done += amount
            if time.monotonic() - last > 10:
                last = time.monotonic()
                note(f"{label} {f'{min(1, done / total):.0%} ' if total else ''}{status}")

        yield log
        return
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that with no ipywidgets, a notebook's bar is text
        from tqdm.auto import tqdm

    layout = (
        "{desc} {percentage:3.0f}%|{bar}| {remaining} left{postfix}" if total else "{desc}{postfix}"
    )
    with tqdm(
        desc=label, total=total, initial=done, leave=False, bar_format=layout, mininterval=0.25,
        dynamic_ncols=not in_notebook(),
    ) as bar:  # fmt: skip

        def advance(amount: int, status: str) -> None:
            bar.set_postfix_str(status, refresh=False)
            bar.update(amount)

        yield advance


class LiveText:
    """Stream text to stdout, with a meter kept under it when stderr is a terminal."""

    def __init__(self, echo: bool = True) -> None:
        from rich.console import Console
        from rich.live import Live

        self.echo, self.line, self.drawn = echo, "", 0.0
        self.begun = False  # from the first text or meter on, notes wait for the end
        self.held_notes: list[str] = []
        self.console = Console(stderr=True, markup=False, highlight=False, emoji=False)
        self.live = None
        if sys.stderr.isatty() and self.console.is_interactive and not _quiet.get():
            self.live = Live(
                console=self.console,
                auto_refresh=False,
                transient=True,
                redirect_stdout=False,
                redirect_stderr=False,
            )
        # On one screen, the unfinished line is redrawn with the meter until it is complete.
        self.shared = self.live is not None and sys.stdout.isatty()

    def __enter__(self) -> "LiveText":
        self.token = _streaming.set(self)
        return self

    def write(self, text: str) -> None:
        self.begun |= self.echo
        if self.echo and self.shared:
            self.line += printable(text)
        elif self.echo and text:
            print(printable(text), end="", flush=True)

    def meter(self, status: Callable[[], str]) -> None:
        if not self.live or time.monotonic() - self.drawn < 0.05:
            return
        from rich.text import Text

        self.begun = True
        self.live.start()
        # Wrap here: a line that the terminal wraps cannot be erased for the next redraw.
        *finished, self.line = self._wrapped(self.line)
        above = [self.line] if self.shared and self.echo else []
        meter = ("\n".join(self._wrapped(status())), "dim")
        shown = Text.assemble(*(f"{line}\n" for line in above), meter, no_wrap=True)
        self.live.update(shown, refresh=not finished)
        if finished:
            self.console.print("\n".join(finished), soft_wrap=True)
        self.drawn = time.monotonic()

    def _wrapped(self, text: str) -> list[str]:
        from rich.cells import chop_cells

        lines = []
        for line in text.expandtabs().split("\n"):
            while len(parts := chop_cells(line, self.console.width)) > 1:
                end = parts[0].rfind(" ") + 1 or max(1, len(parts[0]))
                lines.append(line[:end])
                line = line[end:]
            lines.append(line)
        return lines

    def __exit__(self, *_: object) -> None:
        _streaming.reset(self.token)
        if self.live:
            self.live.update("")
            self.live.stop()
        if self.echo and self.begun:
            print(self.line, flush=True)
        for text in self.held_notes:
            note(text)
