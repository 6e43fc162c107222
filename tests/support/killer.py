"""Runs `plugformer train` once unbroken, and then again and again with SIGKILL at random moments.

Each attempt is forked from this process, so that PyTorch is imported once. It prints the state folder's entries
after each kill.
"""

import json
import os
import random
import signal
import sys
import time
from pathlib import Path

from plugformer.cli.main import main
from plugformer.training import loop

KILLS = 20


def attempt(arguments, steps, delay, inside_a_save):
    """Kill a run `delay` after it has made some `steps`, or as soon as a save is under way then."""
    heard, tell = os.pipe()
    if (child := os.fork()) == 0:
        train = loop.train
        loop.train = lambda job, folder, watch, **rest: train(job, folder, lambda *_: os.write(tell, b"."), **rest)
        os._exit(main(arguments))
    os.close(tell)
    for _ in range(steps):
        os.read(heard, 1)
    time.sleep(delay)
    deadline = time.monotonic() + 5
    while inside_a_save and not Path("killed/state/.partial").exists() and time.monotonic() < deadline:
        time.sleep(0.0002)
    os.kill(child, signal.SIGKILL)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    os.close(heard)
    return {"status": status, "state": sorted(path.name for path in Path("killed/state").glob("*"))}


if __name__ == "__main__":
    command = ["train", *sys.argv[1:], "threads=1"]
    assert main([*command, "out=unbroken"]) == 0
    command += ["train.save_every=2", "out=killed", "resume=true"]
    generator = random.Random(0)
    kills = [attempt(command, generator.randint(1, 6), generator.uniform(0, 0.02), kill % 2) for kill in range(KILLS)]
    Path("kills.json").write_text(json.dumps(kills))
    sys.exit(main([*command, "train.save_every=100"]))
