import pytest

from plugformer.conformance import checks


@pytest.mark.parametrize("check", checks("plugformer-ideas"), ids=str)
def test_conformance(check):
    if skipped := check():
        pytest.skip(skipped)
