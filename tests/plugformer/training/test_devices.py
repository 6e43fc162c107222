"""`devices=N` on one machine: what is refused, and runs whose ranks fail, are killed or are told to stop."""

import inspect
import json
import os
import signal
import subprocess
import sys
import threading
import warnings
from pathlib import Path

import psutil
import pytest
import torch

import plugformer
from plugformer.registry.discovery import load_file
from plugformer.sweeps.running.resources import Resources
from plugformer.training import compiling
from plugformer.training.devices.hardware import Hardware
from plugformer.training.devices.parallel import Ranks
from plugformer.training.launching import launcher
from plugformer.training.optimisation.muon import BatchedMuon
from support import accidents
from support.runs import TINY, job, result, weights

RUN = ("task=copy", "task.examples=8", "train.length=8", "train.batch_size=5", "train.steps=8", "train.save_every=2")
LADDER = ("depth=1", "heads=2", "device=cpu", *RUN, "ladder.dim=[8,16,24]", "seeds=1")
STAGED = {"plugins": accidents.__file__, "quiet": True}
PARTS = """
import torch, plugformer

class Descent(torch.optim.Rprop):
    pass

class Used(torch.nn.Module):
    slope, seen, optimizer = 2, [], Descent
    def forward(self, x):
        return (self.slope * x).tanh()

class Idle(Used):
    slope = 1

@plugformer.hookimpl
def plugformer_register(registry):
    registry.add("activation", "used", Used)
    registry.add("activation", "idle", Idle)
"""


@pytest.fixture
def every_start(thorough):
    if not thorough:
        pytest.skip("each start of the ranks takes seconds")


def stage(*events):
    Path("accidents.json").write_text(json.dumps(events))


def starts():
    return [json.loads(line) for line in Path("starts.jsonl").read_text().splitlines()]


def first_steps():
    return [start["step"] for start in starts() if start["rank"] == 0]


def assert_no_rank_is_left():
    def runs(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    assert [start for start in starts() if runs(start["pid"])] == []


def assert_same_losses(found, wanted):
    assert [loss for _, loss in found["curve"]] == pytest.approx([loss for _, loss in wanted["curve"]], abs=1e-4)
    assert found["metrics"] == pytest.approx(wanted["metrics"], abs=1e-4)


def results_of(ablation):
    return [result(ablation.folder / arm["runs"][0]["folder"]) for arm in ablation.arms]


def test_a_job_is_planned_for_the_ranks_to_come():
    planned = job(*RUN, "train.batch_size=12", "train.accumulate=2", "devices=3", "parallel=fsdp")
    assert (planned.ranks, planned.pass_size) == (Ranks(0, 3, "fsdp", planned=True), 2)
    with pytest.raises(plugformer.ConfigError, match="have not been started"), planned.ranks.joined(planned.hardware):
        pass


@pytest.mark.parametrize("command", [["train"], ["train", "-m"], ["ablate", "--dry-run"]])
@pytest.mark.parametrize(
    ("override", "message"),
    [("parallel=fsdp", "would do nothing in one process"), ("nodes=2", "submitit_slurm"), ("devices=6", "be cut")],
)
def test_refusals(cli, command, override, message):
    assert message in cli(*command, *TINY, *RUN, override, "out=out", status=2).err
    assert not Path("out").exists()


def test_eval_and_callback_objects_refuse_devices(cli):
    assert "devices would do nothing in eval" in cli("eval", "pretrained=run", "devices=2", status=2).err
    with pytest.raises(plugformer.ConfigError, match="cannot reach the objects"):
        plugformer.train(*TINY, *RUN, "devices=2", callbacks=plugformer.Callback())


def test_a_class_that_cannot_be_sent_is_refused(workplace, registry):
    plugformer.register("callback", "locked", type("Locked", (plugformer.Callback,), {"lock": threading.Lock()}))
    with pytest.raises(plugformer.ConfigError, match="cannot be sent"):
        plugformer.train(*TINY, *RUN, "devices=2", "callbacks.locked=true", quiet=True)


def test_ranks_take_the_gpus_that_they_are_given_and_no_more_than_there_are(monkeypatch, tmp_path):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6")
    environments = launcher.Launcher(job(*RUN, "devices=2"), tmp_path, 1, gpus=(2, 0))._environments()
    assert [(its["CUDA_VISIBLE_DEVICES"], its["LOCAL_RANK"]) for its in environments.values()] == [
        ("6,4", "0"),
        ("6,4", "1"),
    ]
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    with pytest.raises(plugformer.ConfigError, match="finds 3 GPU"):
        Ranks(0, 4, "ddp", planned=True).refuse_beyond_this_machine(Hardware(torch.device("cuda"), torch.float32))


def test_keys_must_agree_with_torchrun(monkeypatch):
    for name, value in {"RANK": 5, "LOCAL_RANK": 1, "WORLD_SIZE": 8, "LOCAL_WORLD_SIZE": 4}.items():
        monkeypatch.setenv(name, str(value))
    for keys in ([], ["devices=4"], ["devices=4", "nodes=2"]):
        assert job(*RUN, "train.batch_size=8", *keys).ranks == Ranks(5, 8, "ddp", nodes=2)
    for key in ("devices=8", "devices=1", "nodes=1", "nodes=4"):
        with pytest.raises(plugformer.ConfigError, match=f"{key}, but this command was started as 4 rank"):
            job(*RUN, "train.batch_size=8", key)


def test_parallel_is_left_out_of_the_sizes_that_have_one_device(workplace):
    planned = plugformer.ablate(*LADDER, "ladder.devices=[1,1,2]", "parallel=fsdp", dry_run=True, quiet=True)
    assert ["parallel=fsdp" in arm["command"] for arm in planned.arms] == [False, False, True]


def test_a_rank_refuses_to_train_without_the_callers_patch(workplace, registry, monkeypatch):
    Path("parts.py").write_text(PARTS)
    load_file(Path("parts.py").resolve())
    used, idle = (registry["activation"][name].cls for name in ("used", "idle"))
    planned = job(*RUN, "devices=2", "activation=used")

    def expected_with(owner, name, value):
        with monkeypatch.context() as in_the_caller:
            in_the_caller.setattr(owner, name, value, raising=False)
            return launcher.ExpectedJob.of(planned)

    with pytest.raises(plugformer.ConfigError, match=r"lack this one's change to torch\.nn\.functional\.silu"):
        expected_with(torch.nn.functional, "silu", torch.tanh).refuse_another(planned)
    with pytest.raises(plugformer.ConfigError, match="lack this one's change to activation=used"):
        expected_with(used, "slope", 3).refuse_another(planned)
    expected_with(idle, "slope", 3).refuse_another(planned)
    expected_with(compiling, "__compiled_fn_1", lambda: None).refuse_another(planned)  # as torch.compile leaves one
    expected_with(used, "seen", ["a cache that has filled"]).refuse_another(planned)

    monkeypatch.setattr(BatchedMuon, "step", inspect.unwrap(BatchedMuon.step))
    expected = launcher.ExpectedJob.of(planned)
    for optimizer in (used.optimizer, BatchedMuon):  # PyTorch wraps the `step` of each
        torch.optim.Optimizer.__init__(object.__new__(optimizer), [torch.zeros(2, 2)], {})
    assert BatchedMuon.step.hooked and "step" in vars(used.optimizer)
    expected.refuse_another(planned)


def test_more_processes_than_memory_holds_are_refused(workplace, monkeypatch):
    monkeypatch.setattr("plugformer.training.devices.parallel.host_memory", lambda: 500_000_000)
    with pytest.raises(plugformer.ConfigError, match=r"devices=4 starts as many processes, and 0\.5 GB"):
        plugformer.train(*TINY, *RUN, "devices=4")


def test_restarts_are_bounded(workplace, monkeypatch, caplog):
    monkeypatch.setattr(launcher.sys, "executable", "false")  # every rank ends at once, without a word
    with pytest.raises(launcher.RankLost, match=r"ended early, with status 1, and the run had been restarted 3 times"):
        plugformer.train(*TINY, *RUN, "devices=2", quiet=True)
    assert caplog.text.count("goes on from its last save") == 3


@pytest.mark.slow
@pytest.mark.parametrize(("parallel", "killed", "at_once"), [("fsdp", 1, 1), ("ddp", 0, 2)])
def test_a_ladder_survives_a_lost_rank_and_a_preemption(
    workplace, registry, monkeypatch, thorough, parallel, killed, at_once
):
    if parallel == "ddp" and not thorough:
        pytest.skip("each start of the ranks takes seconds")

    class Softsign(torch.nn.Module):
        def forward(self, x):
            return x / (1 + x.abs())

    plugformer.register("activation", "softsign", Softsign)
    ladder = *LADDER, "activation=softsign", "optimizer=muon"
    alone = plugformer.ablate(*ladder, "out=alone", "hydra/launcher=basic", quiet=True)
    monkeypatch.setattr("plugformer.workflows.ablating.resources_for", lambda *_: Resources(1, at_once, False))
    stage([5, killed, "SIGKILL", "rank"], [7, 1, "SIGUSR2", "launcher"])
    given = *ladder, "ladder.devices=[1,1,2]", f"parallel={parallel}", "callbacks.accidents=true", "out=out"
    if at_once == 1:
        with pytest.raises(SystemExit, match=str(128 + signal.SIGUSR2)):
            plugformer.ablate(*given, "overwrite=true", **STAGED)
    ablation = plugformer.ablate(*given, **STAGED)  # a pool starts a worker's run again by itself
    assert first_steps() in ([0, 2, 7], [0, 4, 7])  # step 4 is saved in the background
    assert [found["ranks"] for found in results_of(ablation)] == [1, 1, 2]
    for found, wanted in zip(results_of(ablation), results_of(alone), strict=True):
        assert_same_losses(found, wanted)
    assert {address for start in starts() for address in start["listens"]} == {"127.0.0.1"}
    assert_no_rank_is_left()


@pytest.mark.slow
def test_the_error_of_one_rank_is_raised_once_after_what_the_ranks_said(
    workplace, registry, capsys, monkeypatch, every_start
):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)

    class Fragile(plugformer.Callback):
        def on_start(self, run):
            print(f"began with {torch.get_num_threads()} thread, {torch.backends.cudnn.benchmark}")
            warnings.warn("It is fragile.", stacklevel=1)

        def on_step(self, run, figures):
            if not run.leads:
                raise KeyError("broken")

    plugformer.register("callback", "fragile", Fragile)
    with pytest.warns(UserWarning, match="fragile") as warned, pytest.raises(KeyError, match="broken") as raised:
        plugformer.train(*TINY, *RUN, "devices=2", "threads=1", "callbacks.fragile=true", "out=run")
    assert "in rank 1" in raised.value.__notes__[0] and "in on_step" in raised.value.__notes__[0]
    printed = capsys.readouterr()
    assert (printed.out.count("began with 1 thread, True\n"), len(warned)) == (2, 1)
    assert "Traceback" not in printed.err
    assert "Warning: It is fragile." in json.loads(Path("run/run.json").read_text())["notes"]


@pytest.mark.slow
def test_a_single_run_resumes_after_a_lost_rank_and_gives_its_model(workplace, registry, every_start):
    alone = plugformer.train(*TINY, *RUN, "out=run", quiet=True)
    stage([5, 0, "SIGKILL", "rank"])
    run = plugformer.train(*TINY, *RUN, "devices=2", "callbacks.accidents=true", "out=run", "overwrite=true", **STAGED)
    assert first_steps() in ([0, 2], [0, 4]) and run.result["ranks"] == 2
    assert_same_losses(run.result, alone.result)
    assert all(torch.equal(run.model.state_dict()[name], stored) for name, stored in weights("run").items())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["SIGINT", "SIGHUP", "SIGKILL"])
def test_a_signal_to_the_launcher_saves_the_run_and_leaves_no_rank(workplace, every_start, name):
    stage([3, 1, name, "launcher"])
    arguments = *TINY, *RUN, "devices=2", "callbacks.accidents=true", "out=run", "--plugin", accidents.__file__
    environment = os.environ | {"TMPDIR": str(workplace)}
    done = subprocess.run(
        [sys.executable, "-m", "plugformer", "train", *arguments], env=environment, capture_output=True, timeout=300
    )
    if name == "SIGKILL":
        assert done.returncode == -signal.SIGKILL
        left = [each for each in psutil.process_iter() if each.pid in {start["pid"] for start in starts()}]
        psutil.wait_procs(left, 60)
    else:
        assert done.returncode == 128 + signal.Signals[name]
        assert done.stderr.count(b"Saved step 3") == 1 and b"Traceback" not in done.stderr
    assert (result("run")["status"], result("run")["steps"]) == ("interrupted", 3)
    assert_no_rank_is_left()
    assert list(workplace.glob("plugformer-ranks-*")) == []
