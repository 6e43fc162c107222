"""What a ladder shows: each arm's compute multiplier, and whether its gain grows, holds or fades."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from plugformer.sweeps.analysis.compute_multipliers import Multipliers, Points, Unsupported, multipliers
from plugformer.sweeps.analysis.statistics import BETTER, WORSE, Contrast, Estimate, Finding, estimate, judge
from plugformer.sweeps.analysis.summary import ArmSummary, GroupSummary, Summary

COSTS = ("flops", "seconds")
GROWS, HOLDS, FADES, NO_TREND = "grows", "holds", "fades", "none detectable"


@dataclass(eq=False)
class Fit:
    """An arm against its baseline, by one measure of compute. Findings and estimates are of logarithms."""

    sizes: list[str] = field(default_factory=list)
    """The sizes that both the arm and its baseline completed."""
    found: Multipliers | None = None
    declined: str | None = None
    """Why there is no fit."""
    overall: Finding = field(default_factory=Finding)
    slope: Finding = field(default_factory=Finding)

    def at(self, size: str) -> tuple[Estimate, bool]:
        """The estimate at one size, and whether it is extrapolated."""
        if self.found is None or size not in self.sizes:
            return Estimate(), False
        contrast = self.found.by_size[place := self.sizes.index(size)]
        return (Estimate(), False) if contrast is None else (estimate(contrast.values), self.found.extrapolated[place])

    @property
    def extrapolated(self) -> bool:
        return any(self.at(size)[1] for size in self.sizes)

    @property
    def trend(self) -> str | None:
        """A multiplier holds if it is shown to differ from 1, and is not shown to change."""
        if self.slope.verdict is None:
            return None
        steady = HOLDS if self.overall.verdict in (BETTER, WORSE) else NO_TREND
        return {BETTER: GROWS, WORSE: FADES}.get(self.slope.verdict, steady)


@dataclass(eq=False)
class LadderArm:
    rungs: dict[str, ArmSummary]
    """By size."""
    fits: dict[str, Fit] = field(default_factory=dict)
    """By each of COSTS. The baseline has none."""

    @property
    def first(self) -> ArmSummary:
        return next(iter(self.rungs.values()))


@dataclass
class Ladder:
    """The groups that differ only in size."""

    groups: list[GroupSummary]
    arms: list[LadderArm]
    """The first is the baseline."""

    @property
    def name(self) -> str:
        return f"Scaling on {self.groups[0].group.problem}"


def ladders_of(summary: Summary) -> list[Ladder]:
    """For each cost, all the multipliers and trends of a sweep are one family of tests."""
    by_problem: dict[str, list[GroupSummary]] = {}
    for each in summary.groups:
        if each.arms[0].arm.size:
            by_problem.setdefault(each.group.problem, []).append(each)
    ladders = [_ladder(groups) for groups in by_problem.values()]
    for cost in COSTS:
        family: list[tuple[Fit, str, Contrast]] = []
        for fit in (arm.fits[cost] for ladder in ladders for arm in ladder.arms[1:]):
            tested = {} if fit.found is None else {"overall": fit.found.overall, "slope": fit.found.trend}
            family += [(fit, name, contrast) for name, contrast in tested.items() if contrast is not None]
        for (fit, name, _), finding in zip(family, judge([contrast for *_, contrast in family]), strict=True):
            setattr(fit, name, finding)
    return ladders


def ratios(found: Estimate) -> tuple[float | None, ...]:
    """The estimate and the ends of its interval, from their logarithms."""
    return tuple(None if log is None else math.exp(min(log, 700)) for log in (found.mean, found.ci_low, found.ci_high))


def _ladder(groups: list[GroupSummary]) -> Ladder:
    arms: dict[tuple[str, ...], LadderArm] = {}
    for arm in (arm for each in groups for arm in each.arms):
        arms.setdefault(tuple(arm.arm.unsized), LadderArm({})).rungs[arm.arm.size] = arm
    baseline, *others = arms.values()
    for other in others:
        other.fits = {cost: _fit(baseline, other, cost) for cost in COSTS}
    return Ladder(groups, [baseline, *others])


def _fit(baseline: LadderArm, arm: LadderArm, cost: str) -> Fit:
    runs = {size: [_runs(each.rungs.get(size), cost) for each in (baseline, arm)] for size in baseline.rungs}
    sizes = [size for size, (theirs, ours) in runs.items() if theirs.keys() & ours.keys()]
    seeds = sorted(set.intersection(*(set(side) for size in sizes for side in runs[size]))) if sizes else []
    try:
        if not _one_metric([baseline.rungs[size] for size in sizes]):
            raise Unsupported("the sizes are not scored by one metric on the same targets")
        if not seeds:
            raise Unsupported("no seed has trained to completion at each size")
        sides = (np.array([[runs[size][side][seed] for seed in seeds] for size in sizes]) for side in (0, 1))
        return Fit(sizes, multipliers(*(Points(side[..., 0], side[..., 1]) for side in sides)))
    except Unsupported as reason:
        return Fit(sizes, declined=str(reason))


def _runs(arm: ArmSummary | None, cost: str) -> dict[int, tuple[float, float]]:
    """By seed, the compute and the score, with the sign that makes lower better."""
    if arm is None:
        return {}
    sign, spent = -1 if arm.group.higher_is_better else 1, {run.seed: o.spent[cost] for run, o in arm.counted}
    return {seed: (compute, sign * score) for seed, score in arm.scores.items() if (compute := spent[seed])}


def _one_metric(rungs: Sequence[ArmSummary]) -> bool:
    return len({(rung.group.metric, rung.arm.identity(rung.group.metric)) for rung in rungs}) < 2
