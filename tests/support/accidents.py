"""A plugin with a callback that stages the accidents listed in accidents.json, each once, in runs of several ranks.

An accident is [step, rank, signal's name, "rank" or "launcher"]. Each start of a rank adds a line to starts.jsonl.
"""

import json
import os
import signal
import time
from pathlib import Path

import plugformer


class Accidents(plugformer.Callback):
    def on_start(self, run):
        if "RANK" in os.environ:
            start = {"rank": int(os.environ["RANK"]), "step": run.step, "pid": os.getpid(), "listens": listening()}
            with Path("starts.jsonl").open("a") as starts:
                print(json.dumps(start), file=starts)

    def on_step(self, run, figures):
        for number, (step, rank, name, target) in enumerate(json.loads(Path("accidents.json").read_text())):
            if (run.step, str(rank)) == (step, os.environ.get("RANK")) and not Path(f"happened-{number}").exists():
                Path(f"happened-{number}").touch()
                own = signal.getsignal(signal.SIGTERM).__self__
                os.kill(os.getpid() if target == "rank" else os.getppid(), signal.Signals[name])
                deadline = time.monotonic() + 60
                while not own.received and time.monotonic() < deadline:  # until word of it comes back
                    time.sleep(0.02)


def listening():
    """The addresses on which this process and its launcher accept connections."""
    import psutil

    sockets = [each for pid in (os.getpid(), os.getppid()) for each in psutil.Process(pid).net_connections()]
    return sorted({each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN})


@plugformer.hookimpl
def plugformer_register(registry):
    registry.add("callback", "accidents", Accidents)
