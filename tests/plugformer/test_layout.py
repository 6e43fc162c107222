"""Where things lie, and that released import paths still lead to them. Only ever add to released_paths.txt."""

import re
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

import plugformer
from plugformer.checkpoints.digests import own_files
from plugformer.moves import MOVES

ROOT = Path(__file__).parents[2]
SOURCES = [path for top in ("plugformer", "registry", "components", "plugins") for path in (ROOT / top).rglob("*.py")]


def found(path):
    module, _, name = path.partition(":")
    return getattr(import_module(module), name) if name else import_module(module)


def test_every_released_name_is_at_its_path():
    for path in Path(__file__).with_name("released_paths.txt").read_text().split():
        name = path.partition(":")[2]
        if not path.startswith("plugformer:"):
            assert found(path).__name__ == name
        assert found(path) is not None
    assert found("plugformer.components.skeleton.model:Model") is plugformer.Model
    assert found("plugformer.components.skeleton.cache:Cache") is plugformer.Cache


@pytest.mark.parametrize("old", MOVES)
def test_an_old_path_gives_the_very_objects_of_the_new_one(old):
    before, now = found(f"plugformer.{old}"), found(f"plugformer.{MOVES[old]}")
    if ":" in old:
        assert before is now
    else:
        names = [name for name in vars(now) if name[0] != "_" and f"{old}.{name}" not in MOVES]
        assert [getattr(before, name) for name in names] == [getattr(now, name) for name in names]


def test_old_paths_work_in_every_form_of_import():
    lines = [
        "from plugformer.components.skeleton.model import Model, Output",
        "from plugformer.components.skeleton import steps",
        "from plugformer.accounting import *",
        "import plugformer.components.cpu.products",
        "assert plugformer.images.read_image and costs and plugformer.components.cpu.products.linear",
        "steps.REPLAY_FROM = 3",
        "assert plugformer.components.generation.steps.REPLAY_FROM == 3",
    ]
    subprocess.run([sys.executable, "-c", "\n".join(lines)], check=True)


def test_a_fingerprint_covers_all_the_code_that_can_decide_a_result():
    left_out = {path.relative_to(ROOT).parts[:2] for path in set(SOURCES) - set(own_files())}
    assert left_out == {("plugformer", name) for name in ("cli", "conformance", "scaffold", "sweeps", "workflows")}


def test_private_calls_into_pytorch_are_in_one_file():
    private = re.compile(r"\b(torch|nn)(\.\w+)*\._[a-zA-Z]|_orig_mod|_forward_hooks")
    assert [path.name for path in SOURCES if private.search(path.read_text())] == ["torch_internals.py"]
