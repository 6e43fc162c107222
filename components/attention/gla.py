"""Gated linear attention (GLA)."""

import torch.nn.functional as F
from torch import Tensor

from plugformer.components.attention.heads import head_width, split_heads
from plugformer.components.attention.linear_time import require_causal, without_padding
from plugformer.components.precision import at_least_float32
from plugformer.components.weights import Linear
from plugformer.registry.contracts.attention import Attention, Context, Shapes
from plugformer.registry.contracts.optional import Float32
from plugformer.registry.contracts.parts import Factory
from plugformer.registry.options import Count, Positive


class GatedLinearAttention(Attention):
    """Gated linear attention (GLA): linear attention with a forget gate for each key channel (Yang et al. 2024).

        decay = sigmoid(W_2 W_1 x + b) ^ (1 / temperature)
        S = Diag(decay) S + k v^T
        y = out(norm(S^T q / sqrt(head_dim)) silu(gate(x)))

    Maps [batch, length, dim] to the same shape. The state S is [batch, heads, head_dim, value_dim]. As in the paper,
    `head_dim` defaults to half of dim / heads, and `value_dim` to twice `head_dim`. W_1 has `decay_rank` rows. `kernel`
    names a `scan`.
    """

    uses = frozenset()
    graph_safe = plain_attend = True
    training_only = ("scan_kernel",)
    check_with: tuple[dict[str, object], ...] = ({}, {"head_dim": 5, "value_dim": 6, "temperature": 0.5})

    def __init__(
        self,
        dim: int,
        heads: int,
        causal: bool,
        norm: Factory,
        *,
        head_dim: Count | None = None,
        value_dim: Count | None = None,
        decay_rank: Count = 16,
        temperature: Positive = 16.0,
        kernel: str = "auto",
    ) -> None:
        super().__init__()
        require_causal("gla", causal)
        self.count, self.temperature, self.scan_kernel = heads, temperature, kernel
        self.key_width = head_dim or (head_width(dim, heads) + 1) // 2
        self.value_width = value_dim or 2 * self.key_width
        keys, values = heads * self.key_width, heads * self.value_width
        self.query, self.key, self.value = Linear(dim, keys), Linear(dim, keys), Linear(dim, values)
        self.compress_decay, self.decay = Linear(dim, decay_rank), Linear(decay_rank, keys, bias=True)
        self.gate = Linear(dim, values)
        self.norm = norm(self.value_width)
        self.out = Linear(values, dim, role="residual")
        self.extra_flops = 4 * self.key_width * values  # the write and S^T q

    def state(self) -> Shapes:
        return {"matrix": Float32([self.count, self.key_width, self.value_width])}

    def forward(self, x: Tensor, context: Context) -> Tensor:
        query, key, value = (split_heads(project(x), self.count) for project in (self.query, self.key, self.value))
        logits = at_least_float32(self.decay(self.compress_decay(x)))
        log_decay = split_heads(F.logsigmoid(logits) / self.temperature, self.count)
        mixed, state = context.scan(query * self.key_width**-0.5, key, value, log_decay, context.load()["matrix"])
        context.store(matrix=state)
        gated = F.silu(self.gate(x)) * self.norm(mixed.transpose(1, 2)).flatten(2)
        out: Tensor = self.out(without_padding(gated, context.mask))
        return out
