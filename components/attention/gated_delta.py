"""Gated DeltaNet."""

import torch.nn.functional as F
from torch import Tensor

from plugformer.components.attention.heads import head_width
from plugformer.components.attention.linear_time import ScanMixer, require_causal, without_padding
from plugformer.components.norms import RMSNorm
from plugformer.components.weights import Linear
from plugformer.registry.contracts.attention import Context
from plugformer.registry.contracts.parts import Factory
from plugformer.registry.options import Count, Positive


class GatedDelta(ScanMixer):
    """Gated DeltaNet: linear attention with a forget gate and the delta rule (Yang et al. 2025).

    q, k and v pass a causal convolution over `conv_size` tokens and SiLU, and q and k are L2-normalised. Per token:

        S = decay S
        S = S + beta k (v - S^T k)^T
        y = out(norm(S^T q / sqrt(head_dim)) silu(gate(x)))

    Maps [batch, length, dim] to the same shape. The state S is [batch, value heads, head_dim, value_dim], and each of
    the `heads` queries and keys serves `group_size` value heads. beta is a sigmoid, which `negative_eigenvalues`
    doubles (Grazzi et al. 2024). With `norm_eps`, the norm is RMSNorm with that eps in place of the layer's norm.
    `kernel` names a `scan`.
    """

    graph_safe = plain_attend = True
    check_with: tuple[dict[str, object], ...] = ({}, {"group_size": 2, "value_dim": 6, "conv_size": 2})

    def __init__(
        self,
        dim: int,
        heads: int,
        causal: bool,
        norm: Factory,
        *,
        head_dim: Count | None = None,
        value_dim: Count | None = None,
        group_size: Count = 1,
        conv_size: Count = 4,
        negative_eigenvalues: bool = False,
        norm_eps: Positive | None = None,
        kernel: str = "auto",
    ) -> None:
        require_causal("gated_delta", causal)
        width = head_dim or head_width(dim, heads)
        super().__init__(
            dim,
            key_heads=heads,
            key_width=width,
            value_heads=heads * group_size,
            value_width=value_dim or width,
            conv_size=conv_size,
            kernel=kernel,
        )
        self.negative_eigenvalues, values = negative_eigenvalues, self.value.out_features
        self.beta = Linear(dim, self.value_heads)
        self.gate = Linear(dim, values)
        self.norm = norm(self.value_width) if norm_eps is None else RMSNorm(self.value_width, eps=norm_eps)
        self.out = Linear(values, dim, role="residual")
        self.extra_flops = 6 * self.key_width * values  # S^T k, the write and S^T q

    def forward(self, x: Tensor, context: Context) -> Tensor:
        query, key, value = self.delta_inputs(x, context)
        step, decay_rate = self.decay(x)
        beta = self.beta(x).to(step.dtype).sigmoid().mT * (2 if self.negative_eigenvalues else 1)
        state = context.load()["matrix"]
        mixed, state = context.scan(query, key, value, -decay_rate * step, state, beta=beta)
        context.store(matrix=state)
        gated = F.silu(self.gate(x)) * self.norm(mixed.transpose(1, 2)).flatten(2)
        out: Tensor = self.out(without_padding(gated, context.mask))
        return out
