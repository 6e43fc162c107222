"""A plugin for `two_gpus.py`: a norm that notes, in the file named by $PLACES, each process and device it runs on."""

import os
from pathlib import Path

import torch

import plugformer


class Noting(torch.nn.LayerNorm):
    def __init__(self, dim: int):
        super().__init__(dim)

    def forward(self, x):
        with Path(os.environ["PLACES"]).open("a") as places:
            print(os.getpid(), x.device, file=places)
        return super().forward(x)


@plugformer.hookimpl
def plugformer_register(registry):
    registry.add("norm", "noting", Noting)
