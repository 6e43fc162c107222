import math
from itertools import product

import numpy as np
import pytest
from scipy import stats

from plugformer.sweeps.analysis.statistics import UNDETECTED, Contrast, estimate, factorial_effects, t_tests

SWEEPS = 4000
SAMPLING_ERROR = 3 * math.sqrt(0.05 * 0.95 / SWEEPS)


def against_first(arms, higher=False):
    scores = [arm if isinstance(arm, dict) else dict(enumerate(map(float, arm))) for arm in arms]
    return t_tests([Contrast.of([(1, arm), (-1, scores[0])], higher) for arm in scores[1:]])


def simulated(random, arms, seeds):
    """Each seed moves all the arms together, and each run has noise of its own."""
    return 2 + 0.05 * random.normal(size=seeds) + 0.02 * random.normal(size=(arms, seeds))


def test_an_interval_is_students():
    values = [2.31, 2.27, 2.40, 2.35]
    found = estimate(values)
    assert (found.ci_low, found.ci_high) == pytest.approx(stats.t.interval(0.95, 3, np.mean(values), stats.sem(values)))


def test_p_values_are_scipys_paired_test_under_holms_correction():
    arms = simulated(np.random.default_rng(0), 4, 5) + np.array([[0], [0.02], [-0.2], [0.06]])
    tests = [stats.ttest_rel(arm, arms[0]) for arm in arms[1:]]
    small, middle, large = sorted(test.pvalue for test in tests)
    holm = {small: 3 * small, middle: max(3 * small, 2 * middle), large: max(3 * small, 2 * middle, large)}
    for found, test in zip(against_first(arms), tests, strict=True):
        assert found.p == pytest.approx(min(1, holm[test.pvalue]))
        assert (found.ci_low, found.ci_high) == pytest.approx(tuple(test.confidence_interval()))


@pytest.mark.parametrize(("arms", "seeds"), [(2, 3), (5, 3), (3, 10)])
def test_identical_arms_are_called_different_in_at_most_5_percent_of_sweeps(arms, seeds):
    random = np.random.default_rng(seeds)
    sweeps = [against_first(simulated(random, arms, seeds)) for _ in range(SWEEPS)]
    alarms = np.mean([any(found.verdict != UNDETECTED for found in sweep) for sweep in sweeps])
    assert 0.025 < alarms <= 0.05 + SAMPLING_ERROR


@pytest.mark.parametrize("seeds", [2, 3, 10])
def test_intervals_cover_95_percent(seeds):
    random = np.random.default_rng(seeds)
    sweeps = [simulated(random, 2, seeds) + np.array([[0], [0.1]]) for _ in range(SWEEPS)]
    means, differences = [estimate(list(s[0])) for s in sweeps], [against_first(s)[0] for s in sweeps]
    for found, truth in ((means, 2), (differences, 0.1)):
        assert np.mean([f.ci_low <= truth <= f.ci_high for f in found]) == pytest.approx(0.95, abs=SAMPLING_ERROR)


def test_the_detectable_difference_is_where_the_verdict_turns():
    random = np.random.default_rng(0)
    for _ in range(100):
        arms = simulated(random, 4, 4) + 0.08 * random.normal(size=(4, 1))
        found = against_first(arms)[0]
        for scale, verdict in ((1.001, "worse"), (-1.001, "better"), (0.999, UNDETECTED)):
            moved = [arms[0], arms[1] - found.mean + scale * found.detectable, *arms[2:]]
            assert against_first(moved)[0].verdict == verdict


@pytest.mark.parametrize(
    ("baseline", "arm", "verdict"),
    [
        ([2.1, 2.2, 2.3], [2.1, 2.2, 2.3], UNDETECTED),
        ([2.0, 2.0, 2.0], [2.0, 2.0, 2.0], UNDETECTED),
        ([0.0, 0.0, 0.0], [0.0, 0.0, 0.0], UNDETECTED),
        ([2.0, 2.0, 2.0], [2.000001, 2.000001, 2.000001], UNDETECTED),
        ([2.0, 3.0, 4.0], [2.5, 3.5, 4.5], "worse"),
        ([2.0, 3.0, 4.0], [1.9, 2.89, 3.91], "better"),
        ([2.0], [1.0], None),
        ([2.0, 2.1], [], None),
        ({0: 2.0, 1: 2.1}, {1: 1.0, 2: 1.1}, None),
    ],
)
def test_verdicts_at_the_edges(baseline, arm, verdict):
    (found,) = against_first([baseline, arm])
    assert found.verdict == verdict
    assert all(math.isfinite(value) for value in vars(found).values() if isinstance(value, float))


def test_higher_may_be_better():
    assert against_first([[0.5, 0.6, 0.7], [0.7, 0.81, 0.89]], higher=True)[0].verdict == "better"


def test_effects_recover_the_terms_of_a_known_model():
    def loss(a, b, c, seed):
        return seed + {"a0": 0, "a1": 1, "a2": 10}[a] + 100 * (b == "b1") + 6 * (a == "a1" and b == "b1")

    cells = product(["a0", "a1", "a2"], ["b0", "b1"], ["c0", "c1"])
    arms = [(dict(zip("abc", cell, strict=True)), {seed: loss(*cell, seed) for seed in range(2)}) for cell in cells]
    found = {" ".join(levels): contrast.values for levels, contrast in factorial_effects(arms, False)}
    expected = dict.fromkeys(found, 0) | {"a1": 1 + 6 / 2, "a2": 10, "b1": 100 + 6 / 3, "a1 b1": 6}
    assert len(found) == 4 + 5
    assert found == {name: pytest.approx([value, value]) for name, value in expected.items()}
    assert not list(factorial_effects(arms[:-1], False))


def test_a_factor_that_an_arm_leaves_unset_is_at_a_level_of_its_own():
    arms = [({"a": "a1", "b": "b1"}, {0: 11}), ({"a": "a1"}, {0: 1}), ({"b": "b1"}, {0: 10}), ({}, {0: 0})]

    def found(arms):
        return {" ".join(levels): contrast.values for levels, contrast in factorial_effects(arms, False)}

    assert found(arms) == {"default a": [-1], "default b": [-10], "default a default b": [0]}
    assert found(arms[::-1]) == {"a1": [1], "b1": [10], "b1 a1": [0]}
    assert not found([*arms[:3], ({"c": "c1"}, {0: 100})])  # c would pass for an effect of a and b


@pytest.mark.parametrize("values", [[0.1, -0.02, 0.04], [0.3, -0.2, 0.1, 0.02], [0.1, 0.04]])
def test_the_seeds_needed_are_the_fewest_with_80_percent_power(values):
    (found,) = t_tests([Contrast(values, 0, True)], counts_seeds=True)

    def power(seeds):
        drawn = np.random.default_rng(0).normal(np.mean(values), np.std(values, ddof=1), (40_000, seeds))
        return np.mean(stats.ttest_1samp(drawn, 0, axis=1).pvalue < 0.05)

    assert found.verdict == UNDETECTED
    assert power(found.seeds_needed - 1) - 0.006 < 0.8 < power(found.seeds_needed) + 0.006


@pytest.mark.parametrize("values", [[0.0, 0.0], [1.0, -0.999], [1.0, 1.01, 1.02]])
def test_no_seeds_are_asked_for_where_none_would_help(values):
    assert t_tests([Contrast(values, 1e-9, True)], counts_seeds=True)[0].seeds_needed is None
