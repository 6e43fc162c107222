"""The look of the report's plots, and writing one inside a page or as files for a paper."""

import io
import re
import textwrap
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FormatStrFormatter, LogLocator, MaxNLocator, NullLocator

from plugformer.sweeps.reporting.tables import printable
from plugformer.utils.storage import replacing

STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "plugformer",
    "pdf.fonttype": 42,  # conferences refuse Type 3 fonts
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
UNDATED = {"svg": dict.fromkeys(("Creator", "Date", "Format", "Type")), "pdf": {"CreationDate": None}}
"""Metadata for each format, so that the same results give the same file."""


@dataclass(frozen=True)
class Plot:
    caption: str
    svg: str
    name: str
    """The name of its files, without their suffixes."""
    axes: Axes
    legend: Mapping[str, str] = field(default_factory=dict)
    """Each colour's arm. The page has one legend for several plots, and each file gets its own."""

    def write(self, folder: Path, prefix: str) -> None:
        """As PDF and SVG."""
        figure = _figure_of(self.axes)
        with styled():
            labels = [
                textwrap.fill(printable(label), 48, max_lines=2, placeholder="…") for label in self.legend.values()
            ]
            if labels:
                across = max(1, int(figure.get_figwidth() / (0.45 + 0.062 * max(map(len, labels)))))
                handles = [Line2D([], [], color=colour, marker="o") for colour in self.legend]
                marks, meanings = self.axes.get_legend_handles_labels()
                place: dict[str, Any] = {"bbox_to_anchor": (0.5, 0.98), "ncols": across, "borderaxespad": 0}
                figure.legend(
                    [*handles, *marks],
                    [*labels, *meanings],
                    loc="lower center",
                    frameon=False,
                    fontsize=8,
                    handlelength=1.4,
                    **place,
                )
            box = figure.get_tightbbox().padded(0.04)
            for form, metadata in UNDATED.items():
                with replacing(folder / f"{slug(f'{prefix} {self.name}')}.{form}") as temporary:
                    figure.savefig(temporary, format=form, bbox_inches=box, metadata=metadata)


def slug(text: str) -> str:
    """For the name of a file or a label."""
    return re.sub(r"[^a-z0-9]+", "-", text.lower()).strip("-")


@contextmanager
def styled() -> Iterator[None]:
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the browser draws the text, with its own fonts
        yield


def log_scale(axes: Axes, side: Literal["x", "y"] = "y") -> None:
    """Make an axis logarithmic, with plain numbers as tick labels, since STYLE turns off math text."""
    axes.set(**{f"{side}scale": "log"})
    axis, (low, high) = (axes.xaxis, axes.get_xlim()) if side == "x" else (axes.yaxis, axes.get_ylim())
    if high < 5 * low:
        axis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    elif high < 100 * low:
        axis.set_major_locator(LogLocator(subs=(1, 3) if side == "x" else (1, 2, 5), numticks=6))
    else:
        axis.set_major_locator(LogLocator(subs=(1,), numticks=6))
    axis.set_major_formatter(FormatStrFormatter("%.3g"))
    axis.set_minor_locator(NullLocator())


def new_axes(x: str, y: str, *, width: float = 4.2, height: float = 2.8, left: float = 0.72) -> Axes:
    """Margins are in inches, and fixed: a layout engine would draw each figure twice."""
    box = (left / width, 0.48 / height, 1 - (left + 0.2) / width, 1 - 0.56 / height)
    axes: Axes = Figure((width, height)).add_axes(box, xlabel=printable(x), ylabel=printable(y))
    axes.yaxis.set_major_locator(MaxNLocator(5))
    return axes


def svg_of(axes: Axes) -> str:
    """The figure as an <svg> element without a fixed size, to go inside HTML."""
    text = io.StringIO()
    _figure_of(axes).savefig(text, format="svg", metadata=UNDATED["svg"])
    return re.sub(r'(?s).*?<svg .*?(viewBox="[^"]*").*?>', r'<svg role="img" \1>', text.getvalue(), count=1)


def _figure_of(axes: Axes) -> Figure:
    figure = axes.get_figure()
    assert isinstance(figure, Figure)
    return figure
