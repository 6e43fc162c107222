"""The project and its plugins as pip installs them, used from outside the checkout."""

import ast
import json
import os
import re
import shutil
import subprocess
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples/plugformer-extras"
SOURCES = ("pyproject.toml", "README.md", "plugformer", "registry", "components", "plugins", "conf")
LEFTOVERS = shutil.ignore_patterns("__pycache__", "*.egg-info", "build")

pytestmark = [pytest.mark.install, pytest.mark.slow]


class Environment:
    """A new virtual environment that borrows this one's libraries, but not its plugformer."""

    def __init__(self, folder):
        venv.create(folder / "env")
        self.work = folder / "work"
        self.work.mkdir()
        (site,) = (folder / "env").glob("lib/*/site-packages")
        libraries = {sysconfig.get_path("purelib"), str(Path(pytest.__file__).parents[1])}
        (site / "borrowed.pth").write_text("\n".join(libraries))
        (folder / "env/bin/pip").write_text('#!/bin/sh\nexec python -m pip "$@"\n')
        (folder / "env/bin/pip").chmod(0o755)
        offline = {"PIP_NO_INDEX": "1", "PIP_NO_BUILD_ISOLATION": "0"}  # pip reads 0 here as "do not isolate"
        self.variables = {**os.environ, **offline, "PATH": f"{folder / 'env/bin'}{os.pathsep}{os.environ['PATH']}"}

    def run(self, script, *arguments):
        command = ["bash", "-ec", script, "bash", *map(str, arguments)]
        done = subprocess.run(command, cwd=self.work, env=self.variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def install(self, wheel):
        self.run('pip install -q -I --no-deps "$1"', wheel)

    def commands(self, *lines):
        """Several command lines in one process, to import PyTorch once."""
        script = "import shlex, sys\nfrom plugformer.cli.main import main\n"
        script += "for line in sys.argv[1:]:\n    assert main(shlex.split(line)) == 0, line"
        return self.run('python -c "$@"', script, *lines)


def copy_sources(source):
    source.mkdir()
    for name in SOURCES:
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, source / name, ignore=LEFTOVERS)
        else:
            shutil.copy(ROOT / name, source)


@pytest.fixture
def environment(tmp_path):
    return Environment(tmp_path)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    copy_sources(folder / "source")
    Environment(folder).run("pip wheel -q --no-deps -w ../wheels ../source; rm -r ../source")
    (built,) = (folder / "wheels").iterdir()
    return built


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_ablate_runs_from_a_folder_with_its_own_conf_and_plugins(environment, wheel, tmp_path, origin):
    if origin == "wheel":
        environment.install(wheel)
        names = zipfile.ZipFile(wheel).namelist()
        assert {name.split("/")[0] for name in names if ".dist-info" not in name} == {"plugformer"}
        assert {"plugformer/py.typed", "plugformer/conf/model/t5.yaml"} <= set(names)
    else:
        copy_sources(tmp_path / "source")
        commit = "git init -q; git add .; git -c user.name=test -c user.email=test@example.com commit -qm source"
        environment.run(f'cd ../source; {commit}; pip install -q -I --no-deps "git+file://$PWD"')
        shutil.rmtree(tmp_path / "source")
    for name in ("conf", "plugins", "registry", "components"):
        (environment.work / name).mkdir()
        (environment.work / name / "__init__.py").write_text("raise SystemExit('the user has a package of this name')")
    (environment.work / "conf/experiment").mkdir()
    (environment.work / "conf/experiment/mine.yaml").write_text("dim: 16\ndepth: 1\ntrain: {steps: 2}")
    program = "plugformer" if origin == "wheel" else "python -m plugformer"
    environment.run(f"{program} ablate --config-dir conf experiment=mine backend=flash norm=layer,rms seeds=2 out=out")
    arms = json.loads((environment.work / "out/report.json").read_text())["arms"]
    assert [(arm["overrides"], arm["n"]) for arm in arms] == [(["norm=layer"], 2), (["norm=rms"], 2)]


def test_the_tutorial_runs_as_typed(environment, wheel):
    environment.install(wheel)
    printed = environment.run("\n".join(re.findall(r"```sh\n(.*?)```", (ROOT / "docs/plugins.md").read_text(), re.S)))
    assert re.search(r"norm=dyt: \d+ checks passed", printed)
    arms = json.loads((environment.work / "runs/dyt/report.json").read_text())["arms"]
    assert [(arm["overrides"], arm["n"]) for arm in arms] == [(["norm=rms"], 3), (["norm=dyt"], 3)]


def test_the_example_and_a_generated_package_work_through_the_command_line(environment, wheel, thorough):
    environment.install(wheel)
    shutil.copytree(EXAMPLE, environment.work / "extras", ignore=LEFTOVERS)
    environment.run("plugformer new-plugin quick --kind activation; pip install -q --no-deps ./extras ./quick")
    chosen = "decoder_only" if thorough else "decoder_only and determinism"  # test_scaffold.py tries the other laws
    assert " passed" in environment.run('python -m pytest -q -p no:cacheprovider quick/tests -k "$1"', chosen)

    parts = "model=extras_moe dim=16 depth=2 norm=dyt activation=quick positional=log_distance pattern=block_local"
    parts += " pattern.size=4 layers.1.attention=linear train.steps=3"
    tasks = {
        "decoder_only": "task=lm data.validation=0.01",
        "encoder_only": "task=mlm data.validation=0.01",
        "encoder_decoder": "task=reverse task.examples=16",
    }
    trained = [f"train {parts} architecture={name} {task} out={name}" for name, task in tasks.items()]
    check = "check plugformer-extras" + ("" if thorough else " architecture=decoder_only backend=flash")
    listing = environment.commands(check, "train --help", "train experiment=extras_dyt --cfg job", *trained)
    assert listing.count("checks passed") == 6
    assert "extras_moe" in listing

    backends = "-m backend=reference,flash,sparse --json"
    used = [f"eval pretrained={name} {backends}" for name in tasks]
    for name, prompt in (("decoder_only", "'The import'"), ("encoder_decoder", "'5 6 7 8 9'")):
        used += [
            f"generate pretrained={name} decoding={d} max_new_tokens=9 --prompt {prompt} {backends}"
            for d in ("beam", "min_p")
        ]
    results = [json.loads(line) for line in environment.commands(*used).splitlines()]
    assert len(results) == 3 * len(used)
    for index, name in enumerate(tasks):
        saved = json.loads((environment.work / name / "result.json").read_text())["metrics"]["val_loss"]
        assert [r["val_loss"] for r in results[3 * index :][:3]] == pytest.approx([saved] * 3, rel=1e-5)
    for first in range(9, len(results), 3):
        assert results[first]["tokens"] == results[first + 1]["tokens"] == results[first + 2]["tokens"] != []


def test_the_ideas_package_passes_the_kit_and_runs_its_experiment(environment, wheel):
    environment.install(wheel)
    shutil.copytree(ROOT / "examples/plugformer-ideas", environment.work / "ideas", ignore=LEFTOVERS)
    environment.run("pip install -q --no-deps ./ideas")
    short = "train.steps=2 seeds=1 data.validation=0.01 out=out"
    check = "check block=canon architecture=decoder_only backend=flash"  # test_ideas.py checks them all
    assert environment.commands(check, f"ablate experiment=ideas {short}").count("checks passed") == 1
    arms = json.loads((environment.work / "out/sweep.json").read_text())["arms"]
    assert [arm["name"] for arm in arms] == ["baseline", "value_residual", "canon", "forgetting"]
    assert [arm["costs"]["parameters"] for arm in arms] == pytest.approx([arms[0]["costs"]["parameters"]] * 4, rel=0.01)


@pytest.mark.parametrize("name", ["dyt", "log_distance"])
def test_the_example_norm_and_bias_are_at_most_twelve_lines(name):
    text = (EXAMPLE / f"src/plugformer_extras/{name}.py").read_text()
    assert len([line for line in text.splitlines() if line.strip() and '"""' not in line]) <= 12


def test_the_example_imports_only_the_public_api():
    trees = [ast.parse(path.read_text()) for path in EXAMPLE.glob("src/**/*.py")]
    nodes = [node for tree in trees for node in ast.walk(tree)]
    modules = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    modules |= {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    assert {module for module in modules if module.split(".")[0] == "plugformer"} == {"plugformer"}
