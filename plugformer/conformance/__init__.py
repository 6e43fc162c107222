"""The conformance kit: the laws that every composition obeys, as checks that anyone can run on their own parts.

Under pytest, a check that could not run must show as skipped, and a part must not pass on skipped checks alone:

    CHECKS = plugformer.conformance.checks("norm=dyt")

    @pytest.mark.parametrize("check", CHECKS, ids=str)
    def test_conformance(check):
        if skipped := check():
            pytest.skip(skipped)

    def test_not_every_check_is_skipped():
        assert any(check.run() is None for check in CHECKS)
"""

from plugformer.conformance.check import Check, CheckSkipped, LawBroken
from plugformer.conformance.selection import checks, composition_checks

__all__ = ["Check", "CheckSkipped", "LawBroken", "checks", "composition_checks"]
