"""The seven laws over every pair of bundled components, and the kit's own checks on each."""

from collections import defaultdict
from itertools import combinations, product

import pytest
import torch

from plugformer.composition.overrides import quoted
from plugformer.conformance import checks, composition_checks
from plugformer.conformance.selection import components_of
from plugformer.registry.discovery import installed
from plugformer.registry.kinds import KINDS
from support.grid import ARCHITECTURES, SLOTS, choices, covering_rows, flat, pairwise, valid_pairs
from support.kit import assert_laws_hold, quickly
from support.sampling import in_sample, pick, sample

GRID = [(f"architecture={a}", *flat(row)) for a in ARCHITECTURES for row in pairwise(a)]
ONE_IN = {"architecture=decoder_only": 1, "architecture=encoder_only": 2, "architecture=encoder_decoder": 3}
"""Every pair meets in a decoder. Without --thorough, the other architectures get a sample."""
MODEL_PARTS = [
    f"{kind}={name}" for kind, name in components_of("plugformer", installed()) if KINDS[kind].part_of == "model"
]


def pytest_generate_tests(metafunc):
    if metafunc.function is test_laws:
        thorough = metafunc.config.getoption("--thorough")
        rows = [row for row in GRID if thorough or in_sample(row, ONE_IN[row[0]], "architecture")]
        metafunc.parametrize("overrides", rows, ids=" ".join)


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


def test_a_new_part_adds_rows_of_its_own_and_changes_no_others():
    slots, pairs, rows = choices("decoder_only"), valid_pairs("decoder_only"), pairwise("decoder_only")
    for slot, name in (("norm", "new"), ("attention", "new"), ("norm", "a_newer")):
        part, index = (f"{slot}={name}",), SLOTS.index(slot)
        pairs = pairs | {(other, part) for options in slots if options is not slots[index] for other in options}
        slots[index].insert(0, part)
        before, rows = rows, covering_rows(slots, pairs)
        assert [row for row in rows if part not in row] == before
        assert set(map(frozenset, pairs)) <= {frozenset(pair) for row in rows for pair in combinations(row, 2)}
        assert len(rows) - len(before) < 2 * max(map(len, slots))


def test_a_new_case_does_not_reshuffle_a_sample():
    cases = list(map(str, range(100)))
    assert 10 < sum(in_sample(case, 4) for case in cases) < 40
    for new, seed in product("abcdefgh", range(20)):
        assert len(set(sample(cases, 7)) - set(sample([new, *cases], 7))) <= 1
        assert pick([new, *cases], seed) in (new, pick(cases, seed))


@pytest.mark.gpu_sample(3)
def test_laws(overrides, device, thorough):
    """One row in 20 gets long inputs and training mode. One in 5 gets long inputs for the backends."""
    found = composition_checks(*overrides, device=device, thorough=thorough or in_sample(overrides, 20))
    assert {check.law.number for check in found} == set(range(3 if "encoder_only" in overrides[0] else 1, 8))
    if not (thorough or in_sample(overrides, 5)):
        # Finite differences are slowest with two stacks, and each pair has had them in one.
        found = quickly(c for c in found if c.law.name != "derivatives" or "encoder_decoder" not in overrides[0])
    for check in found:
        assert check() is None


@pytest.mark.parametrize("overrides", [row for row in GRID if in_sample(row, 20, "bfloat16")], ids=" ".join)
def test_laws_in_bfloat16(overrides, device):
    assert_laws_hold(composition_checks(*overrides, device=device, dtype=torch.bfloat16, thorough=False))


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
    chosen = []
    for index, by_architecture in enumerate(by_options.values()):
        found = by_architecture.get("architecture=decoder_only") or next(iter(by_architecture.values()))
        in_full = thorough or (part.startswith(("positional=", "backend=", "head=")) and not index)
        found = found if in_full else quickly(found)
        if not index and part.partition("=")[0] in SLOTS:
            # The grid has tried the seven laws with default options, so they are repeated only if there is no other.
            found = [check for check in found if check.law.number is None] or found
        chosen += found
    assert_laws_hold(chosen)
