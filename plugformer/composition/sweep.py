"""The keys that describe an ablation, as opposed to any one of its runs."""

from dataclasses import dataclass, fields
from typing import Annotated

from plugformer.composition.spec import Tree
from plugformer.registry.options import Bounds, check_options, options_of


@dataclass(frozen=True, kw_only=True)
class SweepSpec:
    seeds: Annotated[int, Bounds(at_least=1, at_most=10_000)] = 3
    """Each arm runs with `seed`, `seed` + 1, and so on."""


SWEEP_ROOTS = tuple(f.name for f in fields(SweepSpec))


def resolve_sweep(*trees: Tree) -> SweepSpec:
    given = {key: value for tree in trees for key, value in tree.items() if key in SWEEP_ROOTS}
    return SweepSpec(**check_options(options_of(SweepSpec), given, "", "ablate"))
