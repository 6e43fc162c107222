"""The seven laws over every pair of bundled components, and the kit's own checks on each."""

from collections import defaultdict
from itertools import combinations

import pytest
import torch

from plugformer.composition.overrides import quoted
from plugformer.conformance import checks, composition_checks
from plugformer.conformance.selection import components_of
from plugformer.registry.discovery import installed
from support.grid import ARCHITECTURES, SLOTS, flat, pairwise, valid_pairs
from support.kit import quickly

GRID = [(f"architecture={a}", *flat(row)) for a in ARCHITECTURES for row in pairwise(a)]
ONE_IN = {"decoder_only": 1, "encoder_only": 2, "encoder_decoder": 3}
"""Every pair meets in a decoder. Without --thorough, the other architectures get a sample."""
MODEL_PARTS = [
    f"{kind}={name}"
    for kind, name in components_of("plugformer", installed())
    if kind in (*SLOTS, "architecture", "embedding", "head", "parametrization", "decoding", "processor")
]


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_grid_covers_every_valid_pair(architecture):
    met = {frozenset(pair) for row in pairwise(architecture) for pair in combinations(row, 2)}
    assert set(map(frozenset, valid_pairs(architecture))) <= met
    assert frozenset([("attention=lstm",), ("positional=learned",)]) in met
    assert frozenset([("attention=lstm",), ("positional=rope",)]) not in met
    assert frozenset([("attention=differential",), ("modifiers.sinks=true",)]) in met
    hybrid = frozenset(
        [("attention=gated_delta",), ("feedforward=moe", "feedforward.experts=4", "feedforward.shared=1")]
    )
    assert (hybrid in met) == (architecture == "decoder_only")


@pytest.mark.gpu_sample(3)
@pytest.mark.parametrize("overrides", GRID, ids=" ".join)
def test_laws(overrides, device, thorough):
    row = GRID.index(overrides)
    if row % ONE_IN[overrides[0].partition("=")[2]] and not thorough:
        pytest.skip("not in the sample")
    found = composition_checks(*overrides, device=device, thorough=thorough or row % 20 == 0)
    assert {check.law.number for check in found} == set(range(3 if "encoder_only" in overrides[0] else 1, 8))
    if row % 5 and not thorough:  # finite differences are slowest with two stacks, and each pair has had them in one
        found = quickly(c for c in found if c.law.name != "derivatives" or "encoder_decoder" not in overrides[0])
    for check in found:
        assert check() is None


@pytest.mark.parametrize("overrides", GRID[::20], ids=" ".join)
def test_laws_in_bfloat16(overrides, device):
    for check in composition_checks(*overrides, device=device, dtype=torch.bfloat16, thorough=False):
        check()


@pytest.mark.gpu_sample(4)
@pytest.mark.parametrize("part", MODEL_PARTS)
def test_every_bundled_part_passes_the_kit(part, device, tmp_path, thorough):
    """The grid has tried every architecture and backend, so each set of options is tried in one of them here."""
    (vectors := tmp_path / "vectors.txt").write_text("1 3\nthe 1 2 3\n")
    needed = {"embedding=word2vec": [f"embedding.path={quoted(vectors)}", "embedding.width=3"]}
    by_options = defaultdict(lambda: defaultdict(list))
    for check in checks(part, *needed.get(part, []), device=device):
        first, *rest = check.subject.overrides
        if part.startswith("backend=") or not any(text.startswith("backend=") for text in rest):
            by_options[tuple(rest)][first].append(check)
    assert by_options
    for index, by_architecture in enumerate(by_options.values()):
        found = by_architecture.get("architecture=decoder_only") or next(iter(by_architecture.values()))
        if not index and part.partition("=")[0] in SLOTS:  # the grid has tried the seven laws with default options
            found = [check for check in found if check.law.number is None]
        in_full = thorough or (part.startswith(("positional=", "backend=", "head=")) and not index)
        for check in found if in_full else quickly(found):
            check()
