"""The conformance kit's checks, cut down so that the tests stay within their time."""

from dataclasses import replace

from plugformer.conformance import Check

ALWAYS_LONG = ("precision", "training")


def quickly(found):
    """The laws on short inputs and in eval mode alone. Long inputs take most of the kit's time."""
    short = [check for check in found if check.law.name not in ALWAYS_LONG]
    return [Check(replace(check.law, thorough=False, always_long=False), check.subject) for check in short]


def first_of_each_architecture(found):
    """Only the checks of a part on its own, without other options, company or backends."""
    first = {}
    return [check for check in found if first.setdefault(check.subject.overrides[0], check.subject) is check.subject]
