"""Intervals and verdicts over seeds."""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean

from scipy import stats

LEVEL = 0.95


def interval(values: Sequence[float]) -> tuple[float | None, float | None, float | None]:
    """The mean and Student's 95% interval for it; None where there are too few values."""
    if len(values) < 2:
        return (values[0] if values else None), None, None
    mean, half = fmean(values), float(stats.t.ppf((1 + LEVEL) / 2, len(values) - 1) * stats.sem(values))
    return mean, mean - half, mean + half


def verdicts(arms: Sequence[Mapping[int, float]]) -> list[str | None]:
    """Each arm's losses by seed against the first arm's: paired t-tests, with Holm's correction."""
    differences = {i: [arm[seed] - arms[0][seed] for seed in arm if seed in arms[0]] for i, arm in enumerate(arms)}
    p_values = {i: _p_value(paired) for i, paired in differences.items() if i and len(paired) > 1}
    found: list[str | None] = ["baseline", *[None] * (len(arms) - 1)]
    significant = True
    for rank, i in enumerate(sorted(p_values, key=p_values.__getitem__)):
        significant = significant and p_values[i] * (len(p_values) - rank) < 1 - LEVEL
        found[i] = ("better" if fmean(differences[i]) < 0 else "worse") if significant else "no detectable difference"
    return found


def _p_value(differences: Sequence[float]) -> float:
    if math.isclose(min(differences), max(differences), abs_tol=1e-12):  # no spread, so the test is undefined
        return 1.0 if abs(differences[0]) < 1e-6 else 0.0
    return float(stats.ttest_1samp(differences, 0).pvalue)
