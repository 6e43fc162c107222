"""Kimi delta attention (KDA)."""

import torch.nn.functional as F
from torch import Tensor, nn

from plugformer.components.attention.heads import head_width, split_heads
from plugformer.components.attention.linear_time import ScanMixer, initial_decay, require_causal, without_padding
from plugformer.components.precision import at_least_float32
from plugformer.components.weights import Linear
from plugformer.registry.contracts.attention import Context
from plugformer.registry.contracts.parts import Factory
from plugformer.registry.options import Count


class KimiDelta(ScanMixer):
    """Kimi delta attention (KDA): Gated DeltaNet with a decay for each key channel (Kimi Linear, 2025).

    q, k and v pass a causal convolution over `conv_size` tokens and SiLU, and q and k are L2-normalised. Per token:

        S = Diag(decay) S
        S = S + beta k (v - S^T k)^T
        y = out(norm(S^T q / sqrt(head_dim)) sigmoid(gate(x)))

    Maps [batch, length, dim] to the same shape. The state S is [batch, heads, head_dim, head_dim]. The projections for
    the decay and the gate have rank `head_dim`. beta is a sigmoid, which `negative_eigenvalues` doubles (Grazzi et al.
    2024). `kernel` names a `scan`.
    """

    graph_safe = plain_attend = True
    check_with: tuple[dict[str, object], ...] = ({}, {"head_dim": 6, "conv_size": 2, "negative_eigenvalues": True})

    def __init__(
        self,
        dim: int,
        heads: int,
        causal: bool,
        norm: Factory,
        *,
        head_dim: Count | None = None,
        conv_size: Count = 4,
        negative_eigenvalues: bool = False,
        kernel: str = "auto",
    ) -> None:
        require_causal("kimi_delta", causal)
        width = head_dim or head_width(dim, heads)
        super().__init__(
            dim,
            key_heads=heads,
            key_width=width,
            value_heads=heads,
            value_width=width,
            conv_size=conv_size,
            kernel=kernel,
            decay=ChannelDecay(dim, heads, width),
        )
        self.negative_eigenvalues = negative_eigenvalues
        self.beta = Linear(dim, heads)
        self.compress_gate, self.gate = Linear(dim, width), Linear(width, heads * width)
        self.norm = norm(width)
        self.out = Linear(heads * width, dim, role="residual")
        self.extra_flops = 6 * heads * width * width  # S^T k, the write and S^T q

    def forward(self, x: Tensor, context: Context) -> Tensor:
        query, key, value = self.delta_inputs(x, context)
        beta = at_least_float32(self.beta(x)).sigmoid().mT * (2 if self.negative_eigenvalues else 1)
        mixed, state = context.scan(query, key, value, self.decay(x), context.load()["matrix"], beta=beta)
        context.store(matrix=state)
        gated = self.gate(self.compress_gate(x)).sigmoid() * self.norm(mixed.transpose(1, 2)).flatten(2)
        out: Tensor = self.out(without_padding(gated, context.mask))
        return out


class ChannelDecay(nn.Module):
    """The forget gate exp(-rate x step), with a decay rate for each head and a step for each of its channels."""

    graph_safe = True

    def __init__(self, dim: int, heads: int, width: int) -> None:
        super().__init__()
        self.heads = heads
        self.compress, self.step = Linear(dim, width), Linear(width, heads * width)
        self.step_bias, self.log_rate = initial_decay(heads * width, heads)

    def forward(self, x: Tensor) -> Tensor:
        """The gate's logarithm, [batch, heads, length, width], in float32 or better."""
        step = F.softplus(at_least_float32(self.step(self.compress(x))) + self.step_bias)
        return split_heads(step, self.heads) * -self.log_rate.to(step.dtype).exp()[:, None, None]
