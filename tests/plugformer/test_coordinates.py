"""The coordinate check."""

import json
from pathlib import Path

import pytest
import torch

import plugformer
from plugformer.composition.config import configure
from plugformer.conformance import LawBroken, checks, coordinates
from plugformer.conformance.selection import components_of
from plugformer.registry.discovery import installed

LAYERS = [f"{k}={n}" for k, n in components_of("plugformer", installed()) if k in ("attention", "feedforward")]
ALIKE = [f"attention={name}" for name in ("single_head", "gqa", "shared_kv", "key_as_value", "moba")]
"""They have the weights of `mha` or `mqa`, or some of those, in other numbers of heads."""
CONTROLS = ["attention=mha", "attention=mla", "attention=mamba2", "feedforward=mlp", "feedforward=moe"]
"""Without --thorough, only these are also seen to fail without muP."""


@pytest.fixture(autouse=True)
def quick(monkeypatch, thorough):
    if not thorough:
        monkeypatch.setattr(coordinates, "WIDTHS", (64, 512))


def measure(*overrides):
    return coordinates.measure_coordinates(["depth=1", "data.validation=0.01", *overrides], configure)


@pytest.mark.gpu_sample(5)
@pytest.mark.parametrize("layer", [pytest.param(its, marks=[pytest.mark.thorough] * (its in ALIKE)) for its in LAYERS])
def test_every_bundled_mixer_and_feedforward_layer_passes_under_mup_and_fails_without(layer, device, thorough):
    mup = measure(layer, f"device={device.type}", "parametrization=mup")
    assert mup.growing == []
    if not (thorough or layer in CONTROLS):
        return
    standard = measure(layer, f"device={device.type}", "parametrization=standard")
    assert standard.growing
    own = "decoder.layers.0" + ("" if layer.endswith("=none") else f".{layer.partition('=')[0]}")
    assert max(power - mup.powers[path] for path, power in standard.powers.items() if path.startswith(own)) > 0.2


@pytest.mark.parametrize(
    "parts",
    [["heads=2"], ["optimizer=muon", "feedforward=none"], ["model=gpt2"], ["model=t5", "task=reverse"]],
    ids=" ".join,
)
def test_other_compositions_neither_grow_nor_vanish(parts):
    given = parts if "task=reverse" in parts else [*parts, "data.validation=0.01"]
    powers = coordinates.measure_coordinates(["depth=1", "parametrization=mup", *given], configure).powers
    assert max(powers.values()) < coordinates.MAX_POWER
    assert min(power for path, power in powers.items() if path.startswith(("head", "embedding"))) > -0.4


class Loud(plugformer.FeedForward):
    def __init__(self, dim: int):
        super().__init__()
        self.up, self.down, self.gain = plugformer.Linear(dim, dim), plugformer.Linear(dim, dim), dim**0.5

    def forward(self, x, context):
        return self.down(self.up(x).relu() * self.gain)


def test_check_names_the_layer_that_grows_and_draws_it(cli, registry):
    plugformer.register("feedforward", "loud", Loud)
    given = "feedforward=loud", "parametrization=mup"
    printed = cli("check", "--coordinates", *given, "--draw", "check.svg", status=1).out
    assert "decoder.layers.0.feedforward.down grows as width^0." in printed
    assert "decoder.layers.0.feedforward.down" in Path("check.svg").read_text()
    (check,) = [check for check in checks(*given) if check.law.name == "coordinates"]
    with pytest.raises(LawBroken, match=r"feedforward\.down grows"):
        check()
    assert not [check for check in checks("feedforward=loud") if check.law.name == "coordinates"]
    assert json.loads(cli("check", "--coordinates", "parametrization=completep", "--json").out)["growing"] == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["--draw", "a.png", "norm=rms"], "--coordinates"), (["--coordinates", "dim=8"], "dim=8")],
)
def test_refusals(cli, arguments, message):
    assert message in cli("check", *arguments, status=2).err


def test_completep_keeps_the_residual_streams_change_level_in_depth(workplace):
    def change(depth, *overrides):
        given = "dim=32", f"depth={depth}", "task=copy", "train.length=8", "train.batch_size=4", "task.examples=4"
        sizes, inputs = [], torch.arange(8)[None]
        for steps in (0, 3):
            out = f"out={depth}-{steps}-{len(overrides)}"
            model = plugformer.train(*given, *overrides, f"train.steps={steps}", out, "device=cpu", quiet=True).model
            model.decoder.layers[-1].register_forward_hook(lambda _, given, out: sizes.append(out))
            model(inputs)
        return (sizes[1] - sizes[0]).abs().mean().item()

    completep = "parametrization=completep", "parametrization.base_dim=32", "parametrization.base_depth=2"
    assert 0.6 < change(16, *completep) / change(2, *completep) < 1.6 < 3 < change(16) / change(2)
