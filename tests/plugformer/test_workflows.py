"""`plugformer.train`, `evaluate`, `ablate` and `multirun`."""

import csv
import json
import subprocess
import sys
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas
import pytest
import torch

import plugformer
from plugformer.identity.code import code_digest
from support.runs import assert_same_weights, result, trained, write
from support.sweeps import TINY, report, results

pytestmark = pytest.mark.usefixtures("workplace")
CELL = """
import torch
import plugformer

GAIN = {gain}

def squash(x):
    return x.{squash}()

class Mine(torch.nn.Module):
    def forward(self, x):
        return GAIN * squash(x)

plugformer.register("activation", "mine", Mine)
"""


def test_they_give_what_the_commands_give(cli):
    run = plugformer.train(*TINY, "out=a")
    cli("train", *TINY, "out=b")
    assert_same_weights("a", "b")
    assert (run.folder, run.status, run.metrics) == (Path("a"), "completed", result("b")["metrics"])
    assert plugformer.evaluate("pretrained=a") == json.loads(cli("eval", "pretrained=a", "--json").out)
    tokens = torch.tensor([run.model.tokenizer.encode("the cat")])
    again = plugformer.train(*TINY, "out=a", "resume=true")
    assert not run.model.training
    assert torch.equal(run.model(tokens).logits, again.model(tokens).logits)


def test_a_model_is_never_loaded_from_a_folder_that_another_run_has_taken():
    trained("out=a")
    stored = trained("out=a", "resume=true")
    trained("out=a", "overwrite=true", "seed=1")
    with pytest.raises(plugformer.CheckpointError, match="no longer holds this run"):
        stored.model  # noqa: B018


def test_the_callers_process_is_left_as_it_was(capsys):
    state, threads = torch.get_rng_state(), torch.get_num_threads()
    with torch.no_grad():
        assert trained(f"threads={threads + 1}").status == "completed"
    assert (torch.get_rng_state().equal(state), torch.get_num_threads()) == (True, threads)
    assert tuple(capsys.readouterr()) == ("", "")


def test_a_sweeps_runs_are_flat_rows_with_each_factor_metric_and_cost():
    arms = "arms={plain:[],gated:{activation:geglu}}"
    sweep = plugformer.ablate(*TINY, "norm=rms,layer", "train.lr=1e-3,1e-2", arms, "seeds=1", "out=out", quiet=True)
    frame = pandas.DataFrame(sweep.runs)
    assert (sweep.folder, sweep.arms, sweep.whole) == (Path("out"), report()["arms"], True)
    assert frame.groupby(["arms", "norm", "train.lr"]).size().to_dict() == {
        (arm, norm, rate): 1 for arm in ("plain", "gated") for norm in ("rms", "layer") for rate in (1e-3, 1e-2)
    }
    for row in sweep.runs:
        stored = result(sweep.folder / row["folder"])
        assert row.items() >= {"seed": 0, **stored["metrics"], **stored["costs"], "seconds": stored["seconds"]}.items()
    with Path("out/runs.csv").open(newline="") as file:
        assert list(csv.DictReader(file)) == [
            {k: "" if v is None else str(v) for k, v in r.items()} for r in sweep.runs
        ]


@pytest.mark.slow
def test_a_notebooks_class_is_trained_again_only_when_what_it_does_has_changed(registry, monkeypatch):
    monkeypatch.setitem(sys.modules, "notebook", notebook := types.ModuleType("notebook"))

    def sweep(blank_lines=0, gain=1.0, squash="tanh"):
        exec("\n" * blank_lines + CELL.format(gain=gain, squash=squash), vars(notebook))
        return plugformer.ablate(*TINY, "activation=relu,mine", "seeds=1", "out=out", quiet=True).runs[1]["val_loss"]

    first, before = sweep(), results()
    assert (sweep(blank_lines=3), results()) == (first, before)
    assert len({first, sweep(gain=9.0), sweep(squash="sin")}) == 3
    assert len(results()) == 4


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("Settings(1)", "Settings(2)"),
        ("torch.nn.LeakyReLU(0.1)", "torch.nn.LeakyReLU(0.2)"),
        ("torch.nn.ReLU()", "torch.nn.Tanh()"),
        ("numpy.float32(1)", "numpy.float32(2)"),
        ("{'gains': [torch.ones(2)]}", "{'gains': [torch.zeros(2)]}"),
        ("helper('1')", "helper('2')"),
        ("helper('1').f", "helper('2').f"),
    ],
)
def test_what_a_registered_class_uses_is_part_of_it(registry, monkeypatch, before, after):
    def helper(value):
        monkeypatch.setitem(sys.modules, "helper", module := types.ModuleType("helper"))
        module.__file__ = str(write(Path("helper.py").resolve(), ""))
        exec(f"def f(): return {value}", vars(module))
        return module

    def code_with(value):
        cell = "import dataclasses, numpy\n@dataclasses.dataclass(frozen=True)\nclass Settings: gain: int"
        exec(cell + CELL.format(gain=value, squash="sin"), vars(notebook))
        return code_digest(registry["activation"]["mine"].origin)

    monkeypatch.setitem(sys.modules, "notebook", notebook := types.ModuleType("notebook"))
    notebook.helper = helper
    assert code_with(before) == code_with(before) != code_with(after)


def test_runs_in_threads_give_what_they_give_alone():
    def loss(seed):
        return trained("dropout=0.3", f"seed={seed}", "train.steps=20").metrics

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(loss, [0, 1])) == [loss(0), loss(1)]


@pytest.mark.slow
def test_a_notebooks_class_reaches_a_launchers_workers():
    keys = (*TINY, "activation=relu,mine", "seeds=1", "hydra/launcher=joblib", "hydra.launcher.n_jobs=2")
    cell = CELL.format(gain=2.0, squash="tanh") + f"assert plugformer.ablate(*{keys}).whole"
    done = subprocess.run([sys.executable, "-c", cell], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_a_multirun_gives_its_runs():
    runs = plugformer.multirun(*TINY, "seed=0,1", "out=m", quiet=True)
    assert [(run.folder, run.metrics) for run in runs] == [
        (Path(f"m/{n}"), result(f"m/{n}")["metrics"]) for n in (0, 1)
    ]
    with pytest.raises(plugformer.ConfigError, match=r"Use plugformer\.multirun"):
        plugformer.train("hydra.mode=MULTIRUN")
    for function in (plugformer.train, plugformer.evaluate, plugformer.ablate, plugformer.multirun):
        with pytest.raises(plugformer.ConfigError, match="Each override is one string"):
            function(["dim=8"])


def test_building_and_training_do_not_wait_for_what_only_sweeps_import():
    script = (
        "import sys, plugformer, plugformer.cli.train; plugformer.train;"
        "assert 'plugformer.sweeps.reporting.tables' not in sys.modules; plugformer.ablate, plugformer.Ablation"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
