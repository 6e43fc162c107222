import torch

import plugformer


class LogDistance(plugformer.Positional):
    """Adds -slope[head] log(1 + |query - key|), with learned slopes (after KERPLE, Chi et al. 2022)."""

    def __init__(self, heads: int) -> None:
        super().__init__()
        self.slope = torch.nn.Parameter(torch.linspace(2.0, 0.5, heads))

    def bias(self, head: torch.Tensor, query: torch.Tensor, key: torch.Tensor) -> torch.Tensor:
        return -self.slope[head] * (query - key).abs().log1p()
