"""What users of Hydra type."""

import json
import math
import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from omegaconf import OmegaConf

import plugformer
from plugformer.registry.kinds import KINDS
from support.runs import result, write
from support.sweeps import HYDRA_EXTENSIONS, MODEL, RECORDING, TINY, seen_by_callback

pytestmark = pytest.mark.usefixtures("workplace")
EXPERIMENT = "# @package _global_\ndim: 24\nnorm: {name: layer, eps: 0.1}\ntrain: {steps: 7, lr: 0.5}\n"


def composed(cli, *arguments):
    return yaml.safe_load(cli("train", "--cfg", "job", *arguments).out)


def test_a_deleted_key_is_as_if_no_file_had_set_it(cli):
    write("conf/experiment/mine.yaml", EXPERIMENT)
    config = composed(cli, "-cd", "conf", "experiment=mine", "~train.steps", "~norm.eps", "~dim=24", "seed=3", "~seed")
    assert (config["train"]["steps"], config["train"]["lr"], config["seed"]) == (1000, 0.5, 0)
    assert (config["norm"], "dim" in config) == ({"name": "layer"}, False)
    assert composed(cli, "-cd", "conf", "experiment=mine", "~norm", "norm=rms")["norm"] == {"name": "rms"}
    sizes = "dim=16", "depth=1", "heads=2", "vocab_size=9"
    assert plugformer.build("model=gpt2", *sizes, "~norm").spec.stacks[0].own.norm.name == "rms"
    for text in ("~dim=25", "~depth", "~norm.bias"):
        assert "nothing to delete" in cli("describe", "-cd", "conf", "experiment=mine", text, status=2).err


def test_deleting_an_experiments_axis():
    sweep = plugformer.ablate("experiment=demo", "~positional", "norm=rms,layer", dry_run=True, quiet=True)
    assert [arm["overrides"] for arm in sweep.arms] == [["norm=rms"], ["norm=layer"]]


def test_the_run_dir_is_out(cli):
    cli("train", *TINY, "hydra.run.dir=2024_01")
    cli("train", *TINY, "hydra.run.dir=o/${hydra.job.name}-${dim}-${seed}-${now:%Y}")
    write("conf/experiment/mine.yaml", "# @package _global_\nhydra: {run: {dir: 'from/${hydra:job.name}'}}")
    cli("train", *TINY, "-cd", "conf", "experiment=mine")
    cli("train", *TINY, "-cd", "conf", "experiment=mine", "out=typed")
    folders = ["2024_01", *Path().glob("o/plugformer-16-0-2???"), "from/plugformer", "typed"]
    assert [result(folder)["status"] for folder in folders] == ["completed"] * 4
    assert "Give one of them" in cli("train", *TINY, "hydra.run.dir=a", "out=b", status=2).err


def test_the_mode_may_ask_for_a_multirun(cli):
    cli("train", *TINY, "hydra.mode=multirun", "seed=3,4", "out=a")
    assert [result(f"a/{number}")["seed"] for number in (0, 1)] == [3, 4]
    assert len(cli("eval", "hydra.mode=MULTIRUN", "pretrained=a/0,a/1", "--json").out.splitlines()) == 2
    cli("train", *TINY, "hydra.mode=RUN", "out=b")
    assert result("b")["seed"] == 0


@pytest.mark.parametrize("defaults", ["[]", "[{norm: layer}, _self_]", "[plugformer, _self_, {override norm: layer}]"])
def test_a_primary_config_of_the_users_own(cli, defaults):
    write("conf/mine.yaml", f"defaults: {defaults}\ndim: 32\nheads: 2\ntrain: {{steps: '${{dim}}'}}\n")
    for flags in (["--config-dir", "conf", "--config-name", "mine"], ["-cn", "conf/mine.yaml"]):
        config = composed(cli, *flags, "--resolve", "model=gpt2", "dim=8")
        assert (config["dim"], config["train"]["steps"], config["model"]["positional"]) == (8, 8, "learned")
        assert config.get("norm") == (None if defaults == "[]" else {"name": "layer"})
    assert "no mien.yaml" in cli("train", "-cd", "conf", "-cn", "mien", status=2).err
    assert "goes with --cfg" in cli("train", "--resolve", status=2).err


def test_a_primary_config_may_hold_a_sweep(cli):
    write("conf/mine.yaml", "seed: 5\nhydra: {mode: MULTIRUN, sweeper: {params: {norm: 'rms,layer'}}}")
    cli("train", "-cp", "conf", "-cn", "mine", *TINY, "out=a")
    assert [(result(f"a/{n}")["seed"], result(f"a/{n}")["model"]["norm"]["name"]) for n in (0, 1)] == [
        (5, "rms"),
        (5, "layer"),
    ]
    sweep = plugformer.ablate(*TINY, "seeds=1", config_dirs="conf", config_name="mine", quiet=True)
    assert (sweep.folder, sweep.whole) == (Path("runs/mine"), True)
    assert "--config-name mine" in sweep.arms[1]["command"]
    write("conf/placed.yaml", "hydra: {sweep: {dir: 'runs/${hydra.job.name}'}}")
    assert plugformer.ablate(*TINY, config_name="conf/placed", dry_run=True).folder == Path("runs/plugformer")
    assert sorted(path.name for path in Path().iterdir()) == ["a", "conf", "runs", "text.txt"]


def test_a_sweeper_plugin_is_told_the_headline_and_which_way_is_better():
    """In a process of its own, since Hydra looks for its plugins once."""
    write(
        "conf/experiment/search.yaml",
        "# @package _global_\nhydra: {sweeper: {params: {train.lr: 'interval(0.01,0.03)'}}}",
    )
    search = ["train", "-m", "hydra/sweeper=bisecting"]
    commands = [
        [*search, *TINY, "-cd", "conf", "experiment=search", "norm=rms,layer,rms", "out=low", RECORDING],
        [*search, *MODEL, "task=copy", "task.examples=4", "train.steps=2", "heads=2,3,4", "out=high"],
        [*search, *MODEL, "task=copy", "heads=2,4,8", "hydra.sweeper.direction=minimize"],
        ["ablate", "hydra/sweeper=bisecting"],
    ]
    script = f"from plugformer.cli.main import main; print([main(command) for command in {commands}])"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(HYDRA_EXTENSIONS), *sys.path])}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert done.stdout.splitlines()[-1] == "[0, 1, 2, 2]", done.stdout + done.stderr
    low, high = ([result(f"{folder}/{number}") for number in range(3)] for folder in ("low", "high"))
    assert [(run["lr"], run["model"]["norm"]["name"]) for run in low[:2]] == [
        (0.01, "rms"),
        (pytest.approx(0.02), "layer"),
    ]
    told = {folder: json.loads(Path(folder, "told.json").read_text()) for folder in ("low", "high")}
    assert told["low"] == {"direction": "minimize", "scores": [run["metrics"]["val_loss"] for run in low]}
    scores = [high[0]["metrics"]["accuracy"], -math.inf, high[2]["metrics"]["accuracy"]]
    assert told["high"] == {"direction": "maximize", "scores": scores}
    seen = seen_by_callback("job-0", "low")
    assert seen["task"] == seen["returned"] == [*TINY, "experiment=search", "out=low", "train.lr=0.01", "norm=rms"]
    assert "a higher accuracy is better" in done.stderr


def test_the_default_preset_names_the_default_parts_for_interpolation(cli):
    named = OmegaConf.load(Path(__file__).parents[2] / "conf/model/default.yaml")
    defaults = {kind.name: kind.default for kind in KINDS.values() if kind.name in named}
    assert defaults == {name: named[name] for name in defaults}
    cli("train", "model=default", *TINY, "out=runs/${norm}-${activation}")
    assert Path("runs/rms-swiglu/result.json").exists()
