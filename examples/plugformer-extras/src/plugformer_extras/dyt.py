import torch


class DynamicTanh(torch.nn.Module):
    """gain * tanh(alpha x) + bias, in place of a norm (Zhu et al. 2025)."""

    def __init__(self, dim: int, *, alpha: float = 0.5) -> None:
        super().__init__()
        self.alpha = torch.nn.Parameter(torch.tensor(alpha))
        self.gain, self.bias = torch.nn.Parameter(torch.ones(dim)), torch.nn.Parameter(torch.zeros(dim))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.gain * torch.tanh(self.alpha * x) + self.bias
