"""A plugin file whose parts use what training offers them."""

import torch

import plugformer


class Experts(plugformer.FeedForward):
    """Stacked matrices, chosen by a token's id, with a bias that follows the counted load."""

    def __init__(self, dim: int):
        super().__init__()
        self.matrices = torch.nn.Parameter(torch.randn(4, dim, dim) / dim**0.5)
        self.register_buffer("load", torch.zeros(4))

    def counters(self):
        return {"load": (4,)}

    def after_update(self, counts):
        self.load += counts["load"]

    def forward(self, x, context):
        chosen = torch.nn.functional.one_hot(context.tokens % 4, 4).to(x.dtype)
        context.count(self, load=(chosen if context.mask is None else chosen * context.mask[..., None]).sum((0, 1)))
        return torch.einsum("btd,bte,eod->bto", x, chosen * (1 + self.load / 1000), self.matrices)


class Publisher(plugformer.Sublayers):
    """Publishes what is hardest on sharded weights: a weight itself, and something computed after its output."""

    def __init__(self, dim, attention, cross_attention, feedforward, norm, dropout, layer, depth):
        super().__init__(dim, attention, cross_attention, feedforward, norm, dropout)
        self.side = plugformer.Linear(dim, dim) if layer < depth - 1 else None

    def forward(self, x, context):
        if (side := context.read("side")) is not None:
            x = x + side * context.read("weight")
        for name, sublayer, its_context in self.steps(context):
            x = x + sublayer(self.norms[name](x), its_context)
        if self.side is not None:
            context.publish("side", self.side(x))
            context.publish("weight", self.side.weight[0])
        return x


@plugformer.hookimpl
def plugformer_register(registry):
    registry.add("feedforward", "experts", Experts)
    registry.add("block", "publisher", Publisher)
