"""A ladder's plots: the score against compute, and each arm's multiplier at each size."""

from collections.abc import Iterator

import numpy as np
from matplotlib.axes import Axes

from plugformer.sweeps.analysis.scaling import COSTS, Ladder, LadderArm, median_compute, ratios
from plugformer.sweeps.reporting.plots.comparison import PALETTE, SPENT, Plots
from plugformer.sweeps.reporting.plots.figures import Plot, log_scale, new_axes, styled


class ScalingPlots(Plots):
    """An arm has the colour that it has at the ladder's first size."""

    def __init__(self, ladder: Ladder) -> None:
        super().__init__(ladder.groups[0])
        self.ladder, self.arms = ladder, [arm for arm in ladder.arms if arm.first in self.coloured]

    def draw(self) -> tuple[list[Plot], list[Plot]]:
        with styled():
            return [*(plot for cost in COSTS for plot in self._against(cost)), *self._multipliers()], []

    def _against(self, cost: str) -> Iterator[Plot]:
        spent = "device-seconds" if cost == "seconds" and self.ladder.spans_devices else SPENT[cost]
        axes = new_axes(spent, self.metric)
        for arm in self.arms:
            rungs = [rung for rung in arm.rungs.values() if rung.scores and rung.spent.get(cost)]
            if points := sorted((median_compute(r, cost), r.quality.mean or 0, r.quality.margin or 0) for r in rungs):
                x, y, margins = zip(*points, strict=True)
                axes.errorbar(x, y, margins, fmt="o-", capsize=2, linewidth=1, color=self.colour(arm.first))
        if axes.lines:
            extended = self._extend_baseline(axes, cost)
            log_scale(axes, "x")
            caption = f"{self.metric} against {spent}."
            if extended:
                caption += " The dashes are extrapolated."
            yield self.plot(f"scaling-{cost}", caption, axes)

    def _extend_baseline(self, axes: Axes, cost: str) -> bool:
        """Draw the baseline's scaling law as far as any multiplier extrapolates it. Returns whether any does."""
        fits = [(arm, arm.fits[cost]) for arm in self.arms[1:] if arm.fits[cost].extrapolated]
        if not fits or (found := fits[0][1].found) is None:
            return False
        ran = np.log([median_compute(self.ladder.arms[0].rungs[size], cost) for size in fits[0][1].sizes])
        logs = (
            (median_compute(arm.rungs[size], cost), fit.at(size)[0].mean) for arm, fit in fits for size in fit.sizes
        )
        reached = [np.log(compute) + log for compute, log in logs if log is not None]
        axes.plot([], [], "--", color=PALETTE[0], linewidth=1, label="extrapolated")
        sign = -1 if self.group_summary.group.higher_is_better else 1
        for ends in ((min(reached), ran.min()), (ran.max(), max(reached))):
            if ends[0] < ends[1]:
                x = np.linspace(*ends, 20)
                axes.plot(np.exp(x), sign * found.curve(x), "--", color=PALETTE[0], linewidth=1)
        return True

    def _multipliers(self) -> Iterator[Plot]:
        if not (arms := [arm for arm in self.arms[1:] if arm.fits["flops"].found]):
            return
        axes = new_axes(SPENT["flops"], "compute multiplier")
        axes.axhline(1, color=PALETTE[0], linewidth=1)
        for arm in arms:
            self._draw_multipliers(axes, arm)
        log_scale(axes, "x")
        log_scale(axes)
        caption = "The compute multiplier at each size; above 1 is a gain."
        if any(arm.fits["flops"].extrapolated for arm in arms):
            caption += " Hollow points are extrapolated."
            axes.plot([], [], "o", color=PALETTE[0], mfc="white", label="extrapolated")
        yield self.plot("multipliers", caption, axes)

    def _draw_multipliers(self, axes: Axes, arm: LadderArm) -> None:
        colour, line = self.colour(arm.first), []
        for size, rung in arm.rungs.items():
            found, extrapolated = arm.fits["flops"].at(size)
            mean, low, high = ratios(found)
            if mean is not None:
                point = (rung.spent["flops"], mean)
                line.append(point)
                bar = [[mean - (low or mean)], [(high or mean) - mean]]
                axes.errorbar(*point, bar, fmt="o", capsize=2, color=colour, mfc="white" if extrapolated else colour)
        axes.plot(*zip(*sorted(line), strict=True), color=colour, linewidth=1, zorder=1)
