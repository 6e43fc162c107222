"""Under torchrun, runs commands that check their kernels as on a GPU. `flash` is wrong on the last rank alone.

The first rank alone finds that it should compile.
"""

import json
import sys

import torch.distributed as dist

from plugformer.cli.main import main
from plugformer.plugins.flash.backend import Flash
from plugformer.training.compile_rule import Decision
from plugformer.training.trainer import Trainer
from plugformer.workflows import training

create, plan = Trainer.__init__, Flash.plan


def create_and_check(self, job):
    create(self, job)
    self.preflight()


def plan_wrongly(self, request):
    return lambda *inputs: -plan(self, request)(*inputs)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    Trainer.__init__ = create_and_check
    training.decide = lambda planned: Decision(dist.get_rank() == 0)
    if dist.get_rank() == dist.get_world_size() - 1:
        Flash.plan = plan_wrongly
    for command in json.loads(sys.argv[1]):
        assert main(command) == 0
    dist.destroy_process_group()
