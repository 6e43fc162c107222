import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from plugformer.sweeps.grid import sweep_axes
from plugformer.sweeps.launcher import Launcher
from plugformer.sweeps.sharing import Share
from plugformer.workspace import Workspace
from support.sweeps import TINY, figures, report, results

pytest.importorskip("hydra_plugins.hydra_joblib_launcher")
pytest.importorskip("hydra_plugins.hydra_submitit_launcher")

JOBLIB = ("hydra/launcher=joblib", "hydra.launcher.n_jobs=2")


def in_a_new_process(*arguments):
    return subprocess.run([sys.executable, "-m", "plugformer", *arguments], check=False).returncode


@pytest.mark.parametrize(("launcher", "seeds"), [((), 2), (("hydra/launcher=submitit_local",), 1)])
def test_workers_find_plugins_and_configs_and_give_the_same_figures(command, experiment, launcher, seeds):
    joblib = "defaults: [{override /hydra/launcher: joblib}]\nhydra: {launcher: {n_jobs: 2}}\n"
    chosen = experiment(text := "dropout: 0.1\narms: {usual: {}, mine: {norm: gain}}")
    sweep = ("ablate", "--plugin", "gain.py", *chosen, *TINY, f"seeds={seeds}", "threads=1")
    command(*sweep, "out=alone")
    experiment(text if launcher else joblib + text)
    assert in_a_new_process(*sweep, *launcher, "out=out") == 0
    assert figures("out") == figures("alone")
    assert [arm["n"] for arm in report()["arms"]] == [seeds, seeds]
    assert ("LocalLauncher" if launcher else "JoblibLauncher") in Path("out/multirun.yaml").read_text()


def test_a_worker_that_dies_does_not_stop_the_rest(command, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")
    sweep = ("train", "-m", "--plugin", "gain.py", *TINY, "norm=gain", "norm.fault=kill,none,other")
    assert in_a_new_process(*sweep, *JOBLIB, "out=out") == 1
    dead, *rest = (json.loads(path.read_text()) for path in sorted(results()))
    assert dead["status"] == "failed" and "process ended early" in dead["error"]
    assert [(result["status"], result["threads"]) for result in rest] == [("completed", 1)] * 2
    command("report", "out")
    assert [arm["runs"][0]["status"] for arm in report()["arms"]] == ["failed", "completed", "completed"]


@pytest.mark.parametrize(
    ("overrides", "workers", "limit"),
    [
        ([], 1, None),
        (["hydra/launcher=joblib"], 4, "hydra.launcher.n_jobs=4"),
        (["hydra/launcher=joblib", "hydra.launcher.n_jobs=8"], 8, "hydra.launcher.n_jobs=8"),
        (["hydra/launcher=submitit_local"], 4, "hydra.launcher.gpus_per_node=4"),
        (["hydra/launcher=submitit_local", "hydra.sweeper.max_batch_size=2"], 2, "hydra.sweeper.max_batch_size=2"),
        (["hydra/launcher=submitit_slurm"], None, None),
    ],
)
def test_local_launchers_run_one_job_for_each_gpu(monkeypatch, overrides, workers, limit):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    launcher = Launcher.of(sweep_axes(overrides, Workspace()), Workspace().configure(overrides))
    assert launcher.workers == workers
    assert limit in launcher.limits if limit else not launcher.limits


def test_parallel_runs_share_out_threads_and_gpus(monkeypatch, tmp_path):
    threads, gpus = [], []
    monkeypatch.setattr(torch, "get_num_threads", lambda: 16)
    monkeypatch.setattr(torch, "set_num_threads", threads.append)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "set_device", gpus.append)
    share = Share.among(3)
    with share.claimed(tmp_path):
        with share.claimed(tmp_path):
            pass
        with share.claimed(tmp_path), share.claimed(tmp_path):
            assert threads[-1] == 5
    assert gpus == [0, 1, 1, 0]
    assert threads[-1] == 16


def test_an_experiment_may_set_what_hydra_gives_its_jobs(ablate, experiment):
    ablate(*experiment("hydra: {job: {env_set: {COLOUR: red}}}"), "seeds=1")
    assert "COLOUR: red" in Path("out/multirun.yaml").read_text()
