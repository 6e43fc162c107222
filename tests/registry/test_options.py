from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import pytest
from torch import nn

import plugformer
from plugformer import ConfigError, Count, PluginError, Rate
from plugformer.registry.catalog import Registrar
from plugformer.registry.entries import Origin


class Base(nn.Module):
    def __init__(self, dim: int, *, size: Count = 3, rate: Rate | None = None, loose=0.5): ...


class Derived(Base):
    def __init__(self, dim, *, mode: Literal["a", "b"] = "a", pair: tuple[int, float] = (1, 2.0), **options): ...


def entry(cls, kind="norm", name="part"):
    registrar = Registrar(Origin("test"))
    registrar.add(kind, name, cls)
    return registrar.entries[kind, name]


def test_options_are_keyword_only_parameters_inherited_through_double_star():
    assert entry(Derived).needs == ("dim",)
    checked = entry(Derived).check({"pair": [4, 5], "loose": 1}, "norm")
    assert checked == {"mode": "a", "pair": (4, 5.0), "size": 3, "rate": None, "loose": 1.0}
    assert isinstance(checked["loose"], float)


def test_a_dataclass_has_its_keyword_only_fields_as_options():
    @dataclass(frozen=True, kw_only=True)
    class Every(plugformer.Pattern):
        step: Count = 2

        def allows(self, query, key):
            return key % self.step == 0

    with pytest.raises(ConfigError, match="int >= 1"):
        entry(Every, "pattern").check({"step": 0}, "pattern")


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"size": 0}, "norm.size=0 is not valid: expected int >= 1"),
        ({"size": 2.0}, "expected int"),
        ({"size": True}, "expected int"),
        ({"rate": 1}, "expected float >= 0 and < 1 | null"),
        ({"loose": float("nan")}, "expected float"),
        ({"loose": "big"}, "expected float"),
        ({"mode": "c"}, "expected a | b"),
        ({"pair": [1]}, "expected [int, float]"),
        ({"sise": 1}, "has no option 'sise'. Did you mean 'size'?"),
    ],
)
def test_a_wrong_option_is_refused(given, message):
    with pytest.raises(ConfigError) as refusal:
        entry(Derived).check(given, "norm")
    assert message in str(refusal.value)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((nn.LayerNorm,), "asks for 'normalized_shape', but a norm is given dim"),
        ((Base, "pattern"), "must be a subclass of Pattern"),
        ((len,), "must be a subclass of Module"),
        ((plugformer.Pattern, "pattern"), "does not define allows"),
        ((type("Misnamed", (plugformer.Positional,), {"forward": lambda x: x}), "positional"), "forward is never"),
        ((Base, "norm", "my norm"), "a name is a word"),
        ((Base, "norm", "null"), "a name is a word"),
    ],
)
def test_a_class_that_could_never_be_built_is_refused_when_it_registers(arguments, message):
    with pytest.raises(PluginError, match=message):
        entry(*arguments)


def test_a_component_alone_says_what_it_needs():
    with pytest.raises(ConfigError, match=r"needs dim=\.\.\."):
        plugformer.component("norm", "rms")
    with pytest.raises(ConfigError, match="Did you mean 'decoding'"):
        plugformer.component("decoder", "beam")
