"""How results look in a Jupyter notebook: a short table and its plot, and not pages of repr."""

import base64
import functools
import html
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, ParamSpec

P = ParamSpec("P")
Result = dict[str, Any]
WRAPPED = "white-space: pre-wrap; text-align: left; vertical-align: top"
# Without these classes, a notebook would set what is between two dollar signs as mathematics.
AS_TEXT = 'class="tex2jax_ignore mathjax_ignore"'


def in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return hasattr(ipython and ipython.get_ipython(), "kernel")


def html_text(text: str) -> str:
    """Jupyter gives even <pre> a proportional font, in which columns would not line up."""
    return f'<pre {AS_TEXT} style="{WRAPPED}; font-family: monospace">{html.escape(text)}</pre>'


def html_facts(rows: Iterable[tuple[str, str]]) -> str:
    cells = (
        f'<tr><th style="{WRAPPED}">{html.escape(name)}</th>'
        f'<td style="{WRAPPED}">{html.escape(value)}</td></tr>'
        for name, value in rows
    )
    return f"<table {AS_TEXT}>{''.join(cells)}</table>"


class Shown(Result):
    """A result's dictionary, which a notebook displays as its command prints it."""

    def __init__(self, result: Result, text: str = "", picture: str | Path | None = None) -> None:
        super().__init__(result)
        self.text, self.picture = text, picture

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(self.text)

    def _repr_html_(self) -> str:
        path, image = Path(self.picture or ""), ""
        if kind := {".png": "png", ".svg": "svg+xml"}.get(path.suffix) if path.is_file() else None:
            data = base64.b64encode(path.read_bytes()).decode()
            image = f'<img style="max-width: 100%" src="data:image/{kind};base64,{data}">'
        return html_text(self.text) + image


def displayed(
    show: Callable[[Result], str],
) -> Callable[[Callable[P, Result]], Callable[P, Result]]:
    """For a function that returns what a command's --json prints."""

    def decorate(function: Callable[P, Result]) -> Callable[P, Result]:
        @functools.wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> Result:
            result = function(*args, **kwargs)
            return Shown(result, show(result), result.get("plot")) if in_notebook() else result

        return call

    return decorate
