"""The conformance kit's checks, cut down so that the tests stay within their time."""

from dataclasses import replace

from plugformer.conformance import Check


def quickly(found):
    """The same laws on short inputs and in eval mode alone. Long inputs take most of the kit's time."""
    return [Check(replace(check.law, thorough=False, always_long=False), check.subject) for check in found]


def first_of_each_architecture(found):
    """Only the checks of a part on its own, without other options, company or backends."""
    first = {}
    return [check for check in found if first.setdefault(check.subject.overrides[0], check.subject) is check.subject]
