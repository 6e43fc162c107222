"""Sweeps and single runs on a real Slurm, which `make test-slurm` installs and these tests start for themselves."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from plugformer.training.launching.launcher import MOST_RESTARTS
from support import mishaps
from support.runs import result
from support.slurm import NODES, cancel_all, private_slurm, slurm, wait_until
from support.sweeps import DATA, MODEL, report

pytestmark = [pytest.mark.slurm, pytest.mark.skipif(not Path("/usr/sbin/slurmctld").exists(), reason="no Slurm")]

RUN = (*MODEL, *DATA, "train.steps=11", "train.batch_size=8", "train.save_every=2", "threads=1")
LADDER = ("ablate", *(key for key in RUN if key != "dim=16"), "ladder.dim=[8,12,16]", "seeds=1")
WATCHED = ("--plugin", mishaps.__file__, "callbacks.mishaps=true")
LOOPBACK = {"0100007F", "00000000000000000000000001000000", "0000000000000000FFFF00000100007F"}
"""127.0.0.1, ::1 and ::ffff:127.0.0.1, as /proc/net writes them."""


@pytest.fixture(scope="module")
def daemons():
    with pytest.MonkeyPatch.context() as monkeypatch, private_slurm(monkeypatch) as process_ids:
        yield process_ids


@pytest.fixture
def submit(daemons, command, tmp_path):
    """Runs a command through the launcher, into out/."""

    def run(name, *arguments, status=0):
        launcher = "hydra/launcher=submitit_slurm", f"hydra.launcher.name={tmp_path.name}"
        return command(name, *WATCHED, *arguments, *launcher, "out=out", status=status)

    yield run
    cancel_all()


def starts(**wanted):
    """What each rank noted each time that it began to train."""
    noted = map(json.loads, Path("starts.jsonl").read_text().splitlines())
    return [start for start in noted if wanted.items() <= start.items()]


def job_states(tmp_path):
    return sorted(slurm("squeue", "--noheader", "--array", "--states=all", f"--name={tmp_path.name}", "-o%T").split())


def assert_same_losses(folder, other):
    ours, theirs = result(folder), result(other)
    assert ours["metrics"]["val_loss"] == pytest.approx(theirs["metrics"]["val_loss"], abs=1e-4)
    assert dict(ours["curve"]) == pytest.approx(dict(theirs["curve"]), abs=1e-4)


def runs_by_size(folder):
    runs = [path.parent for path in Path(folder).rglob("result.json")]
    return sorted(runs, key=lambda run: result(run)["parameters"])


def test_slurm_listens_on_loopback_alone(daemons):
    addresses = [address for daemon in daemons for address in mishaps.listening(daemon)]
    assert addresses == ["0100007F"] * (1 + len(NODES))


@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_a_ladder_gives_the_losses_of_one_process_despite_a_lost_rank_and_preemption(
    command, submit, monkeypatch, tmp_path, parallel
):
    command(*LADDER, "hydra/launcher=basic", "out=alone")
    monkeypatch.setenv("MISHAPS", "kill:5,warn:7,preempt:9")
    submit(*LADDER, "ladder.devices=[1,1,2]", f"parallel={parallel}", "overwrite=true")
    assert len(runs_by_size("out")) == 3
    for run, alone in zip(runs_by_size("out"), runs_by_size("alone"), strict=True):
        assert_same_losses(run, alone)
    # The lost rank costs no place in the queue, but the save of step 4 may be unfinished. A signal costs no step.
    for rank in (0, 1):
        history = [(start["step"], start["requeued"]) for start in starts(ranks=2, rank=rank)]
        assert history in [[(0, 0), (saved, 0), (7, 1), (9, 2)] for saved in (2, 4)]
    assert len(starts(ranks=1, step=0, requeued=0)) == 2
    assert {start["submitted"] for start in starts()} == {3}
    assert job_states(tmp_path) == ["COMPLETED"] * 3
    assert {address for start in starts() for address in start["listening"]} <= LOOPBACK


def test_a_single_run_spans_two_nodes_and_outlives_a_rank(command, submit, monkeypatch):
    command("train", *RUN, "out=alone")
    monkeypatch.setenv("MISHAPS", "kill:5")
    printed = submit("train", *RUN, "nodes=2", "devices=2", "parallel=hsdp", "hydra.launcher.partition=both")
    assert_same_losses("out", "alone")
    assert f"val_loss {result('out')['metrics']['val_loss']:.4f}" in printed.out
    resumed = sorted((start["rank"], start["node"]) for start in starts() if start["step"] > 0)
    assert resumed == [(rank, NODES[rank // 2]) for rank in range(4)]
    assert {address for start in starts() for address in start["listening"]} <= LOOPBACK


def test_cancelled_jobs_are_saved_and_not_submitted_again(submit, monkeypatch, tmp_path):
    monkeypatch.setenv("MISHAPS", "cancel:3")
    sweep = ("train", "-m", *RUN, "devices=2,1")
    printed = submit(*sweep, status=1)
    assert "CANCELLED" in result("out/0")["error"]
    assert "CANCELLED" in printed.out
    assert result("out/1")["status"] == "completed"
    assert job_states(tmp_path) == ["CANCELLED", "COMPLETED"]
    submit(*sweep, "resume=true")
    assert [start["step"] for start in starts(ranks=2, rank=0)] == [0, 3]
    assert_same_losses("out/0", "out/1")


def test_ctrl_c_cancels_the_job_and_the_same_command_resumes_it(submit, monkeypatch, tmp_path):
    monkeypatch.setenv("MISHAPS", "interrupt:3")
    monkeypatch.setenv("SUBMITTER", str(os.getpid()))
    submit("train", *RUN, "devices=2", status=130)
    wait_until(lambda: job_states(tmp_path) == ["CANCELLED"])
    submit("train", *RUN, "devices=2", "resume=true")
    assert [start["step"] for start in starts(rank=0)] == [0, 3]
    assert result("out")["status"] == "completed"


@pytest.mark.parametrize(
    ("mishap", "tries", "error"),
    [
        ("always", 1 + MOST_RESTARTS, "ended early (FAILED)"),
        ("fail", 1, "the last rank broke"),
        ("warn", 1, "timed-out too many times"),
    ],
)
def test_a_run_that_cannot_finish_is_given_up(submit, monkeypatch, mishap, tries, error):
    monkeypatch.setenv("MISHAPS", f"{mishap}:1")
    # In a job this short, submitit takes any warning for the time limit's.
    submit("ablate", *RUN, "devices=2", "seeds=1", "hydra.launcher.timeout_min=10", status=1)
    assert len(starts(rank=0)) == tries
    assert error in report()["arms"][0]["runs"][0]["error"]


def test_each_run_gets_its_gpus_though_the_submitting_node_has_none(submit):
    submit("train", "-m", *RUN, "device=auto", "devices=1,2", "hydra.launcher.partition=gpu")
    assert [len(start["gpus"].split(",")) for start in starts(ranks=1)] == [1]
    assert sorted((start["local_rank"], start["gpus"]) for start in starts(ranks=2)) == [("0", "0,1"), ("1", "0,1")]


def test_a_job_that_can_never_start_is_not_awaited(submit, tmp_path):
    assert "could not be submitted" in submit("train", *RUN, "hydra.launcher.partition=nowhere", status=2).err
    submit("train", "-m", *RUN, "devices=1,8", status=1)
    assert result("out/0")["status"] == "completed"
    assert "asks for more than the partition cpu has" in result("out/1")["error"]
    assert job_states(tmp_path) == ["CANCELLED", "COMPLETED"]


def test_the_users_own_srun_starts_the_ranks(daemons, command):
    command("train", *RUN, "out=alone")
    srun = ("srun", "--partition=gpu", "--ntasks-per-node=2", "--nodes=1", "--gpus-per-task=1", "--ntasks=2")
    train = (sys.executable, "-m", "plugformer", "train", *WATCHED, *RUN, "devices=2", "out=out")
    subprocess.run([*srun, *train], check=True, timeout=120)
    assert_same_losses("out", "alone")
    seen = sorted((start["rank"], start["local_rank"], start["gpus"]) for start in starts())
    assert seen == [(0, "0", "0"), (1, "0", "1")]
    assert {address for start in starts() for address in start["listening"]} <= LOOPBACK
