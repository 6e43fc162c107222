"""The picture of a coordinate check."""

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from plugformer.analysis.drawings import write_picture
from plugformer.conformance.coordinates import STEPS, WIDTHS, Coordinates

MOST_NAMED = 7
"""Lines in the legend. The palette's eighth colour is grey, which is kept for the unnamed lines."""


def draw_coordinates(found: Coordinates, path: Path) -> None:
    """A line for each module, over its size at the narrowest width. The first that grow are named."""
    figure = Figure((6.4, 4), dpi=130, layout="constrained")
    axes, named, powers = figure.subplots(), found.growing[:MOST_NAMED], found.powers
    colours = dict(zip(named, matplotlib.color_sequences["tab10"], strict=False))
    for module, sizes in found.sizes.items():
        (line,) = axes.plot(WIDTHS, [size / sizes[0] for size in sizes], ".-", color="#bbbbbb")
        if module in named:
            line.set(color=colours[module], label=f"{module}: width^{powers[module]:.2f}", zorder=3)
    axes.set_xscale("log", base=2)
    axes.set_yscale("log", base=2)
    low, high = axes.get_ylim()
    axes.set(xlabel="width", ylabel=f"mean |output| in {STEPS} steps, over that at width {WIDTHS[0]}")
    axes.set_ylim(min(low, 0.5), max(high, 4))
    axes.set_xticks(WIDTHS, list(map(str, WIDTHS)))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.yaxis.set_major_formatter("{x:g}")
    axes.set_title(" ".join(found.overrides), parse_math=False, wrap=True, fontsize=10)
    if named:
        axes.legend(fontsize=7, title="The first that grow", title_fontsize=7)
    write_picture(figure, path)
