"""RoPE scaling from its formulas. The families' tests compare it with transformers."""

import math

import pytest
import torch

import plugformer
from plugformer.components.positional.rope import Rotary
from support import assert_close


def turned(position, **options):
    rope = plugformer.component("positional", "rope", head_dim=4, layout="interleaved", **options)
    return rope.rotate(torch.tensor([1.0, 0.0, 1.0, 0.0]).view(1, 1, 1, 4), torch.tensor([[position]])).flatten()


def test_linear_scaling_divides_positions():
    assert_close(turned(12, scaling="linear", factor=4.0), turned(3))


@pytest.mark.parametrize(("scaling", "magnitude"), [("llama3", 1.0), ("yarn", 1 + 0.1 * math.log(8))])
def test_fast_pairs_are_kept_and_slow_ones_divided(scaling, magnitude):
    angles = (5.0, 5.0 * 0.01 / 8)  # over 256 tokens the first pair turns 41 times, and the second 0.4 times
    expected = [magnitude * wave(angle) for angle in angles for wave in (math.cos, math.sin)]
    assert_close(turned(5, scaling=scaling, factor=8.0, original_length=256), expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"factor": 2.0}, "would do nothing without positional.scaling=linear or"),
        ({"scaling": "linear", "factor": 2.0, "magnitude": 2.0}, "scaling=yarn"),
        ({"scaling": "yarn", "factor": 2.0}, "needs positional.original_length"),
        ({"scaling": "llama3", "factor": 2.0, "original_length": 8, "slow_turns": 4.0}, "must be below"),
    ],
)
def test_idle_or_missing_options_are_refused(options, message):
    with pytest.raises(plugformer.ConfigError, match=message):
        turned(0, **options)


def test_a_subclass_may_have_a_scaling_of_its_own_and_set_stretch():
    class Older(Rotary):
        def __init__(self, head_dim):
            super().__init__(head_dim, scaling="linear", factor=2.0)
            self.scaling, self.stretch = 3.0, None

    x, positions = torch.randn(1, 1, 5, 8), torch.arange(5)[None]
    assert torch.equal(Older(8).rotate(x, positions), Rotary(8).rotate(x, positions))
