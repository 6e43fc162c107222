"""Tests of a plugformer that has gained six kinds. test_new_kinds.py runs them, in a process of their own."""
# ruff: noqa: E402

import json
import os
import sys
from pathlib import Path

import pytest

from plugformer.registry.kinds import KINDS, LISTS, Kind


class Toy:
    """The contract of every toy kind, and their default part."""

    def __init__(self, *, gain: float = 1.0):
        self.gain = gain


class Loud(Toy):
    def __init__(self, dim, *, gain: float = 2.0):
        self.dim, self.gain = dim, gain


TOY_KINDS = [
    Kind("gadget", Toy, part_of="model", summary="One for a model.", default="plain", provides=("dim",)),
    Kind(
        "widget",
        Toy,
        part_of="model",
        summary="One for each layer.",
        default="plain",
        per_layer=True,
        provides=("dim",),
    ),
    Kind("charm", Toy, part_of="model", summary="Many for a model.", listed_as="charms", provides=("dim",)),
    Kind(
        "bead",
        Toy,
        part_of="model",
        summary="Many for each layer.",
        listed_as="beads",
        per_layer=True,
        provides=("dim",),
    ),
    Kind("ritual", Toy, part_of="run", summary="One for a run.", default="plain", provides=("dim",)),
    Kind("habit", Toy, part_of="run", summary="Many for a run.", listed_as="habits", provides=("dim",)),
]
assert "plugformer.composition.spec" not in sys.modules
KINDS.update({kind.name: kind for kind in TOY_KINDS})
LISTS.update({kind.listed_as: kind.name for kind in TOY_KINDS if kind.listed_as})

import plugformer
from plugformer.composition.builder import Builder
from plugformer.composition.config import configure
from plugformer.composition.resolve import resolve
from plugformer.identity.runs import why_another_run
from plugformer.registry.catalog import Registrar
from plugformer.registry.discovery import installed
from plugformer.registry.entries import Origin
from plugformer.training.folder.record import describe
from support import SMALL
from support.runs import TINY, job, result, write

bundled = Registrar(Origin("plugformer"))
for toy_kind in TOY_KINDS:
    bundled.add(toy_kind.name, "plain", Toy)
    bundled.add(toy_kind.name, "loud", Loud)
installed().accept(bundled)

RUN = (*TINY, "task=copy", "train.steps=2")
each_kind = pytest.mark.parametrize("kind", TOY_KINDS, ids=lambda kind: kind.name)


def stored(prepared):
    return prepared.blueprint.spec.to_data() | prepared.run.to_data()


def test_a_sweep_from_before_the_kinds_is_reused_and_its_checkpoints_load():
    folder = Path(os.environ["EARLIER_SWEEP"])
    before = {path: path.stat().st_mtime_ns for path in folder.rglob("result.json")}
    assert len(before) == 2
    assert plugformer.ablate(*os.environ["EARLIER_OVERRIDES"].split(), f"out={folder}", quiet=True).whole
    assert {path: path.stat().st_mtime_ns for path in folder.rglob("result.json")} == before
    for path in before:
        assert plugformer.load(path.parent).spec.to_data() == result(path.parent)["model"]


@each_kind
def test_it_is_stored_and_fingerprinted_only_where_it_is_not_at_its_default(kind):
    at_default = f"{kind.key}.loud=false" if kind.listed_as else f"{kind.key}.gain=1"
    untouched, same = job("task=copy"), job("task=copy", at_default)
    assert kind.key not in stored(untouched)
    assert (stored(same), same.fingerprint) == (stored(untouched), untouched.fingerprint)
    changes = [
        [kind.choosing("loud")],
        [kind.choosing("loud"), f"{kind.key_for('loud')}.gain=3"],
        [f"{kind.key_for('plain')}.gain=3"],
    ]
    others = [job("task=copy", *overrides) for overrides in changes]
    assert all(kind.key in stored(other) for other in others)
    assert len({each.fingerprint for each in (untouched, *others)}) == 4


@each_kind
def test_a_run_resumes_only_with_the_same_parts(kind):
    lines = ["", kind.choosing("loud"), f"{kind.key_for('plain')}.gain=3", f"{kind.key_for('plain')}.gain=4"]
    records = [describe(job("task=copy", *line.split())) for line in lines]
    for before in records:
        for after in records:
            why = why_another_run(before, after, extends=False, scored=False)
            assert (why is None) == (before is after)


@each_kind
def test_mistakes_are_refused(kind):
    with pytest.raises(plugformer.ConfigError, match="Did you mean 'loud'"):
        job("task=copy", kind.choosing("lout"))
    with pytest.raises(plugformer.ConfigError, match="Did you mean 'gain'"):
        job("task=copy", f"{kind.key_for('loud')}.gian=3")
    if not kind.per_layer:
        with pytest.raises(plugformer.ConfigError, match=r"belongs to the whole model|there is no such key"):
            job("task=copy", f"layers.0.{kind.choosing('loud')}")


@pytest.mark.parametrize(
    "line",
    [
        "gadget=loud charms.loud.gain=5 charms.plain=true",
        "layers.1.widget=loud",
        "widget.gain=2 layers.1.widget.gain=1",
        "architecture=encoder_decoder start_token=0 decoder.widget=loud decoder.beads.loud=true",
        "beads.loud=true layers.0.beads.loud=false layers.1.beads.plain=true",
    ],
)
def test_a_checkpoint_keeps_them(tmp_path, line):
    model = plugformer.build(*SMALL, *line.split())
    plugformer.save(model, tmp_path)
    assert plugformer.load(tmp_path).spec == model.spec != plugformer.build(*SMALL).spec


def test_a_builder_reads_and_constructs_them():
    settings = {"dim": 8, "layers": {1: {"widget": "loud"}}, "charms": {"plain": True, "loud": {"gain": 5}}}
    spec = resolve({}, [settings], installed())
    builder = Builder(spec, installed(), seed=0)
    widgets = [builder.create("widget", layer.choice("widget"), "widget") for layer in spec.stacks[0].layers[:2]]
    assert [vars(widget) for widget in widgets] == [{"gain": 1}, {"dim": 8, "gain": 2}]
    assert [builder.create("charm", choice, "charms").gain for choice in spec.listed("charm")] == [5, 1]


def test_a_checkpoint_names_a_plugins_part(registry, tmp_path):
    plugformer.register("bead", "mine", Loud)
    plugformer.save(plugformer.build(*SMALL, "beads.mine=true"), tmp_path)
    (used,) = json.loads((tmp_path / "plugformer.json").read_text())["plugins"]
    assert (used["kind"], used["name"]) == ("bead", "mine")


def test_they_are_config_groups(tmp_path):
    write(tmp_path / "ritual/mine.yaml", "name: loud\ngain: 7")
    write(tmp_path / "experiment/toys.yaml", "# @package _global_\ndefaults: [override /gadget: loud]")
    config = configure(["experiment=toys", "ritual=mine"], [tmp_path])
    assert config.experiment["gadget"] == {"name": "loud"}
    assert config.run.choice("ritual").options == {"gain": 7}


@each_kind
def test_the_commands_show_it(cli, kind):
    assert [part["name"] for part in json.loads(cli("list", kind.name, "--json").out)[kind.name]] == ["plain", "loud"]
    assert f"  {kind.key}" in cli("train", "--help").out
    if kind.part_of == "model":
        rows = [
            line.split()
            for line in cli("describe", f"{kind.key_for('loud')}.gain=3", kind.choosing("loud")).out.splitlines()
        ]
        assert [kind.key, "loud", "(gain=3.0)"] in rows


@pytest.mark.parametrize("axis", ["gadget=glob(*)", "ritual=plain,loud", "habits.loud=false,true"])
def test_a_sweep_runs_over_them(tmp_path, axis):
    sweep = plugformer.ablate(*RUN, axis, "seeds=1", f"out={tmp_path}", quiet=True)
    assert sweep.whole
    assert len(sweep.arms) == 2
    records = [result(path.parent) for path in tmp_path.rglob("result.json")]
    key = axis.partition("=")[0].partition(".")[0]
    assert sorted(key in record["model"] | record["run"] for record in records) == [False, True]
