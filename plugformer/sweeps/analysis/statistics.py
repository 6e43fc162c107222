"""Statistics over seeds: confidence intervals, paired t-tests with Holm correction, power, and factorial effects."""

import math
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations, product
from statistics import fmean

import numpy as np
from scipy.special import nctdtr, stdtr, stdtrit  # scipy.stats wraps these, and takes a second longer to import

ALPHA = 0.05
"""The significance level, for a whole family of tests."""
POWER, MOST_SEEDS_NEEDED = 0.8, 1000
ROUNDING = 1e-5
"""A relative difference below this is taken for floating-point rounding, and counts as no difference."""
BASELINE, BETTER, WORSE, UNDETECTED = "baseline", "better", "worse", "no detectable difference"

Scores = Mapping[int, float]
"""A metric by seed."""
Levels = Mapping[str, str]
"""An arm's level of each factor that it sets."""


@dataclass(frozen=True)
class Estimate:
    """A mean and its 95% confidence interval, by Student's t. A field is None if there are too few values for it."""

    n: int = 0
    mean: float | None = None
    ci_low: float | None = None
    ci_high: float | None = None

    @property
    def margin(self) -> float | None:
        return None if self.ci_high is None or self.mean is None else self.ci_high - self.mean


@dataclass(frozen=True)
class Finding(Estimate):
    """An estimate with the result of its significance test."""

    p: float | None = None
    """The p-value, after Holm correction for the other tests of its family."""
    detectable: float | None = None
    """The minimum detectable effect: what the mean had to exceed, with this spread, to be called better or worse."""
    verdict: str | None = None
    seeds_needed: int | None = None
    """Where no difference is detected: how many seeds would detect it with POWER, if mean and spread are as seen."""


@dataclass(frozen=True)
class Contrast:
    """A weighted sum of arms' scores, taken within each seed so that what the arms share cancels.

    With the weights 1 and -1, its values are the paired differences between two arms.
    """

    values: list[float]
    rounding: float
    """A mean up to this size counts as zero."""
    higher_is_better: bool

    @classmethod
    def of(cls, terms: Sequence[tuple[float, Scores]], higher_is_better: bool = False) -> "Contrast":
        seeds = [seed for seed in terms[0][1] if all(seed in scores for _, scores in terms)]
        values = [math.fsum(weight * scores[seed] for weight, scores in terms) for seed in seeds]
        size = max((abs(scores[seed]) for _, scores in terms for seed in seeds), default=0.0)
        return cls(values, ROUNDING * size, higher_is_better)

    def p_value(self) -> float:
        """Of a two-sided, paired t-test against a mean of zero."""
        mean, error = abs(fmean(self.values)), _standard_error(self.values)
        if mean <= self.rounding:
            return 1.0
        return 2 * float(stdtr(len(self.values) - 1, -mean / error)) if error else 0.0


def estimate(values: Sequence[float]) -> Estimate:
    if len(values) < 2:
        return Estimate(len(values), values[0] if values else None)
    mean, margin = fmean(values), _margin(values, ALPHA)
    return Estimate(len(values), mean, mean - margin, mean + margin)


def t_tests(family: Sequence[Contrast], counts_seeds: bool = False) -> list[Finding]:
    """A paired t-test of each contrast, with Holm correction for multiple comparisons (Holm 1979).

    If no contrast has a true effect, the chance that any is called better or worse is at most ALPHA. A contrast with
    fewer than two values is not tested. With `counts_seeds`, those without a detected difference get `seeds_needed`.
    """
    findings = [Finding(**vars(estimate(contrast.values))) for contrast in family]
    p_values = {i: contrast.p_value() for i, contrast in enumerate(family) if len(contrast.values) > 1}
    order = sorted(p_values, key=p_values.__getitem__)
    ascending = np.array([p_values[i] for i in order])
    holm_factors = np.arange(len(order), 0, -1)
    corrected = np.minimum(1, np.maximum.accumulate(ascending * holm_factors))
    for rank, i in enumerate(order):
        contrast, p = family[i], float(corrected[rank])
        # The level that this contrast must reach rises with each other one that Holm's procedure rejects before it.
        others_rejected = np.cumprod(np.delete(ascending, rank) * holm_factors[:-1] < ALPHA).sum()
        alpha = ALPHA / (len(order) - others_rejected)
        detectable = max(_margin(contrast.values, alpha), contrast.rounding)
        if p >= ALPHA:
            verdict = UNDETECTED
        elif (fmean(contrast.values) > 0) == contrast.higher_is_better:
            verdict = BETTER
        else:
            verdict = WORSE
        needed = seeds_needed(contrast, alpha) if counts_seeds and verdict == UNDETECTED else None
        findings[i] = replace(findings[i], p=p, detectable=detectable, verdict=verdict, seeds_needed=needed)
    return findings


def seeds_needed(contrast: Contrast, alpha: float) -> int | None:
    """Power analysis: how many seeds in all would detect this effect at level `alpha`, with probability POWER.

    None if there is no difference to find, or if it takes more than MOST_SEEDS_NEEDED.
    """
    had, mean = len(contrast.values), abs(fmean(contrast.values))
    if mean <= contrast.rounding:
        return None
    deviation = _standard_error(contrast.values) * math.sqrt(had)
    effect_size = mean / max(deviation, 1e-3 * mean)

    def enough(seeds: int) -> bool:
        """By the noncentral t. SciPy gives NaN far out in its tail, where the power is all but 1."""
        return not nctdtr(seeds - 1, effect_size * math.sqrt(seeds), stdtrit(seeds - 1, 1 - alpha / 2)) > 1 - POWER

    candidates = range(had + 1, MOST_SEEDS_NEEDED + 1)
    first = bisect_left(candidates, True, key=enough)
    return candidates[first] if first < len(candidates) else None


def _standard_error(values: Sequence[float]) -> float:
    mean, n = fmean(values), len(values)
    return math.sqrt(math.fsum((value - mean) ** 2 for value in values) / (n - 1) / n)


def _margin(values: Sequence[float], alpha: float) -> float:
    """Half the width of the confidence interval at level `alpha`."""
    return float(stdtrit(len(values) - 1, 1 - alpha / 2)) * _standard_error(values)


def factorial_effects(
    arms: Sequence[tuple[Levels, Scores]], higher_is_better: bool
) -> Iterator[tuple[list[str], Contrast]]:
    """The main effects and two-way interactions of a full factorial design, with the levels that each is about.

    A main effect is one level against the first arm's, averaged over the other factors. An interaction is how far two
    changes together depart from the sum of their main effects. There are none unless the arms are every combination
    of at least two factors.
    """
    unset = {factor: f"default {factor}" for levels, _ in arms for factor in levels}
    arms = [({**unset, **levels}, scores) for levels, scores in arms]
    first = arms[0][0]
    found = {factor: list(dict.fromkeys(levels[factor] for levels, _ in arms)) for factor in first}
    factors = {factor: levels for factor, levels in found.items() if len(levels) > 1}
    cells = {tuple(levels[factor] for factor in factors) for levels, _ in arms}
    if len(factors) < 2 or not len(arms) == len(cells) == math.prod(map(len, factors.values())):
        return
    for chosen in (*combinations(factors, 1), *combinations(factors, 2)):
        share = math.prod(len(factors[factor]) for factor in chosen) / len(arms)
        for changed in product(*(factors[factor][1:] for factor in chosen)):
            signs = {factor: {level: 1, first[factor]: -1} for factor, level in zip(chosen, changed, strict=True)}
            terms = []
            for levels, scores in arms:
                if sign := math.prod(signs[factor].get(levels[factor], 0) for factor in chosen):
                    terms.append((share * sign, scores))
            yield list(changed), Contrast.of(terms, higher_is_better)
