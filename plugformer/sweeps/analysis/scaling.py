"""What a scaling ladder shows: each arm's compute multiplier, and whether its gain grows, holds or fades with size."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from plugformer.sweeps.analysis.compute_multipliers import Multipliers, Points, Unsupported, multipliers
from plugformer.sweeps.analysis.statistics import BETTER, WORSE, Contrast, Estimate, Finding, estimate, t_tests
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
    """The mean over the sizes."""
    slope: Finding = field(default_factory=Finding)
    """The change for each tenfold of compute."""

    def at(self, size: str) -> tuple[Estimate, bool]:
        """The estimate at one size, and whether it is extrapolated."""
        if self.found is None or size not in self.sizes:
            return Estimate(), False
        index = self.sizes.index(size)
        if (contrast := self.found.by_size[index]) is None:
            return Estimate(), False
        return estimate(contrast.values), self.found.extrapolated[index]

    @property
    def extrapolated(self) -> bool:
        return any(self.at(size)[1] for size in self.sizes)

    @property
    def trend(self) -> str | None:
        """A multiplier holds if it is shown to differ from 1, and is not shown to change."""
        if self.slope.verdict is None:
            return None
        if self.slope.verdict == BETTER:
            return GROWS
        if self.slope.verdict == WORSE:
            return FADES
        return HOLDS if self.overall.verdict in (BETTER, WORSE) else NO_TREND


@dataclass(eq=False)
class LadderArm:
    rungs: dict[str, ArmSummary]
    """The arm at each size."""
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
    for group_summary in summary.groups:
        if group_summary.arms[0].arm.size:
            by_problem.setdefault(group_summary.group.problem, []).append(group_summary)
    ladders = [_ladder(groups) for groups in by_problem.values()]
    for cost in COSTS:
        family: list[tuple[Fit, str, Contrast]] = []
        for fit in (arm.fits[cost] for ladder in ladders for arm in ladder.arms[1:]):
            tested = {} if fit.found is None else {"overall": fit.found.overall, "slope": fit.found.trend}
            family += [(fit, name, contrast) for name, contrast in tested.items() if contrast is not None]
        for (fit, name, _), finding in zip(family, t_tests([contrast for *_, contrast in family]), strict=True):
            setattr(fit, name, finding)
    return ladders


def ratios(found: Estimate) -> tuple[float | None, ...]:
    """The estimate and the ends of its interval, from their logarithms."""
    return tuple(None if log is None else math.exp(min(log, 700)) for log in (found.mean, found.ci_low, found.ci_high))


def _ladder(groups: list[GroupSummary]) -> Ladder:
    arms: dict[tuple[str, ...], LadderArm] = {}
    for arm in (arm for group_summary in groups for arm in group_summary.arms):
        arms.setdefault(tuple(arm.arm.unsized), LadderArm({})).rungs[arm.arm.size] = arm
    baseline, *others = arms.values()
    for other in others:
        other.fits = {cost: _fit(baseline, other, cost) for cost in COSTS}
    return Ladder(groups, [baseline, *others])


def _fit(baseline: LadderArm, arm: LadderArm, cost: str) -> Fit:
    runs = {size: [_runs(side.rungs.get(size), cost) for side in (baseline, arm)] for size in baseline.rungs}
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
    sign = -1 if arm.group.higher_is_better else 1
    spent = {run.seed: outcome.spent[cost] for run, outcome in arm.counted}
    return {seed: (compute, sign * score) for seed, score in arm.scores.items() if (compute := spent[seed])}


def _one_metric(rungs: Sequence[ArmSummary]) -> bool:
    return len({(rung.group.metric, rung.arm.identity(rung.group.metric)) for rung in rungs}) < 2
