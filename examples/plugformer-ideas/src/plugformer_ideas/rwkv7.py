import torch
import torch.nn.functional as F
from torch import Tensor, nn

import plugformer


class RWKV7(plugformer.Attention):
    """RWKV-7's time mixing: S = Diag(w) S - (a * c)(c^T S) + k v^T, where c has length 1 (Peng et al. 2025)."""

    uses, graph_safe = frozenset(), True

    def __init__(
        self, dim: int, heads: int, causal: bool, layer: int, *, rank: plugformer.Count = 16, kernel: str = "auto"
    ) -> None:
        super().__init__()
        if not causal:
            raise plugformer.ConfigError("attention=rwkv7 needs a causal stack. Use decoder.attention=rwkv7.")
        self.count, self.width, linear = heads, plugformer.head_width(dim, heads), plugformer.Linear
        self.maps, self.scan_kernel = nn.ModuleDict({name: linear(dim, dim) for name in "rkv"}), kernel
        narrow = {"w": nn.Tanh(), "a": nn.Identity(), "g": nn.Sigmoid()} | ({"v_first": nn.Identity()} if layer else {})
        for name, between in narrow.items():
            self.maps[name] = nn.Sequential(linear(dim, rank), between, linear(rank, dim, bias=name[0] in "av"))
        self.shares = nn.ParameterDict({name: torch.linspace(1, 0, dim) for name in "rkvwag"})
        self.decay, self.bonus = nn.Parameter(torch.linspace(-6.5, -1.5, dim)), nn.Parameter(torch.zeros(dim))
        self.removal, self.replacement = nn.Parameter(torch.ones(dim)), nn.Parameter(torch.ones(dim))
        self.shift, self.norm = plugformer.TokenShift(dim), nn.GroupNorm(heads, dim, eps=64e-5)
        self.out, self.extra_flops = linear(dim, dim, role="residual"), 8 * dim * self.width

    def state(self) -> dict[str, tuple[int, ...]]:
        return {"matrix": plugformer.Float32([self.count, self.width, self.width])}

    def forward(self, x: Tensor, context: plugformer.Context) -> Tensor:
        change = self.shift(x, context) - x
        r, k, v, w, a, g, *to_first = (each(x + change * self.shares[name[0]]) for name, each in self.maps.items())
        if to_first and (first := context.read("first_rwkv_values")) is not None:
            v = v + (first - v) * to_first[0].sigmoid()
        else:
            context.publish("first_rwkv_values", v)
        a, log_w = a.sigmoid(), -(torch.e**-0.5) * (w + self.decay).sigmoid()
        flat = r, k * (1 + (a - 1) * self.replacement), v, log_w, a, k * self.removal, r * self.bonus
        r, k, v, log_w, a, c, bonus = (plugformer.split_heads(each, self.count) for each in flat)
        c = F.normalize(c, dim=-1, eps=1e-6)
        mixed, state = context.scan(r, k, v, log_w, context.load()["matrix"], low_rank=(-a * c, c))
        context.store(matrix=state)
        normed = self.norm(plugformer.merge_heads(mixed).flatten(0, 1)).view_as(x)
        return self.out(g * (normed + plugformer.merge_heads((bonus * k).sum(-1, keepdim=True) * v)))
