"""What is asked of Slurm, and what a task makes of Slurm's variables. test_on_slurm.py has the real thing."""

import os
from pathlib import Path

import pytest

from plugformer.composition.workspace import Workspace
from plugformer.registry.errors import ConfigError
from plugformer.sweeps.running.resources import Demand
from plugformer.sweeps.running.settings import LaunchSettings
from plugformer.sweeps.running.slurm_request import SlurmRequest
from plugformer.training.launching.slurm_tasks import rank_variables

pytest.importorskip("hydra_plugins.hydra_submitit_launcher")

SLURM = "hydra/launcher=submitit_slurm"
SINFO = ["cpu* (null)", "mixed (null)", "mixed gpu:a100:8(S:0-1)"]


@pytest.fixture(scope="module")
def defaults():
    settings = LaunchSettings.of([SLURM], Workspace(), Workspace().configure([]))
    return SlurmRequest.of(settings.compose(Path("out")).hydra.launcher).launcher


@pytest.mark.parametrize(
    ("given", "cpu_only", "asked"),
    [
        ({}, False, {}),
        ({"partition": "mixed"}, False, {"gpus_per_node": 4}),
        ({"partition": "cpu,mixed"}, False, {"gpus_per_node": 4}),
        ({"partition": "mixed"}, True, {}),
        ({"partition": "mixed", "gpus_per_node": 0}, False, {}),
        ({"gpus_per_node": 4}, False, {"gpus_per_node": 4}),
        ({"gpus_per_task": 1}, False, {"gpus_per_node": 4}),
        ({"gres": "gpu:a100,scratch:10"}, False, {"gres": "gpu:a100:4,scratch:10"}),
        ({"gres": "gpu:4"}, False, {"gres": "gpu:4"}),
        ({"gres": "scratch:10", "partition": "mixed"}, False, {"gres": "scratch:10", "gpus_per_node": 4}),
    ],
)
def test_a_run_asks_for_a_task_and_a_gpu_for_each_device(defaults, monkeypatch, given, cpu_only, asked):
    monkeypatch.delenv("SBATCH_PARTITION", raising=False)
    monkeypatch.setattr(SlurmRequest, "call", lambda *arguments: SINFO)
    shape = SlurmRequest(defaults | given).shape(Demand(devices=4, nodes=3, cpu_only=cpu_only))
    assert {key: value for key, value in shape.items() if value} == {"nodes": 3, "tasks_per_node": 4, **asked}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([SLURM, "hydra.launcher.tasks_per_node=2"], "Use devices=2"),
        ([SLURM, "hydra.launcher.nodes=3"], "Use nodes=3"),
        (["hydra/launcher=submitit_local", "hydra.launcher.tasks_per_node=2"], "Use devices=2"),
        ([SLURM, "+hydra.launcher.additional_parameters.ntasks=2"], "ntasks cannot be used"),
        ([SLURM, "hydra.launcher.gpus_per_node=1"], "would do nothing with device=cpu"),
        ([SLURM, "hydra.launcher.gpus_per_node=1", "device=auto", "devices=1,2"], "1 GPU(s) on each node to a run"),
        ([SLURM, "hydra.launcher.gres='gpu:a100:8'", "device=auto"], "8 GPU(s) on each node to a run"),
    ],
)
def test_settings_that_a_run_would_ignore_are_refused(refusal, overrides, message):
    assert message in refusal("seeds=1", "--dry-run", *overrides)


@pytest.fixture
def task(monkeypatch):
    """The second task on the third node of `srun --nodes=3 --ntasks-per-node=2`."""
    step = {"NUM_TASKS": "6", "TASKS_PER_NODE": "2(x3)", "ID": "0", "NODELIST": "rack[2-3]-gpu[07,09-12],cpu1"}
    variables = {f"SLURM_STEP_{name}": value for name, value in step.items()}
    variables |= {"SLURM_JOB_ID": "81", "SLURM_NODEID": "2", "SLURM_LOCALID": "1"}
    monkeypatch.setattr(os, "environ", variables)
    return variables


def test_a_task_becomes_the_rank_of_its_place(task):
    variables = rank_variables(devices=2, nodes=3)
    port = variables.pop("MASTER_PORT")
    place = {"RANK": "5", "LOCAL_RANK": "1", "WORLD_SIZE": "6", "LOCAL_WORLD_SIZE": "2"}
    assert variables == place | {"MASTER_ADDR": "rack2-gpu07"}
    for name in ("SLURM_JOB_ID", "SLURM_STEP_ID"):
        task[name] = str(int(task[name]) + 1)
        assert rank_variables(2, 3)["MASTER_PORT"] != port


@pytest.mark.parametrize(("visible", "on_node", "gpu"), [("0,1", "2", "1"), ("3", "2", "0"), ("3", "1", "1")])
def test_a_task_takes_its_only_gpu_unless_the_others_have_the_same(task, visible, on_node, gpu):
    task |= {"CUDA_VISIBLE_DEVICES": visible, "SLURM_GPUS_ON_NODE": on_node}
    assert rank_variables(2, 3)["LOCAL_RANK"] == gpu


def test_tasks_are_ranks_only_if_the_run_asks_for_them(task):
    assert rank_variables(devices=1, nodes=1) == {}
    with pytest.raises(ConfigError, match="Give srun --nodes=2 --ntasks-per-node=3"):
        rank_variables(devices=3, nodes=2)


@pytest.mark.parametrize(("tasks", "terminal", "rank"), [("1", False, None), ("6", True, None), ("6", False, "5")])
def test_a_lone_task_or_an_interactive_shell_is_no_rank(task, monkeypatch, tasks, terminal, rank):
    task |= {"SLURM_STEP_NUM_TASKS": tasks, "SLURM_PTY_PORT": "40001"}
    monkeypatch.setattr(os, "isatty", lambda descriptor: terminal)
    assert rank_variables(devices=2, nodes=3).get("RANK") == rank
