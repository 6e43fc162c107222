"""A plugin whose activation blows up once its gain, which training moves, has left 1."""

import torch

import plugformer


class BadGradient(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        return gradient * torch.nan


class Unstable(torch.nn.Module):
    def __init__(self, *, fault: str = "nan", after: int = 3):
        super().__init__()
        self.fault, self.after = fault, after
        self.register_buffer("updates", torch.zeros(1))

    def counters(self):
        return {}

    def after_update(self, counts):
        self.updates += 1

    def forward(self, x):
        if self.updates < self.after or (self.fault == "validation" and self.training):
            return x.relu()
        return BadGradient.apply(x) if self.fault == "gradient" else x * (3e38 if self.fault == "large" else torch.nan)


@plugformer.hookimpl
def plugformer_register(registry):
    registry.add("activation", "unstable", Unstable)
