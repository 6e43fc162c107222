"""Compute multipliers and their trends, in simulated ladders with a known answer."""

import math

import numpy as np
import pytest

from plugformer.sweeps.analysis.compute_multipliers import Points, Unsupported, multipliers
from plugformer.sweeps.analysis.looks import level_after
from plugformer.sweeps.analysis.statistics import BETTER, UNDETECTED, WORSE, Look, t_tests

LADDERS = 1000
SAMPLING_ERROR = 3 * math.sqrt(0.05 * 0.95 / LADDERS)
COMPUTE = 1e11 * 3.0 ** np.arange(4)


def law(compute):
    return 1.1 + 0.8 * (compute / 1e11) ** -0.2


def simulated(random, multiplier, seeds=3, noise=0.005, compute=COMPUTE, cost=1):
    """A seed moves all its runs, and both arms at a size, and each run has noise of its own."""
    shared = 2 * noise * (random.normal(size=seeds) + random.normal(size=(len(compute), seeds)) / 2)
    return [
        Points(np.outer(spent, np.ones(seeds)), law(worth)[:, None] + shared + noise * random.normal(size=shared.shape))
        for spent, worth in ((compute, compute), (cost * compute, cost * compute * multiplier))
    ]


def judged(ladder):
    found = multipliers(*ladder)
    return t_tests([found.overall, found.trend], look=Look(level=level_after([], seeds=3)))


@pytest.mark.parametrize(
    ("multiplier", "seeds", "noise"),
    [(1.5, 3, 0.005), pytest.param(0.7, 5, 0.01, marks=pytest.mark.thorough), (2.0, 3, 0.001)],
)
def test_the_interval_covers_a_planted_multiplier_in_95_percent_of_ladders(multiplier, seeds, noise):
    random = np.random.default_rng(seeds)
    found = [judged(simulated(random, multiplier, seeds, noise))[0] for _ in range(LADDERS)]
    covered = np.mean([each.ci_low <= math.log(multiplier) <= each.ci_high for each in found])
    assert covered == pytest.approx(0.95, abs=SAMPLING_ERROR)


@pytest.mark.parametrize("seeds", [3, pytest.param(5, marks=pytest.mark.thorough)])
def test_identical_arms_show_a_trend_in_at_most_5_percent(seeds):
    random = np.random.default_rng(seeds)
    trends = [judged(simulated(random, 1, seeds))[1].verdict for _ in range(LADDERS)]
    assert 0.01 < np.mean([trend != UNDETECTED for trend in trends]) <= 0.05


@pytest.mark.parametrize(("power", "verdict"), [(0.15, BETTER), (-0.15, WORSE)])
def test_a_planted_trend_is_found(power, verdict):
    _, trend = judged(simulated(np.random.default_rng(0), 1.5 * (COMPUTE / 1e11) ** power, noise=0.001))
    assert (trend.verdict, trend.mean) == (verdict, pytest.approx(power * math.log(10), abs=0.05))


def test_an_arm_that_costs_more_is_charged_for_it():
    found = multipliers(*simulated(np.random.default_rng(0), 0.8, noise=0, cost=2))
    assert np.exp(found.overall.values) == pytest.approx(0.8)
    assert found.extrapolated == [False, False, False, True]


def test_the_baseline_against_itself_is_1_however_the_curve_fits():
    bumpy = Points(COMPUTE[:, None], np.array([[2.0], [1.78], [1.7], [1.55]]))
    found = multipliers(bumpy, bumpy)
    assert found.overall.values == pytest.approx([0], abs=1e-12) and not any(found.extrapolated)


def test_a_size_that_is_far_beyond_the_baseline_is_left_out():
    found = multipliers(*simulated(np.random.default_rng(0), 20, noise=0))
    assert [each is None for each in found.by_size] == [False, False, False, True]


@pytest.mark.parametrize(
    ("compute", "scores", "gain", "reason"),
    [
        ([1, 10], [2, 1.8], 0.1, "needs 3 sizes"),
        ([1, 1.2, 1.5], [2, 1.9, 1.8], 0.1, "less than 2 times"),
        ([1, 10, 100], [2, 1.8, 1.9], 0.1, "does not get better"),
        ([1, 10, 100, 1000], [2, 1.99, 1.5, 1.49], 0.1, "do not lie on a power law"),
        ([1, 10, 100], [2, 1.9, 1.85], 0.5, "does not reach"),
    ],
)
def test_a_fit_that_the_data_cannot_support_is_declined(compute, scores, gain, reason):
    compute, scores = np.array(compute, float)[:, None], np.array(scores)[:, None]
    with pytest.raises(Unsupported, match=reason):
        multipliers(Points(compute, scores), Points(compute, scores - gain))
