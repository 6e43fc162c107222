import torch
import torch.nn.functional as F
from torch import Tensor

import plugformer

CHUNK = 64


class LinearAttention(plugformer.Attention):
    """f(q) S / f(q) z, where S sums f(k) v^T, z sums f(k), and f = elu + 1 (Katharopoulos et al. 2020).

    The sums are its whole cache. It works through the sequence a chunk at a time: pairs within a chunk directly,
    and earlier chunks through the sums. A value has a 1 appended, so that S carries z as its last column.
    """

    uses = frozenset()

    def __init__(self, dim: int, heads: int, causal: bool, *, bias: bool = False) -> None:
        super().__init__()
        self.count, self.width, self.causal = heads, plugformer.head_width(dim, heads), causal
        self.query, self.key, self.value = (plugformer.Linear(dim, dim, bias) for _ in range(3))
        self.out = plugformer.Linear(dim, dim, bias, role="residual")

    def state(self) -> dict[str, tuple[int, ...]]:
        return {"sums": (self.count, self.width, self.width + 1)}

    def forward_flops(self, usual: float, length: int) -> float:
        """Its matmuls without weights: the pairs within a chunk, and reading and adding to the sums."""
        scan = 2 * min(length, CHUNK) * (2 * self.width + 1) + 4 * self.width * (self.width + 1)
        return usual + self.count * scan * (1 if self.causal else 2)

    def forward(self, x: Tensor, context: plugformer.Context) -> Tensor:
        query, key, value = (plugformer.split_heads(f(x), self.count) for f in (self.query, self.key, self.value))
        query, key, value = F.elu(query) + 1, F.elu(key) + 1, F.pad(value, (0, 1), value=1.0)
        if context.mask is not None:
            key = key * context.mask[:, None, :, None]
        starts = torch.zeros_like(x[..., 0], dtype=torch.long) if context.starts is None else context.starts
        documents = starts.cumsum(1)[:, None, :, None]  # 0 continues the cached document
        mixed, sums = scan(query, key, value, documents, context.load()["sums"], 0)
        context.store(sums=sums)
        if not self.causal:  # the later tokens, from the other end
            flipped = (t.flip(2) for t in (query, key, value, documents))
            mixed = mixed + scan(*flipped, torch.zeros_like(sums), -1)[0].flip(2)
        return self.out(plugformer.merge_heads(mixed[..., :-1] / mixed[..., -1:].clamp(min=1e-6)))


def scan(
    query: Tensor, key: Tensor, value: Tensor, documents: Tensor, sums: Tensor, diagonal: int
) -> tuple[Tensor, Tensor]:
    """Each query against the keys of its document up to `diagonal` columns after it, and the final sums."""
    outputs, summed = [], torch.zeros_like(documents[:, :, :1])
    for q, k, v, document in zip(*(t.split(CHUNK, 2) for t in (query, key, value, documents)), strict=True):
        within = (q @ k.mT * (document == document.mT)).tril(diagonal) @ v
        outputs.append(within + (q * (document == summed)) @ sums)
        last = document[:, :, -1:]
        sums, summed = sums * (last == summed) + (k * (document == last)).mT @ v, last
    return torch.cat(outputs, 2), sums
