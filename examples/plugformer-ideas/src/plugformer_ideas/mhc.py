import torch
import torch.nn.functional as F
from torch import Tensor, nn

import plugformer


class ManifoldHyperConnections(plugformer.Connection):
    """X' = R X + b f(a^T X)^T, over `streams` residual streams X: mHC (Xie et al. 2025).

    The logits of a, b and R are each a bias plus a small multiple of W rms(X). a is their sigmoid, b twice theirs, and
    R is made doubly stochastic by `iterations` rounds of Sinkhorn's iteration.
    """

    graph_safe = True

    def __init__(
        self, dim: int, branches: tuple[str, ...], *, streams: plugformer.Count = 4, iterations: plugformer.Count = 20
    ) -> None:
        super().__init__()
        if streams < 2:
            raise plugformer.ConfigError("connections.mhc needs at least two streams.")
        self.streams, self.iterations, self.sizes = streams, iterations, [streams, streams, streams**2]
        self.maps = nn.ModuleDict({name: plugformer.Linear(streams * dim, sum(self.sizes)) for name in branches})
        self.gains = nn.ParameterDict({name: torch.full([3], 0.01) for name in branches})
        # Unequal biases tell the streams apart, since those start as copies. R starts near the identity.
        start = torch.cat([torch.zeros(2 * streams), 4 * torch.eye(streams).flatten()])
        self.biases = nn.ParameterDict({name: start + torch.randn_like(start) / 2 for name in branches})

    def join(self, name: str, x: Tensor, branch: plugformer.Branch, context: plugformer.Context) -> Tensor:
        dynamic = self.maps[name](F.rms_norm(x.flatten(2), [x.shape[2] * x.shape[3]], eps=1e-6))
        parts = zip(self.gains[name], dynamic.split(self.sizes, -1), self.biases[name].split(self.sizes), strict=True)
        read, write, mix = (gain * part.to(bias.dtype) + bias for gain, part, bias in parts)
        mix = mix.unflatten(-1, (self.streams, self.streams))
        for _ in range(self.iterations):  # on the logarithms, which cannot overflow
            mix = mix.log_softmax(-2).log_softmax(-1)
        update = branch((read.sigmoid()[..., None] * x).sum(2))
        return (mix.exp()[..., None] * x[:, :, None]).sum(3) + 2 * write.sigmoid()[..., None] * update[:, :, None]
