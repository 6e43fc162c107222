"""Plots of what `train.diagnostics` logged in one run: a line for each layer."""

from collections.abc import Iterator

import matplotlib
from matplotlib.ticker import MaxNLocator

from plugformer.sweeps.analysis.arms import ArmSummary
from plugformer.sweeps.outcomes import DIVERGED, Outcome
from plugformer.sweeps.reporting.plots.figures import Plot, log_scale, new_axes, styled, svg_of
from plugformer.training.diagnostics import ACTIVATION, LOGIT, UPDATE

LABELS = {
    ACTIVATION: "RMS of a layer's output",
    LOGIT: "largest attention logit",
    UPDATE: "update's norm / weights' norm",
    "grad_norm": "gradient norm",
}
MOST_NAMED = 6
"""Layers in a legend."""


def diagnosed_run(arm: ArmSummary) -> tuple[int, Outcome] | None:
    """The seed and outcome of a run with diagnostics: one that diverged, if there is one."""
    runs = [(run.seed, outcome) for run, outcome in arm.counted if outcome.result.get("diagnostics")]
    return max(runs, key=lambda pair: pair[1].status == DIVERGED, default=None)


def diagnostic_plots(outcome: Outcome) -> list[Plot]:
    with styled():
        return list(_plots(outcome))


def _plots(outcome: Outcome) -> Iterator[Plot]:
    whole = {"layer": "all layers", "quantity": "grad_norm", "curve": outcome.result.get("grad_norms", [])}
    series = [line for line in (*outcome.result["diagnostics"], whole) if line["curve"]]
    layers = list(dict.fromkeys(line["layer"] for line in series if line is not whole))
    shades = matplotlib.colormaps["viridis"]
    colours = {layer: shades(0.9 * index / max(1, len(layers) - 1)) for index, layer in enumerate(layers)}
    named = {layers[round(i * (len(layers) - 1) / (MOST_NAMED - 1))] for i in range(MOST_NAMED)} if layers else set()
    for quantity, label in LABELS.items():
        if not (lines := [line for line in series if line["quantity"] == quantity]):
            continue
        axes = new_axes("step", label, width=3.4, height=2.5)
        for line in lines:
            name = line["layer"] if line["layer"] in named else None
            axes.plot(*zip(*line["curve"], strict=True), color=colours.get(line["layer"], "#4d4d4d"), label=name)
        if all(value > 0 for line in lines for _, value in line["curve"]):
            log_scale(axes)
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        if named & {line["layer"] for line in lines}:
            axes.legend(fontsize=7, framealpha=0.8, edgecolor="none")
        yield Plot(f"{label[0].upper()}{label[1:]}.", svg_of(axes), quantity, axes)
