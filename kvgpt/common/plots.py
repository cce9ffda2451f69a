"""One look for every figure."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from kvgpt.common.files import atomic

STYLE = {
    "axes.spines.top": False, "axes.spines.right": False, "axes.grid": True, "grid.alpha": 0.25,
    "axes.axisbelow": True, "legend.frameon": False, "font.size": 11, "axes.titlesize": 11,
    "text.parse_math": False,  # a model's name is text, even with a $ in it
}  # fmt: skip


@contextmanager
def page(path: Path, title: str, size: tuple[float, float]) -> Iterator[Any]:
    """Yield an empty figure, and then save it to `path`."""
    import matplotlib
    from matplotlib.figure import Figure

    with matplotlib.rc_context(STYLE):  # type: ignore[arg-type]
        sheet = Figure(figsize=size, layout="constrained")
        yield sheet
        if title:
            sheet.suptitle(title)
        with atomic(path) as scratch:
            sheet.savefig(scratch, dpi=110)


@contextmanager
def figure(
    path: Path, panels: int, title: str = "", width: float = 6, height: float = 4, **grid: Any
) -> Iterator[list[Any]]:
    """Likewise, a row of axes."""
    with page(path, title, (width * panels, height)) as sheet:
        yield list(sheet.subplots(1, panels, squeeze=False, **grid)[0])


def log_axis(axis: Any, ticks: list[Any] | None = None) -> None:
    """Label a logarithmic axis with plain numbers."""
    from matplotlib import ticker

    axis.axes.set(**{f"{axis.axis_name}scale": "log"})
    axis.set_major_locator(ticker.FixedLocator(ticks) if ticks else ticker.LogLocator())
    axis.set_major_formatter(ticker.StrMethodFormatter("{x:,.10g}"))
    axis.set_minor_formatter(ticker.NullFormatter())
