"""Main effects and interactions of a full grid, each as a contrast within seeds."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations, product

from plugformer.sweeps.analysis.statistics import Contrast, Scores

Levels = Mapping[str, str]
"""An arm's level of each factor that it sets."""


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
