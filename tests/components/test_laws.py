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
from support.grid import (
    ARCHITECTURES,
    SLOTS,
    choices,
    compositions,
    covering_rows,
    introductions,
    is_core,
    pairwise,
    sampled,
    valid_pairs,
)
from support.kit import OF_SINGLE_PARTS, assert_laws_hold, quickly
from support.sampling import in_sample, pick, sample

FIRST_ROWS = compositions(introductions)
MODEL_PARTS = [
    f"{kind}={name}" for kind, name in components_of("plugformer", installed()) if KINDS[kind].part_of == "model"
]


def pytest_generate_tests(metafunc):
    if metafunc.function in (test_laws, test_laws_in_bfloat16):
        rows_of, one_in = (pairwise, 20) if metafunc.config.getoption("--thorough") else (sampled, 40)
        rows = compositions(rows_of)
        chosen = [row for row in rows if metafunc.function is test_laws or in_sample(row, one_in, "bfloat16")]
        metafunc.parametrize("overrides", chosen, ids=" ".join)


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


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_sample_has_every_part_and_in_a_decoder_every_pair_of_core_parts(architecture):
    rows, first = sampled(architecture), introductions(architecture)
    assert all(row in rows for row in first)
    assert {part for row in first for part in row} == {part for options in choices(architecture) for part in options}
    if architecture == "decoder_only":
        met = {frozenset(pair) for row in rows for pair in combinations(row, 2)}
        assert {frozenset(pair) for pair in valid_pairs(architecture) if all(map(is_core, pair))} <= met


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


def judgeable(found):
    """DeepSeek's indexer declares surrogate gradients, for which the kit skips finite differences."""
    return [c for c in found if c.law.name != "derivatives" or "attention=dsa" not in " ".join(c.subject.overrides)]


@pytest.mark.gpu_sample(3)
def test_laws(overrides, device, thorough):
    """One row in 160 gets long inputs and training mode. One in 20 gets long inputs for the backends.

    The laws of single parts are tried in each part's first row, and in the rows that get everything.
    """
    in_full = thorough or in_sample(overrides, 160)
    found = composition_checks(*overrides, device=device, thorough=in_full)
    numbers = {check.law.number for check in found} - {None}
    assert numbers == set(range(3 if "encoder_only" in overrides[0] else 1, 8))
    left_to_decoder = not (thorough or "decoder_only" in overrides[0] or in_sample(overrides, 5, "derivatives"))
    if left_to_decoder or not (in_full or overrides in FIRST_ROWS):
        found = [check for check in found if check.law.name not in OF_SINGLE_PARTS]
    if not (thorough or in_sample(overrides, 20)):
        found = quickly(found)
    for check in judgeable(found):
        assert check() is None


def test_laws_in_bfloat16(overrides, device):
    found = composition_checks(*overrides, device=device, dtype=torch.bfloat16, thorough=False)
    assert_laws_hold([check for check in found if check.law.name != "derivatives"])  # those are taken in float64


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
    kind, _, name = part.partition("=")
    chosen, own_keys = [], (KINDS[kind].key_for(name), f"cross_{kind}")
    for index, (options, by_architecture) in enumerate(by_options.items()):
        found = by_architecture.get("architecture=decoder_only") or next(iter(by_architecture.values()))
        in_full = thorough or (part.startswith(("positional=", "backend=", "head=")) and not index)
        found = found if in_full else quickly(found)
        if not index and kind in SLOTS:
            # The grid has tried the seven laws with default options, so they are repeated only if there is no other.
            found = [check for check in found if check.law.number is None] or found
        elif index and not thorough and any(not text.startswith(own_keys) for text in options):
            # It is only in other company here, as it is in the grid.
            found = [check for check in found if check.law.name not in OF_SINGLE_PARTS]
            found = found if in_sample((part, options), 3, "company") else []
        if not thorough:
            repeated = ["coordinates"]  # by test_coordinates.py
            if any(text.startswith("cross_") for text in options):  # it has had finite differences as self-attention
                repeated.append("derivatives")
            found = [check for check in found if check.law.name not in repeated]
        chosen += found
    assert_laws_hold(judgeable(chosen))
