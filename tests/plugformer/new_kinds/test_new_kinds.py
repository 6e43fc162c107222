"""A new kind needs only its `Kind`. Kinds are read on import, so the toy ones get a process of their own."""

import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

import plugformer
from plugformer.composition.config import ROOTS
from plugformer.composition.spec import Spec, with_kind_fields
from plugformer.registry.discovery import installed
from plugformer.registry.kinds import KINDS, Kind
from support.runs import TINY

SWEEP = (*TINY, "task=copy", "train.steps=2", "norm=layer,rms", "seeds=1")


@pytest.mark.slow
def test_toy_kinds_work_everywhere_and_leave_earlier_runs_valid(tmp_path):
    plugformer.ablate(*SWEEP, f"out={tmp_path / 'sweep'}", quiet=True)
    # The warning filter in conftest.py would import all of plugformer before the toy kinds are added.
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:warnings", f"--basetemp={tmp_path / 'inner'}"]
    environment = os.environ | {"EARLIER_SWEEP": str(tmp_path / "sweep"), "EARLIER_OVERRIDES": " ".join(SWEEP)}
    cases = Path(__file__).with_name("with_toy_kinds.py")
    done = subprocess.run([*command, cases], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_no_two_keys_share_a_name():
    assert len(set(ROOTS)) == len(ROOTS)


def test_every_default_is_a_bundled_part():
    assert all(installed()[kind.name][kind.default].origin.bundled for kind in KINDS.values() if kind.default)


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("toy", {}, "needs default=NAME"),
        ("toy", {"default": "none", "listed_as": "toys"}, "is listed, so it has no default"),
        ("toy", {"default": "none", "per_layer": True}, "must be part_of='model'"),
        ("seed", {"default": "none"}, "cannot have the key 'seed'"),
    ],
)
def test_a_kind_that_cannot_work_is_refused(monkeypatch, name, settings, message):
    monkeypatch.setattr("plugformer.composition.spec.KINDS", kinds := {})
    with pytest.raises(TypeError, match=message):
        kinds[name] = Kind(name, object, part_of="run", summary="A toy.", **settings)

        @dataclass(frozen=True)
        @with_kind_fields("run")
        class Run(Spec):
            seed: int = 0
