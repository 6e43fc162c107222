import torch
import torch.nn.functional as F
from torch import Tensor, nn

import plugformer


class Expert(nn.Module):
    def __init__(self, dim: int, hidden: int, activation: plugformer.Factory, gated: bool) -> None:
        super().__init__()
        self.inputs = nn.ModuleList(plugformer.Linear(dim, hidden) for _ in range(2 if gated else 1))
        self.activation = activation(hidden)
        self.down = plugformer.Linear(hidden, dim, role="residual")

    def forward(self, x: Tensor) -> Tensor:
        return self.down(self.activation(*(projection(x) for projection in self.inputs)))


class MixtureOfExperts(plugformer.FeedForward):
    """Sends each token to its `active` likeliest experts, weighted by the router's probabilities.

    The auxiliary loss, balance x experts x sum(share of tokens x mean probability), is least when the load is even
    (Fedus et al. 2022). No token is dropped for capacity, since that would let later tokens change earlier outputs.
    """

    def __init__(
        self,
        dim: int,
        activation: plugformer.Factory,
        gated: bool,
        *,
        experts: plugformer.Count = 4,
        active: plugformer.Count = 2,
        hidden: plugformer.Count | None = None,
        balance: plugformer.NonNegative = 0.01,
    ) -> None:
        super().__init__()
        if active > experts:
            raise plugformer.ConfigError(f"feedforward.active={active} is above feedforward.experts={experts}.")
        self.active, self.balance = active, balance
        hidden = hidden or 4 * dim // active
        self.router = plugformer.Linear(dim, experts)
        self.experts = nn.ModuleList(Expert(dim, hidden, activation, gated) for _ in range(experts))
        self.extra_flops = -2 * (experts - active) * (3 if gated else 2) * dim * hidden  # idle experts cost nothing

    def forward(self, x: Tensor, context: plugformer.Context) -> Tensor:
        tokens = x.flatten(0, 1)
        probabilities = self.router(tokens).softmax(-1)
        chosen = F.one_hot(probabilities.topk(self.active).indices, len(self.experts)).sum(1)
        out = torch.zeros_like(tokens)
        for index, expert in enumerate(self.experts):
            (rows,) = chosen[:, index].nonzero(as_tuple=True)
            out = out.index_add(0, rows, (probabilities[rows, index, None] * expert(tokens[rows])).to(out.dtype))
        real = torch.ones_like(tokens[:, :1]) if context.mask is None else context.mask.reshape(-1, 1).to(x.dtype)
        share, mean = ((real * t).sum(0) / real.sum().clamp(min=1) for t in (chosen / self.active, probabilities))
        context.add_loss(self.balance * len(self.experts) * (share * mean).sum())
        return out.view_as(x)
