"""Muon's update, for all the matrices of one shape at once.

It is the update of `torch.optim.Muon`, which works one matrix at a time and always in bfloat16. That is several
times slower on a processor without bfloat16 instructions.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from plugformer.training.devices.parallel import shard_like, whole

QUINTIC = (3.4445, -4.7750, 2.0315)
ITERATIONS = 5


def orthogonalise(matrices: Tensor) -> Tensor:
    """Push the singular values of each [rows <= columns] matrix towards 1, by Newton-Schulz iteration."""
    a, b, c = QUINTIC
    x = matrices.bfloat16() if matrices.is_cuda else matrices
    x = (x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)).contiguous()
    for _ in range(ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


class BatchedMuon(torch.optim.Optimizer):
    """A parameter with more than two axes is a stack of matrices, and each is updated as it would be alone."""

    def __init__(self, matrices: list[nn.Parameter], lr: float, momentum: float, weight_decay: float) -> None:
        super().__init__(matrices, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            by_shape: dict[tuple[int, ...], list[tuple[Tensor, Tensor]]] = defaultdict(list)
            for matrix in group["params"]:
                if matrix.grad is None:
                    continue
                state = self.state[matrix]
                if not state:
                    state["momentum_buffer"] = torch.zeros_like(matrix)
                average = state["momentum_buffer"].lerp_(matrix.grad, 1 - group["momentum"])
                nesterov = whole(matrix.grad.lerp(average, group["momentum"]))
                wide = nesterov.mT if _tall(matrix) else nesterov
                by_shape[tuple(wide.shape[-2:])].append((matrix, wide))
            for shape, pairs in by_shape.items():
                stacks = [direction.reshape(-1, *shape) for _, direction in pairs]
                updates = orthogonalise(torch.cat(stacks)).split([len(stack) for stack in stacks])
                for (matrix, direction), update in zip(pairs, updates, strict=True):
                    lr = group["lr"] * max(1, matrix.shape[-2] / matrix.shape[-1]) ** 0.5
                    update = update.view(direction.shape)
                    matrix.mul_(1 - group["lr"] * group["weight_decay"])
                    matrix.sub_(shard_like(matrix, update.mT if _tall(matrix) else update), alpha=lr)


def _tall(matrix: Tensor) -> bool:
    return matrix.shape[-2] > matrix.shape[-1]
