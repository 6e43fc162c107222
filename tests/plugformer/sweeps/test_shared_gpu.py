"""Sweeps whose runs share a card, in the processes that a GPU machine starts."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from plugformer.utils.host import host_memory
from support.sweeps import TEXT, report

pytestmark = [pytest.mark.cuda, pytest.mark.simulated, pytest.mark.slow]

MEETING = """
import os
import time
from pathlib import Path

import torch

import plugformer


class Meeting(plugformer.Callback):
    '''No run trains before all nine have their weights on the card. Then one of them runs out of memory.'''

    def on_start(self, run):
        device = next(run.model.parameters()).device
        Path("met", f"{os.getpid()} {device}").touch()
        deadline = time.monotonic() + 900
        while len(os.listdir("met")) < 9:
            assert time.monotonic() < deadline, "the others never came"
            time.sleep(0.2)
        try:
            os.symlink(run.folder, "hungry")
        except FileExistsError:
            return
        torch.empty(10**12, device=device)


@plugformer.hookimpl
def plugformer_register(registry):
    registry.add("callback", "meeting", Meeting)
"""
SCRIPT = """
import plugformer

print("the script has begun")
brief = "train.steps=2", "train.batch_size=2", "data=text", "data.path=text.txt"
plugformer.ablate("experiment=demo", *brief, "callbacks.meeting=true", "out=out", plugins="meeting.py")
"""


@pytest.mark.skipif((host_memory() or 0) < 20e9, reason="the host has too little memory for nine processes")
def test_the_nine_runs_of_the_demo_share_one_gpu_and_one_that_is_crowded_out_is_tried_alone(command):
    """They are started by a script that has no `__main__` guard."""
    Path("met").mkdir()
    Path("text.txt").write_text(TEXT * 3)
    Path("meeting.py").write_text(MEETING)
    Path("script.py").write_text(SCRIPT)
    done = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("the script has begun") == 1

    assert [path.name.split()[1] for path in Path("met").iterdir()] == ["cuda:0"] * 10
    runs = {path.parent.resolve(): json.loads(path.read_text()) for path in Path("out").rglob("result.json")}
    assert all(run["status"] == "completed" and run["peak_reserved_bytes"] > 0 for run in runs.values())
    retried = runs.pop(Path("hungry").resolve())
    assert (retried["runs_at_once"], retried["crowded"]) == (1, False)
    assert [(run["runs_at_once"], run["crowded"]) for run in runs.values()] == [(9, True)] * 8
    assert "not comparable: runs took turns on a GPU" in " ".join(report()["groups"][0]["notes"])
