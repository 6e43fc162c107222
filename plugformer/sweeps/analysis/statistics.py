"""Intervals and verdicts over seeds: Student's t on paired values, with Holm's correction."""

import math
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations, product
from statistics import fmean

import numpy as np
from scipy.special import nctdtr, stdtr, stdtrit  # scipy.stats wraps these, and takes a second longer to import

ALPHA = 0.05
POWER, MOST_SEEDS_NEEDED = 0.8, 1000
ROUNDING = 1e-5
"""Two ways to compute one function agree to this share of its value, so a smaller difference is none."""
BASELINE, BETTER, WORSE, UNDETECTED = "baseline", "better", "worse", "no detectable difference"

Scores = Mapping[int, float]
"""A metric by seed."""
Levels = Mapping[str, str]
"""An arm's level of each factor that it sets."""


@dataclass(frozen=True)
class Estimate:
    """A mean and its 95% interval. What too few values leave undefined is None."""

    n: int = 0
    mean: float | None = None
    ci_low: float | None = None
    ci_high: float | None = None

    @property
    def margin(self) -> float | None:
        return None if self.ci_high is None or self.mean is None else self.ci_high - self.mean


@dataclass(frozen=True)
class Finding(Estimate):
    p: float | None = None
    """Corrected for the other findings of its family."""
    detectable: float | None = None
    """The size that the mean had to exceed, with this spread, to be called better or worse."""
    verdict: str | None = None
    seeds_needed: int | None = None
    """Without a verdict: the seeds that would give one with POWER, if the mean and the spread are the true ones."""


@dataclass(frozen=True)
class Contrast:
    """A weighted sum of arms' scores, taken within each seed so that what the arms share cancels."""

    values: list[float]
    rounding: float
    higher_is_better: bool

    @classmethod
    def of(cls, terms: Sequence[tuple[float, Scores]], higher_is_better: bool = False) -> "Contrast":
        seeds = [seed for seed in terms[0][1] if all(seed in scores for _, scores in terms)]
        values = [math.fsum(weight * scores[seed] for weight, scores in terms) for seed in seeds]
        size = max((abs(scores[seed]) for _, scores in terms for seed in seeds), default=0.0)
        return cls(values, ROUNDING * size, higher_is_better)

    def p_value(self) -> float:
        mean, error = abs(fmean(self.values)), _standard_error(self.values)
        if mean <= self.rounding:
            return 1.0
        return 2 * float(stdtr(len(self.values) - 1, -mean / error)) if error else 0.0


def estimate(values: Sequence[float]) -> Estimate:
    if len(values) < 2:
        return Estimate(len(values), values[0] if values else None)
    mean, margin = fmean(values), _margin(values, ALPHA)
    return Estimate(len(values), mean, mean - margin, mean + margin)


def judge(family: Sequence[Contrast], counts_seeds: bool = False) -> list[Finding]:
    """If no contrast has a true effect, the chance that any is called better or worse is at most ALPHA."""
    findings = [Finding(**vars(estimate(contrast.values))) for contrast in family]
    p_values = {i: contrast.p_value() for i, contrast in enumerate(family) if len(contrast.values) > 1}
    order = sorted(p_values, key=p_values.__getitem__)
    ranked, rivals = np.array([p_values[i] for i in order]), np.arange(len(order), 0, -1)
    corrected = np.minimum(1, np.maximum.accumulate(ranked * rivals))
    for rank, i in enumerate(order):
        contrast = family[i]
        # Each other contrast that passes without this one's help lowers the bar for it.
        passed = np.cumprod(np.delete(ranked, rank) * rivals[:-1] < ALPHA).sum()
        detectable = max(_margin(contrast.values, alpha := ALPHA / (len(order) - passed)), contrast.rounding)
        gained = (fmean(contrast.values) > 0) == contrast.higher_is_better
        verdict = UNDETECTED if corrected[rank] >= ALPHA else BETTER if gained else WORSE
        findings[i] = replace(findings[i], p=float(corrected[rank]), detectable=detectable, verdict=verdict)
        if verdict == UNDETECTED and counts_seeds:
            findings[i] = replace(findings[i], seeds_needed=seeds_needed(contrast, alpha))
    return findings


def seeds_needed(contrast: Contrast, alpha: float) -> int | None:
    """The total of seeds for a likely verdict. None with no difference to find, or beyond MOST_SEEDS_NEEDED."""
    had, mean = len(contrast.values), abs(fmean(contrast.values))
    if mean <= contrast.rounding:
        return None
    effect = mean / max(_standard_error(contrast.values) * math.sqrt(had), 1e-3 * mean)

    def enough(seeds: int) -> bool:
        """By the noncentral t. SciPy gives NaN far out in its tail, where the power is all but 1."""
        return not nctdtr(seeds - 1, effect * math.sqrt(seeds), stdtrit(seeds - 1, 1 - alpha / 2)) > 1 - POWER

    candidates = range(had + 1, MOST_SEEDS_NEEDED + 1)
    return next(iter(candidates[bisect_left(candidates, True, key=enough) :]), None)


def _standard_error(values: Sequence[float]) -> float:
    mean, n = fmean(values), len(values)
    return math.sqrt(math.fsum((value - mean) ** 2 for value in values) / (n - 1) / n)


def _margin(values: Sequence[float], alpha: float) -> float:
    return float(stdtrit(len(values) - 1, 1 - alpha / 2)) * _standard_error(values)


def effects(arms: Sequence[tuple[Levels, Scores]], higher_is_better: bool) -> Iterator[tuple[list[str], Contrast]]:
    """Each level, and each pair of levels of two factors, against the first arm's; averaged over the other factors.

    A pair's contrast is how far the two changes together depart from the sum of their separate effects. There are
    none unless the arms are every combination of at least two factors.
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
            signs = [{level: 1, first[factor]: -1} for factor, level in zip(chosen, changed, strict=True)]
            terms = [
                (share * math.prod(s.get(levels[f], 0) for f, s in zip(chosen, signs, strict=True)), scores)
                for levels, scores in arms
            ]
            yield list(changed), Contrast.of([term for term in terms if term[0]], higher_is_better)
