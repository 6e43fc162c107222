"""The look of the report's plots, and writing one as SVG to set inside a page."""

import io
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FormatStrFormatter, LogLocator, MaxNLocator, NullLocator

from plugformer.sweeps.reporting.tables import printable

STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "plugformer",
    "text.parse_math": False,
    "text.usetex": False,
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#888888",
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#ececec",
    "lines.markersize": 5,
}


@dataclass(frozen=True)
class Plot:
    caption: str
    svg: str


@contextmanager
def styled() -> Iterator[None]:
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the browser draws the text, with its own fonts
        yield


def log_scale(axes: Axes) -> None:
    """With plain numbers as labels, since the style sets no formulas."""
    axes.set_yscale("log")
    low, high = axes.get_ylim()
    decades = LogLocator(subs=(1, 2, 5) if high < 100 * low else (1,), numticks=6)
    axes.yaxis.set_major_locator(MaxNLocator(4) if high < 5 * low else decades)
    axes.yaxis.set_major_formatter(FormatStrFormatter("%.3g"))
    axes.yaxis.set_minor_locator(NullLocator())


def new_axes(x: str, y: str, *, width: float = 4.2, height: float = 2.8, left: float = 0.72) -> Axes:
    """Margins are in inches, and fixed: a layout engine would draw each figure twice."""
    box = (left / width, 0.48 / height, 1 - (left + 0.2) / width, 1 - 0.56 / height)
    axes: Axes = Figure((width, height)).add_axes(box, xlabel=printable(x), ylabel=printable(y))
    axes.yaxis.set_major_locator(MaxNLocator(5))
    return axes


def svg_of(axes: Axes) -> str:
    figure, text = axes.get_figure(), io.StringIO()
    assert isinstance(figure, Figure)
    figure.savefig(text, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    return re.sub(r'(?s).*?<svg .*?(viewBox="[^"]*").*?>', r'<svg role="img" \1>', text.getvalue(), count=1)
