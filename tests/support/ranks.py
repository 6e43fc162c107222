"""Under torchrun, runs several commands in one process group, so that the ranks start once.

A command with the extra word `stop=N` has SIGTERM sent to its last rank alone, at step N.
"""

import json
import os
import signal
import sys
from functools import partial

import torch
import torch.distributed as dist

from plugformer.cli.main import main
from plugformer.training.trainer import Trainer

step = Trainer.step


def stopping_at(last):
    def stopping(self, number):
        if number + 1 == last and dist.get_rank() == dist.get_world_size() - 1:
            os.kill(os.getpid(), signal.SIGTERM)
        return step(self, number)

    return stopping


if __name__ == "__main__":
    dist.init_process_group("gloo")
    torch.compile = partial(torch.compile, backend="aot_eager")  # generating code for a CPU would add minutes
    for command in json.loads(sys.argv[1]):
        stop = int(command.pop().removeprefix("stop=")) if command[-1].startswith("stop=") else None
        Trainer.step = stopping_at(stop)
        try:
            status = main(command)
        except SystemExit as ending:
            status = ending.code
        assert status == (0 if stop is None else 143), (command, status)
    dist.destroy_process_group()
