"""The text and the meter, live in a Jupyter cell."""

import time
from typing import Any

from kvgpt.common.console import is_quiet, printable
from kvgpt.common.display import html_text, in_notebook
from kvgpt.decoding.report import Report

REDRAW_SECONDS = 0.1
SHOWN = 2000  # characters, from the end of the text


class _Meter:
    """It appears only once there is something to wait for, so quick calls leave no output."""

    def __init__(self) -> None:
        self.drawn = time.monotonic()
        self.display: Any = None

    def __call__(self, report: Report, row: int, text: str) -> None:
        ended = all(completion.finish_reason for completion in report.completions)
        if ended and self.display:
            self.draw(report.meter())  # the report has the text
        elif not ended and time.monotonic() - self.drawn > REDRAW_SECONDS:
            self.draw(f"{printable(report.completions[0].text[-SHOWN:])}\n\n{report.meter()}")

    def draw(self, text: str) -> None:
        from IPython.display import HTML, display

        if self.display is None:
            self.display = display(HTML(html_text(text)), display_id=True)
        else:
            self.display.update(HTML(html_text(text)))
        self.drawn = time.monotonic()


def meter_in_a_notebook() -> _Meter | None:
    return _Meter() if in_notebook() and not is_quiet() else None
