"""Sampling test cases by a hash of each, so that adding a case never changes which of the others are run."""

import math
from itertools import combinations

from plugformer.components.seeds import derive


def in_sample(case, one_in, purpose=""):
    """True for about one case in `one_in`. Samples for different purposes are independent. `case` is hashed by repr."""
    return derive(purpose, case) % one_in == 0


def sample(cases, one_in, key=str):
    """Exactly one in `one_in`, rounded up, for a list so short that `in_sample` might take none of it.

    A new case can displace at most one that was chosen.
    """
    return sorted(cases, key=lambda case: derive(key(case)))[: math.ceil(len(cases) / one_in)]


def covering(cases, strength=1):
    """The names of a few cases in which each value is seen, or with a `strength` of 2 each pair of values.

    `cases` gives each name its arguments.
    """
    meets = {name: set(combinations(map(repr, cases[name].items()), strength)) for name in sorted(cases, key=derive)}
    chosen = []
    while any(meets.values()):
        chosen.append(best := max(meets, key=lambda name: len(meets[name])))
        meets = {name: its - meets[best] for name, its in meets.items()}
    return chosen


def pick(cases, seed):
    """One case for each seed. A new case takes over some seeds, and every other seed keeps its case."""
    return min(cases, key=lambda case: derive(seed, case))
