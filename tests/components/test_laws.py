"""The seven laws over every pair of bundled components, and the kit's own checks on each."""

from itertools import combinations

import pytest
import torch

from plugformer.conformance import checks, composition_checks
from plugformer.conformance.selection import components_of
from plugformer.registry.discovery import installed
from support.grid import ARCHITECTURES, SLOTS, flat, pairwise, valid_pairs

GRID = [(f"architecture={a}", *flat(row)) for a in ARCHITECTURES for row in pairwise(a)]
MODEL_PARTS = [
    f"{kind}={name}"
    for kind, name in components_of("plugformer", installed())
    if kind in (*SLOTS, "architecture", "embedding", "head", "decoding", "processor")
]


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_grid_covers_every_valid_pair(architecture):
    met = {frozenset(pair) for row in pairwise(architecture) for pair in combinations(row, 2)}
    assert set(map(frozenset, valid_pairs(architecture))) <= met
    assert frozenset([("attention=lstm",), ("positional=learned",)]) in met
    assert frozenset([("attention=lstm",), ("positional=rope",)]) not in met


@pytest.mark.parametrize("overrides", GRID, ids=" ".join)
def test_laws(overrides, device):
    found = composition_checks(*overrides, device=device)
    assert {check.law.number for check in found} == set(range(3 if "encoder_only" in overrides[0] else 1, 8))
    for check in found:
        check()


@pytest.mark.parametrize("overrides", GRID[::12], ids=" ".join)
def test_laws_in_bfloat16(overrides, device):
    for check in composition_checks(*overrides, device=device, dtype=torch.bfloat16):
        check()


@pytest.mark.parametrize("part", MODEL_PARTS)
def test_every_bundled_part_passes_the_kit(part, device):
    """Plain options under the seven laws are the grid's job, so for its slots this runs what the kit adds."""
    found = checks(part, device=device)
    assert found
    for check in found:
        overrides = check.subject.overrides
        with_options = len(overrides) > 2 and not overrides[-1].startswith("backend=")
        in_grid = part.partition("=")[0] in SLOTS and check.law.number is not None
        if not in_grid or (with_options and "architecture=encoder_decoder" in overrides):
            check()
