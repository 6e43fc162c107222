import torch
import torch.nn.functional as F
from torch import Tensor, nn

import plugformer


class DeltaProduct(plugformer.Attention):
    """Gated DeltaProduct: each token decays the state once, and then takes several delta steps (Siems et al. 2025).

    Each step has its own key, value and beta. With beta up to 2, a step can reflect the state, and two rotate it."""

    uses, graph_safe = frozenset(), True

    def __init__(
        self,
        dim: int,
        heads: int,
        causal: bool,
        norm: plugformer.Factory,
        *,
        steps: plugformer.Count = 2,
        kernel: str = "auto",
    ) -> None:
        super().__init__()
        if not causal:
            raise plugformer.ConfigError("DeltaProduct needs a causal stack. Use decoder.attention=delta_product.")
        self.count, self.width, self.sizes = heads, plugformer.head_width(dim, heads), [dim, steps * dim, steps * dim]
        self.inputs, self.conv = plugformer.Linear(dim, sum(self.sizes)), plugformer.CausalConv(sum(self.sizes))
        self.beta, self.forget = plugformer.Linear(dim, steps * heads), plugformer.Linear(dim, heads)
        self.forget_bias, self.log_rate = nn.Parameter(torch.linspace(-7, -2, heads)), nn.Parameter(torch.ones(heads))
        self.norm, self.gate, self.scan_kernel = norm(self.width), plugformer.Linear(dim, dim), kernel
        self.out, self.extra_flops = plugformer.Linear(dim, dim, role="residual"), (4 * steps + 2) * dim * self.width

    def state(self) -> dict[str, tuple[int, ...]]:
        return {"matrix": plugformer.Float32([self.count, self.width, self.width])}

    def forward(self, x: Tensor, context: plugformer.Context) -> Tensor:
        state = context.load()["matrix"]
        inputs = F.silu(self.conv(self.inputs(x), context)).split(self.sizes, -1)
        # A token's steps lie side by side in its vector, and become consecutive rows.
        query, key, value = (each.reshape(len(x), -1, self.count, self.width).transpose(1, 2) for each in inputs)
        query, key = (F.normalize(each.to(state.dtype), dim=-1, eps=1e-3) for each in (query, key))
        beta = 2 * self.beta(x).reshape(len(x), -1, self.count).sigmoid().mT
        log_decay = -(self.log_rate.exp() * F.softplus(self.forget(x) + self.forget_bias)).mT
        mixed, state = context.scan(query * self.width**-0.5, key, value, log_decay, state, beta=beta)
        context.store(matrix=state)
        return self.out(F.silu(self.gate(x)) * self.norm(mixed.transpose(1, 2)).flatten(2))
