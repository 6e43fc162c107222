"""The conformance kit's checks, cut down so that the tests stay within their time."""

from dataclasses import replace

from plugformer.conformance import Check


def quickly(check):
    """The same law on short inputs and in eval mode alone. Long inputs take most of the kit's time."""
    return Check(replace(check.law, thorough=False, always_long=False), check.subject)
