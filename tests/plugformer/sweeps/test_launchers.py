from pathlib import Path

import pytest
import torch

from plugformer.composition.workspace import Workspace
from plugformer.sweeps.designing.grid import sweep_axes
from plugformer.sweeps.running.launcher import Launcher
from plugformer.sweeps.running.sharing import Resources
from support.runs import assert_same_weights, result
from support.sweeps import TINY, figures, report

pytest.importorskip("hydra_plugins.hydra_joblib_launcher")
pytest.importorskip("hydra_plugins.hydra_submitit_launcher")

SWEEP = ("ablate", "--plugin", "gain.py", *TINY, "dropout=0.1", "seeds=1", "threads=1")
NORMS = 3


def test_joblib_workers_find_plugins_give_the_same_figures_and_outlive_a_crash(command, experiment):
    from joblib.externals.loky import get_reusable_executor

    arms = "arms:\n  usual: {}\n  mine: {norm: gain}\n"
    command(*SWEEP, *experiment(arms), "out=alone")
    joblib = "defaults: [{override /hydra/launcher: joblib}]\nhydra: {launcher: {n_jobs: 2}}\n"
    try:
        command(*SWEEP, *experiment(f"{joblib}{arms}  dies: [norm=gain, norm.fault=kill]"), "out=out", status=1)
    finally:
        get_reusable_executor(reuse=True).shutdown()  # its workers would stay in this test's folder
    assert figures("out") == figures("alone") | {"dies": [{}]}
    assert "process ended early" in report()["arms"][2]["runs"][0]["error"]


def test_submitit_workers_find_plugins_and_configs_and_give_the_same_figures_when_requeued(command, experiment):
    chosen = experiment("norm: {name: gain, fault: preempt, after: 2}")
    command(*SWEEP, *chosen, "out=alone")
    command(*SWEEP, *chosen, "hydra/launcher=submitit_local", "out=out", "overwrite=true")
    assert figures("out") == figures("alone")
    assert len(list(Path("out/.submitit").rglob("*_result.pkl"))) == 1
    assert_requeued_after_step_3()


def assert_requeued_after_step_3():
    """The first process takes three steps, and the second the one that is left."""
    processes = [line.split()[0] for line in Path("calls").read_text().splitlines()]
    assert [processes.count(process) / NORMS for process in dict.fromkeys(processes)] == [3, 1]


def test_a_job_that_submitit_warns_saves_and_resumes_on_the_chosen_gpus(command, monkeypatch):
    train = ("train", "-m", "--plugin", "gain.py", *TINY, "dropout=0.1", "threads=1", "norm=gain")
    command(*train, "out=alone")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,3")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    command(*train, "norm.fault=preempt", "norm.after=2", "hydra/launcher=submitit_local", "out=out")
    assert_requeued_after_step_3()
    assert_same_weights("out/0", "alone/0")
    assert result("out/0")["curve"] == result("alone/0")["curve"]
    assert {line.split()[1] for line in Path("calls").read_text().splitlines()} == {"2,3"}


@pytest.mark.parametrize(
    ("visible", "overrides", "given"),
    [
        ("GPU-8f1c-02,MIG-GPU-77aa/1/0", [], "GPU-8f1c-02,MIG-GPU-77aa/1/0"),
        ("3,1", ["hydra.launcher.gpus_per_node=1"], "3"),
        ("3,1", ["+hydra.job.env_set.CUDA_VISIBLE_DEVICES='5'"], "5"),
    ],
)
def test_submitit_jobs_are_given_gpus_by_the_names_that_the_user_chose(monkeypatch, visible, overrides, given):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    overrides = ["hydra/launcher=submitit_local", *overrides]
    launcher = Launcher.of(sweep_axes(overrides, Workspace()), Workspace().configure(overrides))
    composed = Workspace().files().compose([*launcher.overrides, *launcher.limits])
    assert composed.hydra.job.env_set == {"CUDA_VISIBLE_DEVICES": given}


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
    resources = Resources.among(3)
    with resources.claimed(tmp_path):
        with resources.claimed(tmp_path):
            pass
        with resources.claimed(tmp_path), resources.claimed(tmp_path):
            assert threads[-1] == 5
    assert gpus == [0, 1, 1, 0]
    assert threads[-1] == 16


def test_an_experiment_may_set_what_hydra_gives_its_jobs(ablate, experiment):
    ablate(*experiment("hydra: {job: {env_set: {COLOUR: red}}}"), "seeds=1")
    assert "COLOUR: red" in Path("out/multirun.yaml").read_text()
