"""A plugin file whose parts set their first weights in every way that a part can."""

import numpy as np
import torch

import plugformer


class Drawn(plugformer.FeedForward):
    """Its constructor draws from PyTorch and NumPy, computes from what it drew, and ties two of its own matrices."""

    def __init__(self, dim: int):
        super().__init__()
        self.up, self.again = torch.nn.Linear(dim, 5), torch.nn.Linear(dim, 5)
        torch.nn.init.orthogonal_(self.up.weight)
        self.again.weight = self.up.weight
        self.down = torch.nn.Parameter(torch.from_numpy(np.random.randn(dim, 5) / 9))
        self.out = plugformer.Linear(dim, dim, role="residual")
        self.register_buffer("scale", self.down.detach().norm().float() / 10)

    def forward(self, x, context):
        return self.out(self.scale * (self.up(x) * self.again(x)) @ self.down.T)


class Rescaled(plugformer.Model):
    """Its constructor reads and changes the layers' weights, and ties the last layer's queries to the first's."""

    roles = (plugformer.StackRole("decoder", causal=True),)

    def __init__(self, embedding, stacks, head):
        super().__init__(embedding, stacks, head)
        first, last = self.decoder.layers[0], self.decoder.layers[-1]
        last.feedforward.down.data /= first.feedforward.down.data.norm()
        last.attention.query.weight = first.attention.query.weight


class Orthogonal(plugformer.Init):
    """No row can be drawn without the others."""

    def fill(self, weight, role):
        torch.nn.init.orthogonal_(weight, 0.5)


@plugformer.hookimpl
def plugformer_register(registry):
    registry.add("feedforward", "drawn", Drawn)
    registry.add("architecture", "rescaled", Rescaled)
    registry.add("init", "orthogonal", Orthogonal)
