"""Saves that are written in the background. `test_runs.py` and `test_kills.py` have what any save promises."""

import os
import signal
import threading
import time
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

import plugformer
from plugformer.checkpoints import tensor_files
from plugformer.training.folder import saving, state_files
from plugformer.training.folder.state_files import TENSORS, StateReader
from plugformer.utils import host
from support.runs import assert_same_weights, result, trained, weights, write

pytestmark = pytest.mark.usefixtures("workplace")
RUN = ("train.steps=8", "optimizer=muon", "head.tied=true")
GB = 10**9


class AtStep(plugformer.Callback):
    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_step(self, run, figures):
        if run.step == self.step:
            self.action(run)


def interrupt(run):
    os.kill(os.getpid(), signal.SIGINT)


def before(monkeypatch, module, name, action):
    function = getattr(module, name)
    monkeypatch.setattr(module, name, lambda *arguments: (action(), function(*arguments))[1])


def states(folder):
    return sorted(path.name for path in Path(folder, "state").glob("*"))


@pytest.mark.parametrize("free", [100 * GB, 1000, None])
def test_steps_go_on_during_a_save_which_holds_its_own_step(monkeypatch, free):
    """Without room for a copy, the training thread writes the tensors, and only the rest is left to the background."""
    with pytest.raises(KeyboardInterrupt):
        trained(*RUN, "out=stopped", callbacks=AtStep(4, interrupt))
    released, writers, copies = threading.Event(), [], free == 100 * GB

    def release_and_crash(run):
        assert states("run") == [".partial"]
        released.set()
        raise RuntimeError("crash")

    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="crash"):
        patch.setattr(saving, "free_host_memory", lambda: free)
        before(patch, state_files, "write_tensors", lambda: writers.append(threading.current_thread()))
        before(patch, *((state_files, "write_tensors") if copies else (saving, "flush")), lambda: released.wait(60))
        patch.setattr("plugformer.training.loop.TrainingLoop.saving_on_error", lambda self: nullcontext())
        trained(*RUN, "train.save_every=4", "out=run", callbacks=AtStep(7, release_and_crash))
    assert [writer is not threading.main_thread() for writer in writers] == [copies]
    assert states("run") == ["step-4"]
    ours, theirs = (load_file(Path(folder, "state/step-4", TENSORS)) for folder in ("run", "stopped"))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    assert all(torch.equal(tensor, theirs[f"model.{name}"]) for name, tensor in weights("run").items())
    trained(*RUN, "out=unbroken")
    trained(*RUN, "out=run", "resume=true")
    assert_same_weights("run", "unbroken")
    assert result("run")["curve"] == result("unbroken")["curve"]


def test_a_copy_is_given_up_when_others_take_the_memory_meanwhile(monkeypatch):
    file = state_files.StateFile(TENSORS, {"a": torch.ones(100), "b": torch.ones(100)})
    monkeypatch.setattr(saving, "BYTES_BETWEEN_LOOKS", 400)
    for readings, fits in [([1800, 1400], True), ([1799], False), ([1800, 1399], False)]:
        monkeypatch.setattr(saving, "free_host_memory", iter(readings).__next__)
        assert (saving._copy_if_room(file, spare=1000) is not None) == fits


@torch.no_grad()
def diverge(run):
    next(run.model.parameters()).fill_(torch.nan)


def test_every_ending_waits_for_a_slow_save(monkeypatch):
    trained(*RUN, "out=unbroken")
    before(monkeypatch, saving, "commit_state", lambda: time.sleep(0.2))
    seen = []

    class Looks(AtStep):
        def on_end(self, run, result):
            seen.append((result["status"], states(run.folder), (run.folder / "checkpoint").exists()))

    trained(*RUN, "train.save_every=7", "out=completed", callbacks=Looks(0, None))
    assert_same_weights("completed", "unbroken")  # and not those of step 7
    with pytest.raises(KeyboardInterrupt):
        trained(*RUN, "train.save_every=4", "out=interrupted", callbacks=Looks(5, interrupt))
    trained(*RUN, "train.save_every=4", "out=diverged", callbacks=Looks(5, diverge))
    assert seen == [("completed", [], True), ("interrupted", ["step-5"], True), ("diverged", [], True)]


@pytest.mark.parametrize("free", [100 * GB, 0])
def test_a_failure_of_the_last_periodic_save_is_raised(monkeypatch, free):
    def fail_after_the_first():
        if states("run") != [".partial"]:
            raise OSError(28, "No space left on device")

    monkeypatch.setattr(saving, "free_host_memory", lambda: free)
    before(monkeypatch, state_files, "write_tensors", fail_after_the_first)
    with pytest.raises(plugformer.CheckpointError, match=r"Cannot save step 8 .*No space left.*step-4 is whole"):
        trained(*RUN, "train.save_every=4", "out=run")
    assert states("run") == ["step-4"]


def test_the_state_is_saved_though_the_checkpoint_cannot_be_described(monkeypatch):
    before(monkeypatch, saving, "describe_model", lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        trained(*RUN, "train.save_every=4", "out=run")
    assert states("run") == ["step-4"]


def test_tensors_are_read_in_blocks_and_must_have_the_shape_asked_for(monkeypatch, tmp_path):
    monkeypatch.setattr(tensor_files, "BLOCK_BYTES", 16)
    stored = {"matrix": torch.randn(5, 3).bfloat16(), "step": torch.tensor(3), "empty": torch.ones(0, 2)}
    save_file(stored, tmp_path / TENSORS)
    reader = StateReader(tmp_path)
    for name, tensor in stored.items():
        reader.fill(name, found := torch.empty(tensor.shape[::-1]).permute(tuple(reversed(range(tensor.ndim)))))
        assert torch.equal(found, tensor.float())
    assert [len(block) for block in reader.blocks("matrix", stored["matrix"])] == [8, 7]
    for name, shape in [("matrix", (4, 3)), ("matrix", (6, 3)), ("matrix", (3, 5)), ("missing", (1,))]:
        with pytest.raises(ValueError, match="do not hold"):
            reader.fill(name, torch.empty(shape))


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 8192),
        ({"proc/self/limits": "Max address space   5000   unlimited   bytes\n"}, 5000 - 2048),
        (
            {
                "proc/self/cgroup": "0::/job/task\n",
                "groups/job/task/memory.max": "max\n",
                "groups/job/task/memory.current": "10\n",
                "groups/job/memory.max": "1000\n",
                "groups/job/memory.current": "900\n",
                "groups/job/memory.stat": "anon 600\nactive_file 100\ninactive_file 200\n",
            },
            300,
        ),
        (
            {
                "proc/self/cgroup": "5:cpu:/\n4:memory:/unmounted\n0::/\n",
                "groups/memory/memory.limit_in_bytes": "1000\n",
                "groups/memory/memory.usage_in_bytes": "900\n",
                "groups/memory/memory.stat": "inactive_file 1\ntotal_inactive_file 50\n",
            },
            150,
        ),
        ({"proc/meminfo": ""}, None),
    ],
)
def test_free_memory_is_the_least_that_any_limit_leaves(monkeypatch, files, expected):
    usual = {
        "proc/meminfo": "MemTotal:  16 kB\nMemAvailable:   8 kB\n",
        "proc/self/cgroup": "0::/\n",
        "proc/self/status": "VmPeak:\t 3 kB\nVmSize:\t 2 kB\n",
        "proc/self/limits": "Max address space   unlimited   unlimited   bytes\n",
    }
    for path, text in (usual | files).items():
        write(path, text)
    monkeypatch.setattr(host, "PROC", Path("proc"))
    monkeypatch.setattr(host, "CONTROL_GROUPS", Path("groups"))
    assert host.free_host_memory() == expected
