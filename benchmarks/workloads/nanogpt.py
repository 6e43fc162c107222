"""The CPU recipe of Karpathy's nanoGPT for Tiny Shakespeare, in plain PyTorch."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

DIM, DEPTH, HEADS, LENGTH, BATCH = 128, 4, 4, 64, 12
STEPS, WARM_UP, PEAK, FLOOR = 2000, 100, 1e-3, 1e-4


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(DIM, bias=False) for _ in range(2))
        sizes = ((DIM, 3 * DIM), (DIM, DIM), (DIM, 4 * DIM), (4 * DIM, DIM))
        self.qkv, self.out, self.up, self.down = (nn.Linear(*size, bias=False) for size in sizes)
        for entering, leaving in ((self.qkv, self.out), (self.up, self.down)):
            nn.init.normal_(entering.weight, std=0.02)
            nn.init.normal_(leaving.weight, std=0.02 / math.sqrt(2 * DEPTH))

    def forward(self, x: Tensor) -> Tensor:
        heads = (part.unflatten(-1, (HEADS, -1)).transpose(1, 2) for part in self.qkv(self.norms[0](x)).chunk(3, -1))
        x = x + self.out(F.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.norms[1](x))))


class Recipe(nn.Module):
    def __init__(self, text: str) -> None:
        super().__init__()
        torch.manual_seed(0)
        number = {character: index for index, character in enumerate(sorted(set(text)))}
        self.seen, self.held_out = torch.tensor([number[c] for c in text]).tensor_split([int(0.9 * len(text))])
        self.tokens, self.places = (nn.Parameter(0.02 * torch.randn(rows, DIM)) for rows in (len(number), LENGTH))
        self.layers = nn.Sequential(*(Layer() for _ in range(DEPTH)), nn.LayerNorm(DIM, bias=False))
        groups = [
            {"params": [weight for weight in self.parameters() if weight.ndim == axes], "weight_decay": decay}
            for axes, decay in ((2, 0.1), (1, 0.0))
        ]
        self.optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.99))

    def forward(self, windows: Tensor) -> Tensor:
        hidden = self.layers(F.embedding(windows[:, :-1], self.tokens) + self.places)
        return F.cross_entropy(F.linear(hidden, self.tokens).flatten(0, 1), windows[:, 1:].flatten())

    def step(self, index: int) -> None:
        falling = FLOOR + (PEAK - FLOOR) * (1 + math.cos(math.pi * (index - WARM_UP) / (STEPS - WARM_UP))) / 2
        for group in self.optimizer.param_groups:
            group["lr"] = PEAK * (index + 1) / (WARM_UP + 1) if index < WARM_UP else falling
        starts = torch.randint(len(self.seen) - LENGTH, (BATCH, 1))
        self(self.seen[starts + torch.arange(LENGTH + 1)]).backward()
        nn.utils.clip_grad_norm_(self.parameters(), 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()

    @torch.no_grad()
    def validation_loss(self) -> float:
        windows = self.held_out.unfold(0, LENGTH + 1, LENGTH)
        return sum(float(self(part)) * len(part) for part in windows.split(128)) / len(windows)
