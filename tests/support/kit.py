"""Running the conformance kit's checks in tests, and cutting them down so that the tests stay within their time."""

from dataclasses import replace

import pytest

from plugformer.conformance import Check

ALWAYS_LONG = ("precision", "training")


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


def first_of_each_architecture(found):
    """Only the checks of a part on its own, without other options, company or backends."""
    first = {}
    return [check for check in found if first.setdefault(check.subject.overrides[0], check.subject) is check.subject]
