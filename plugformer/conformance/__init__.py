"""The conformance kit: the laws that every composition obeys, as checks that anyone can run on their own parts.

@pytest.mark.parametrize("check", plugformer.conformance.checks("norm=dyt"), ids=str)
def test_conformance(check):
    if skipped := check():
        pytest.skip(skipped)
"""

from plugformer.conformance.check import Check, CheckSkipped, LawBroken
from plugformer.conformance.selection import checks, composition_checks

__all__ = ["Check", "CheckSkipped", "LawBroken", "checks", "composition_checks"]
