import torch
from gains import GAIN

import plugformer


class Scaled(torch.nn.Module):
    def forward(self, x):
        return GAIN * x.tanh()


@plugformer.hookimpl
def plugformer_register(registry):
    registry.add("norm", "scaled", Scaled)
