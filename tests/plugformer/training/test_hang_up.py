"""A closed terminal or pipe loses no work."""

import os
import signal
import subprocess
import sys
from contextlib import redirect_stdout
from pathlib import Path

import pytest

import plugformer
from plugformer.training.loop import train
from plugformer.utils.output import surviving_closed_output
from support.runs import TINY, job, result, write

pty = pytest.importorskip("pty")

RUN = ("task=copy", "task.examples=4", "train.batch_size=2", "train.length=8")
TALKATIVE = """
import fcntl, termios, time, torch
import plugformer

fcntl.ioctl(0, termios.TIOCSCTTY, 0)  # so that closing the terminal sends SIGHUP, as it does to a shell
torch.set_num_threads(2)  # so that a sweep has a pool

class Talkative(plugformer.Callback):
    def on_step(self, run, figures):
        print(run.step, flush=True)
        (run.folder / "began").touch()
        time.sleep(0.01)

@plugformer.hookimpl
def plugformer_register(registry):
    registry.add("callback", "talkative", Talkative)
"""


def test_an_ignored_hang_up_stays_ignored(tmp_path):
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        ended = train(job(*RUN, "train.steps=3"), tmp_path, lambda done, loss: os.kill(os.getpid(), signal.SIGHUP))
    finally:
        signal.signal(signal.SIGHUP, before)
    assert ended["status"] == "completed"


@pytest.mark.parametrize("connect", [os.pipe, pty.openpty])
def test_a_run_goes_on_when_nobody_reads_what_it_prints(connect, workplace):
    class Talkative(plugformer.Callback):
        def on_step(self, run, figures):
            print(run.step, flush=True)

    reader, writer = connect()
    os.close(reader)
    with os.fdopen(writer, "w") as closed, redirect_stdout(closed):
        plugformer.train(*TINY, *RUN, "train.steps=3", "out=a", callbacks=Talkative())
    assert result("a")["status"] == "completed"


@pytest.mark.slow
@pytest.mark.parametrize("command", [["train"], ["ablate", "norm=rms,layer", "seeds=1"]])
def test_closing_the_terminal_saves_every_run(command, workplace):
    write("talkative.py", TALKATIVE)
    arguments = [*command, *TINY, *RUN, "train.steps=100000", "threads=1", "callbacks.talkative=true", "out=a"]
    terminal, ours = pty.openpty()
    process = subprocess.Popen(
        [sys.executable, "-m", "plugformer", *arguments, "--plugin", "talkative.py"],
        stdin=ours,
        stdout=ours,
        stderr=ours,
        start_new_session=True,
    )
    try:
        os.close(ours)
        while not list(Path("a").glob("**/began")):
            os.read(terminal, 65536)  # it raises if the process has ended
        os.close(terminal)
        assert process.wait(120) == 128 + signal.SIGHUP
    finally:
        process.kill()
    for folder in (path.parent for path in Path("a").glob("**/began")):
        assert result(folder)["status"] == "interrupted"
        assert (folder / "state" / f"step-{result(folder)['steps']}").is_dir()


def test_a_log_handler_takes_the_wrapped_stream_for_the_standard_one():
    before = sys.stderr
    with surviving_closed_output():
        assert before in (sys.stdout, sys.stderr)
        sys.stderr.close()
    assert not before.closed
