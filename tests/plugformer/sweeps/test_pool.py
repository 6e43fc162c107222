"""The default launcher: how many runs share the machine, and that sharing it changes and loses nothing."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import torch

import plugformer
from plugformer.components.norms import RMSNorm
from plugformer.composition.workspace import Workspace
from plugformer.registry.entries import Entry, Origin
from plugformer.registry.kinds import KINDS
from plugformer.sweeps.analysis.comparing import unequal_pace
from plugformer.sweeps.outcomes import Outcome
from plugformer.sweeps.running import executor, resources
from plugformer.sweeps.running.progress_files import ProgressFiles
from plugformer.sweeps.running.resources import Resources
from plugformer.sweeps.running.worker import Worker
from plugformer.training.graphs.step_graphs import GRAPHED_STEP, GRAPHED_UPDATE
from plugformer.utils import host
from plugformer.workflows.search import Objective
from plugformer.workflows.session import Terminal
from support.sweeps import MODEL, TINY, figures, made_up, report

pytestmark = pytest.mark.slow
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it forks, and signals a process group")
two_cores = pytest.mark.skipif(host.usable_cores() < 2, reason="one core")
forks = pytest.mark.skipif(sys.platform != "linux" or torch.cuda.is_available(), reason="no forks here")


@pytest.fixture
def cores(command, monkeypatch):
    """Makes this process see so many cores."""

    def see(count):
        for module in (executor, resources):
            monkeypatch.setattr(module, "usable_cores", lambda: count)
        torch.set_num_threads(count)

    return see


def runs(folder="out"):
    return [json.loads(path.read_text()) for path in sorted(Path(folder).rglob("result.json"))]


def shares(folder="out"):
    return {(run["runs_at_once"], run["threads"]) for run in runs(folder)}


@forks
def test_workers_give_the_figures_of_runs_in_turn(command, cores):
    sweep = "ablate", "--plugin", "gain.py", *TINY, "dropout=0.1", "norm=rms,gain,layer", "seeds=1"
    cores(2)
    printed = command(*sweep, "out=out").out
    command(*sweep, "hydra/launcher=basic", "threads=1", "out=alone")
    assert (shares("out"), shares("alone")) == ({(2, 1)}, {(1, 1)})
    assert figures("out") == figures("alone")
    assert "[3/3] norm=" in printed
    assert "2 at a time on 1 thread each" in Path("out/report.md").read_text()
    assert "at a time" not in Path("alone/report.md").read_text()


@forks
def test_a_run_whose_worker_dies_is_tried_again_alone(ablate, cores):
    cores(2)
    arms = ablate("--plugin", "gain.py", "norm=gain", "norm.fault=kill", "norm.after=2", "seeds=3")
    assert Path("killed").exists()
    assert arms[0]["n"] == 3


@forks
def test_a_run_that_always_kills_its_worker_fails_alone(ablate, cores):
    cores(2)
    usual, killer = ablate("--plugin", "gain.py", "norm=rms,gain", "norm.fault=kill", "seeds=1", status=1)
    assert usual["n"] == 1
    assert killer["runs"][0]["error"] == "Its process ended early, on signal 9."


@forks
def test_workers_see_what_the_caller_patched_and_use_several_threads(cores, monkeypatch):
    """The caller has used its own threads before, which hangs a careless fork."""
    monkeypatch.setattr(RMSNorm, "forward", lambda self, x: (x * self.weight).tanh())
    sweep = *TINY, "dim=128", "train.batch_size=32", "seeds=2"
    cores(4)
    plugformer.ablate(*sweep, "hydra/launcher=basic", "threads=2", "out=alone", quiet=True)
    plugformer.ablate(*sweep, "out=out", quiet=True)
    assert shares() == {(2, 2)}
    assert figures("out") == figures("alone")


@forks
def test_each_worker_opens_the_data_for_itself(registry, cores):
    """Forks that read one open file would move each other's place in it."""

    class Opened(registry["task"]["copy"].cls):
        def __init__(self, length: int):
            super().__init__(length)
            self.opened_by = os.getpid()

        def batch(self, *arguments):
            assert self.opened_by == os.getpid()
            return super().batch(*arguments)

    plugformer.register("task", "opened", Opened)
    cores(2)
    assert plugformer.ablate(*MODEL, "task=opened", "train.steps=2", "seeds=2", "out=out", quiet=True).whole
    assert shares() == {(2, 1)}


@forks
def test_a_resumed_sweep_gives_its_last_run_the_threads_of_the_others(ablate, cores):
    cores(2)
    ablate("seeds=2")
    ablate("seeds=3")
    assert (len(runs()), shares()) == (3, {(2, 1)})


def test_a_registered_callback_keeps_the_runs_in_its_process(registry, cores):
    ended = []

    class Ends(plugformer.Callback):
        def on_end(self, run, result):
            ended.append(result["seed"])

    plugformer.register("callback", "ends", Ends)
    cores(2)
    plugformer.ablate(*TINY, "callbacks.ends=true", "seeds=2", "out=out", quiet=True)
    assert ended == [0, 1]


@pytest.fixture
def spawning(monkeypatch):
    """As on a GPU machine, or under macOS."""
    for module in ("executor", "pool", "processes"):
        monkeypatch.setattr(f"plugformer.sweeps.running.{module}.start_method", lambda: "spawn")


def test_new_processes_serve_where_a_fork_would_not(registry, cores, spawning):
    """They get a plugin's file, a class that exists only in memory, and PyTorch's switches."""
    scale = 3.0

    class Scaled(torch.nn.Module):
        def forward(self, x):
            return x.relu() * (1.0 if torch.backends.cudnn.benchmark else scale)

    plugformer.register("activation", "scaled", Scaled)
    sweep = *TINY, "norm=gain", "activation=scaled", "seed=0,1"
    cores(2)
    with torch.backends.cudnn.flags(benchmark=True):
        plugformer.multirun(*sweep, "out=out", plugins="gain.py")
        plugformer.multirun(*sweep, "threads=1", "hydra/launcher=basic", "out=alone", plugins="gain.py")
    assert shares() == {(2, 1)}
    assert [run["metrics"] for run in runs()] == [run["metrics"] for run in runs("alone")]


def test_runs_stay_in_a_caller_whose_patch_new_processes_would_lack(cores, spawning, monkeypatch, capsys):
    monkeypatch.setattr(RMSNorm, "forward", lambda self, x: (x * self.weight).tanh())
    cores(2)
    assert plugformer.ablate(*TINY, "seeds=2", "out=out").whole
    assert shares() == {(1, 2)}
    assert "has changed plugformer.components.norms.RMSNorm.forward" in capsys.readouterr().out


def test_runs_stay_in_a_caller_whose_part_cannot_be_sent(registry, cores, spawning, capsys):
    lock = threading.Lock()

    class Locking(torch.nn.Module):
        def forward(self, x):
            with lock:
                return x.relu()

    plugformer.register("activation", "locking", Locking)
    cores(2)
    assert plugformer.ablate(*TINY, "activation=locking", "seeds=2", "out=out").whole
    assert "one at a time, since a registered part cannot be sent" in capsys.readouterr().out


@pytest.fixture
def hungry(registry):
    """Seed 1 lacks memory beside other runs, and seed 2 always."""

    class Hungry(plugformer.Callback):
        def on_start(self, run):
            record = json.loads((run.folder / "run.json").read_text())
            with Path("tries").open("a") as tries:
                print(record["seed"], record["runs_at_once"], file=tries)
            if record["seed"] == 2 or (record["seed"] == 1 and record["runs_at_once"] > 1):
                raise torch.OutOfMemoryError("CUDA out of memory.")

    registry["callback"].put(Entry.of(KINDS["callback"], "hungry", Hungry, Origin("tests")))
    return "callbacks.hungry=true"


@forks
def test_only_a_run_that_lacks_memory_even_alone_has_failed(hungry, cores):
    cores(2)
    ended = plugformer.multirun(*TINY, hungry, "seed=0,1,2", "out=out", quiet=True)
    assert [run.result["status"] for run in ended] == ["completed", "completed", "failed"]
    assert sorted(Path("tries").read_text().splitlines()) == ["0 2", "1 1", "1 2", "2 1", "2 2"]


def test_a_sweepers_trial_that_is_crowded_out_is_tried_alone_too(hungry, command):
    with ProgressFiles.within(Path("out")) as progress_files:
        worker = Worker(Workspace(), progress_files, Resources.among(2))
        objective = Objective(worker, [], Path("out"), 0, "val_loss", False, Terminal(quiet=True))
        objective._train(0, "#0", [*TINY, hungry, "seed=1"], Path("out/0"))
    assert Path("tries").read_text().splitlines() == ["1 2", "1 1"]
    assert [run["status"] for run in runs()] == ["completed"]


@on_linux
@two_cores
def test_ctrl_c_and_a_kill_leave_saved_runs_and_no_worker(command):
    sweep = "ablate", *TINY, "train.steps=600", "seeds=2"

    def stopped(how):
        """Its output, which ends only when every worker has. It is stopped once both runs have logged more steps."""

        def logged():
            return [path.stat().st_size for path in sorted(Path("out").rglob("metrics.jsonl"))]

        before, piped = logged() or [0, 0], {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        arguments, environment = [sys.executable, "-m", "plugformer", *sweep, "out=out"], {"OMP_NUM_THREADS": "2"}
        process = subprocess.Popen(arguments, env=os.environ | environment, start_new_session=True, **piped)
        while process.poll() is None and sum(now > old for now, old in zip(logged(), before, strict=False)) < 2:
            time.sleep(0.01)
        how(process.pid)
        printed = process.communicate(timeout=120)[0]
        assert [run["status"] for run in runs()] == ["interrupted"] * 2, printed
        assert "Traceback" not in printed
        return process.returncode, printed

    status, printed = stopped(lambda pid: os.killpg(pid, signal.SIGINT))
    assert status == 130
    assert "Run the command again" in printed
    assert stopped(lambda pid: os.kill(pid, signal.SIGKILL))[0] == -signal.SIGKILL
    command(*sweep, "threads=1", "out=out")
    command(*sweep, "threads=1", "hydra/launcher=basic", "out=alone")
    assert figures("out") == figures("alone")


@pytest.mark.parametrize(
    ("second", "said"),
    [
        ({}, "Their speeds compare with each other"),
        ({"fast_paths": {GRAPHED_STEP: "stepped aside. It waits."}}, "Their speeds compare with each other"),
        ({"runs_at_once": 1}, "not comparable: some runs went 1 at a time on 1 thread each, and others 2"),
        ({"threads": 2}, "not comparable: some runs went 2 at a time on 1 thread each, and others 2 at a time on 2"),
        ({"crowded": True}, "not comparable: runs had to wait"),
        ({"crowded": True, "device": "cuda"}, "not comparable: runs took turns on a GPU (runs_per_gpu=1"),
        ({"ranks": 2}, "not comparable: runs had 1 or 2 devices"),
        ({"compiled": True}, "not comparable: some runs were compiled, and others eager"),
        ({"fast_paths": {GRAPHED_STEP: "passed"}}, "were eager, and others replayed as CUDA graphs ("),
        ({"fast_paths": {GRAPHED_STEP: "passed", GRAPHED_UPDATE: "stepped aside."}}, "graphs without the update"),
    ],
)
def test_the_report_says_whether_speeds_compare(command, second, said):
    made_up("out", {"a": [1.0], "b": [2.0]})
    paths = sorted(Path("out").rglob("result.json"))
    usual = {"seconds": 1.0, "runs_at_once": 2, "threads": 1}
    for path, odd in zip(paths, [{}, second], strict=True):
        path.write_text(json.dumps(json.loads(path.read_text()) | usual | odd))
    command("report", "out")
    assert said in " ".join(report()["groups"][0]["notes"])


@pytest.mark.parametrize(("threads", "said"), [(1, False), (2, True)])
def test_the_report_knows_of_a_run_that_was_resumed_with_another_share(command, registry, threads, said):
    class Failing(plugformer.Callback):
        def on_step(self, run, record):
            if run.folder.name == "seed-0" and (run.folder / "state").exists() and not Path("mended").exists():
                raise RuntimeError("not yet")

    registry["callback"].put(Entry.of(KINDS["callback"], "failing", Failing, Origin("tests")))
    sweep = "ablate", *TINY, "callbacks.failing=true", "train.save_every=1", "seeds=1", "out=out"
    command(*sweep, "threads=1", status=1)
    Path("mended").touch()
    command(*sweep, f"threads={threads}")
    assert ("resumed with another share" in Path("out/report.md").read_text()) == said


def test_a_device_is_worth_the_same_to_runs_of_unequal_width_if_it_has_the_same_threads():
    def run(devices, at_once, threads):
        return Outcome("completed", result={"ranks": devices, "runs_at_once": at_once, "threads": threads})

    assert unequal_pace([run(1, 4, 1), run(2, 2, 1)]) is None
    assert "on 1 thread for each of 2 devices" in unequal_pace([run(1, 1, 2), run(2, 1, 1)])
