"""Running the conformance kit's checks in tests, and cutting them down so that the tests stay within their time."""

from dataclasses import replace

import pytest

from plugformer.conformance import Check
from support.sampling import in_sample

ALWAYS_LONG = ("precision", "training")
OF_SINGLE_PARTS = ("saving", "derivatives", "moving")
"""The slowest of the seven laws. They are broken by what a part does in itself, and seldom by its company."""


def assert_laws_hold(*parts):
    """Run the checks of each part. Call it last in a test, which shows as skipped if any check did not run in full.

    A part with no check that ran in full fails.
    """
    skipped = []
    for found in parts:
        reasons = [(check, check.run()) for check in found]
        assert any(reason is None for _, reason in reasons), f"No check ran in full: {[r for _, r in reasons]}"
        skipped += [f"{check}: {reason}" for check, reason in reasons if reason is not None]
    if skipped:
        pytest.skip(f"{len(skipped)} checks did not run in full, and the rest passed. The first is {skipped[0]}")


def quickly(found):
    """The laws on short inputs and in eval mode alone. Long inputs take most of the kit's time."""
    short = [check for check in found if check.law.name not in ALWAYS_LONG]
    return [Check(replace(check.law, thorough=False, always_long=False), check.subject) for check in short]


def once_for_the_part(found):
    """The laws of single parts in one composition only: the first decoder that has them, or else the first of all."""
    having = [check.subject for check in found if check.law.name in OF_SINGLE_PARTS]
    first = min(having, key=lambda subject: "architecture=decoder_only" not in subject.overrides, default=None)
    return [check for check in found if check.law.name not in OF_SINGLE_PARTS or check.subject is first]


def briefly(found):
    """What the tests take of a part's checks without --thorough. One part in three gets the slowest architecture."""
    found = first_of_each_architecture(found)
    one_stack = [check for check in found if "architecture=encoder_decoder" not in check.subject.overrides]
    if one_stack and not in_sample(found[0].subject.overrides, 3, "two stacks"):
        found = one_stack
    return quickly(once_for_the_part(found))


def first_of_each_architecture(found):
    """Only the checks of a part on its own, without other options, company or backends."""
    first = {}
    return [check for check in found if first.setdefault(check.subject.overrides[0], check.subject) is check.subject]
