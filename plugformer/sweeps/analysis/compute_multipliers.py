"""Compute multipliers: how much compute the baseline needs to reach an arm's score, over the arm's own.

A scaling law, a power law with a floor, is fitted through the baseline's sizes. At each size, the arm's paired
difference is turned into compute along that curve, so the curve's misfit cancels and an arm that equals the baseline
gets exactly 1. Confidence intervals come from the jackknife: all of this is done again without each seed in turn.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.special import exprel

from plugformer.sweeps.analysis.statistics import ROUNDING, Contrast

FEWEST_SIZES = 3
LEAST_SPAN = 2
"""The largest size's compute over the smallest's."""
FURTHEST = 10
"""The curve is extrapolated by at most this factor beyond the compute that the baseline was run at."""
OUT_OF_REACH = (
    f"the baseline's curve does not reach the arm's score within {FURTHEST} times the compute tried, or does so only "
    "thanks to one seed. More seeds or sizes may help"
)
WORST_MISFIT = 0.1
"""The largest residual allowed, as a share of how far the baseline's score falls over the sizes."""
EXPONENTS = np.linspace(-1, 1.5, 1001)
"""The exponents that are tried. A few sizes cannot pin the floor down, so the curve may bend either way."""

Array = NDArray[np.float64]


class Unsupported(Exception):
    """The data cannot support a fit. The message says why."""


@dataclass(frozen=True)
class Points:
    """An arm's runs, as [sizes, seeds] arrays. A lower score is better."""

    compute: Array
    scores: Array

    def means(self, seeds: NDArray[np.bool_]) -> tuple[Array, Array]:
        """Of log compute and of the score, at each size."""
        return np.log(self.compute[:, seeds]).mean(1), self.scores[:, seeds].mean(1)


@dataclass(frozen=True)
class PowerLaw:
    """score = level + slope (1 - exp(-exponent x)) / exponent, where x is log compute less `centre`."""

    centre: float
    level: float
    slope: float
    exponent: float

    @classmethod
    def through(cls, log_compute: Array, scores: Array) -> "PowerLaw":
        """By least squares, which is linear for each exponent."""
        x = log_compute - log_compute.mean()
        shapes = x * exprel(-EXPONENTS[:, None] * x)
        centred, falls = shapes - shapes.mean(1, keepdims=True), scores - scores.mean()
        slopes = centred @ falls / np.square(centred).sum(1)
        best = np.square(slopes[:, None] * centred - falls).sum(1).argmin()
        level = scores.mean() - slopes[best] * shapes[best].mean()
        return cls(float(log_compute.mean()), float(level), float(slopes[best]), float(EXPONENTS[best]))

    def __call__(self, log_compute: Array) -> Array:
        x = log_compute - self.centre
        return np.asarray(self.level + self.slope * x * exprel(-self.exponent * x))

    def log_compute_for(self, scores: Array) -> Array:
        """NaN for a score that the curve never reaches."""
        shape = (scores - self.level) / self.slope
        with np.errstate(invalid="ignore", divide="ignore"):
            return self.centre + (-np.log1p(-self.exponent * shape) / self.exponent if self.exponent else shape)


@dataclass(frozen=True)
class Multipliers:
    """Logarithms of multipliers. A t-test on a contrast's values is the jackknife's test of its estimate."""

    curve: PowerLaw
    by_size: list[Contrast | None]
    """None where the baseline's curve would have to be followed too far."""
    extrapolated: list[bool]
    overall: Contrast
    """The mean over the sizes."""
    trend: Contrast | None
    """The change for each tenfold of compute."""


def multipliers(baseline: Points, arm: Points) -> Multipliers:
    every_seed = np.ones(baseline.scores.shape[1], dtype=bool)
    curve = _supported_curve(*baseline.means(every_seed))
    sizes, own_sizes = baseline.means(every_seed)[0], arm.means(every_seed)[0]
    subsets = [every_seed]
    if len(every_seed) > 1:
        subsets.extend(~np.eye(len(every_seed), dtype=bool))  # each row leaves one seed out
    logs = np.array([_log_multipliers(baseline, arm, seeds) for seeds in subsets])
    beyond = np.maximum(sizes.min() - (own_sizes + logs[0]), own_sizes + logs[0] - sizes.max())
    usable = np.isfinite(logs).all(0) & (beyond <= math.log(FURTHEST))
    if not usable.any():
        raise Unsupported(OUT_OF_REACH)
    decades = own_sizes[usable] / math.log(10)
    trend = _jackknife(np.polyfit(decades, logs[:, usable].T, 1)[0]) if np.ptp(decades) else None
    by_size = [_jackknife(column) if ok else None for column, ok in zip(logs.T, usable, strict=True)]
    return Multipliers(curve, by_size, (beyond > ROUNDING).tolist(), _jackknife(logs[:, usable].mean(1)), trend)


def refuse_few_sizes(count: int) -> None:
    if count < FEWEST_SIZES:
        raise Unsupported(f"a curve needs {FEWEST_SIZES} sizes that completed, and there are {count}")


def _supported_curve(log_compute: Array, scores: Array) -> PowerLaw:
    refuse_few_sizes(len(scores))
    if np.ptp(log_compute) < math.log(LEAST_SPAN):
        raise Unsupported(f"the sizes differ in compute by less than {LEAST_SPAN} times")
    if (np.diff(scores[log_compute.argsort()]) >= 0).any():
        raise Unsupported("the baseline does not get better with each step up in compute")
    curve = PowerLaw.through(log_compute, scores)
    if np.abs(curve(log_compute) - scores).max() > WORST_MISFIT * np.ptp(scores):
        raise Unsupported("the baseline's sizes do not lie on a power law")
    return curve


def _log_multipliers(baseline: Points, arm: Points, seeds: NDArray[np.bool_]) -> Array:
    (sizes, scores), (own_sizes, own_scores) = baseline.means(seeds), arm.means(seeds)
    if (curve := PowerLaw.through(sizes, scores)).slope >= 0:
        raise Unsupported("whether the baseline gets better with compute hangs on one seed")
    return curve.log_compute_for(curve(sizes) + own_scores - scores) - own_sizes


def _jackknife(estimates: Array) -> Contrast:
    """From the estimate over all seeds and those without each. The pseudo-values are centred on the first."""
    whole, partial = estimates[0], estimates[1:]
    values = whole + (len(partial) - 1) * (partial.mean() - partial) if len(partial) else estimates
    return Contrast(values.tolist(), ROUNDING, higher_is_better=True)
