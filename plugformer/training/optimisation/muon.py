"""Muon's update, for all the matrices of one shape at once.

It is the update of `torch.optim.Muon`, which works one matrix at a time and always in bfloat16. That is several
times slower on a processor without bfloat16 instructions.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from plugformer.components.torch_internals import lerp_each, multiply_each
from plugformer.training.devices.sharding import shard_like, whole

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
    """A parameter with more than two axes is a stack of matrices, and each is updated as it would be alone.

    A step overwrites the gradients.
    """

    found_inf: Tensor | None = None
    """As in PyTorch's fused optimizers: where this is not 0, a step changes nothing."""

    def __init__(self, matrices: list[nn.Parameter], lr: float, momentum: float, weight_decay: float) -> None:
        super().__init__(matrices, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        skipped = None if self.found_inf is None else self.found_inf.bool()
        for group in self.param_groups:
            if not (matrices := [matrix for matrix in group["params"] if matrix.grad is not None]):
                continue
            by_shape: dict[tuple[int, ...], list[tuple[Tensor, Tensor]]] = defaultdict(list)
            for matrix, nesterov in zip(matrices, self._nesterov(matrices, group["momentum"], skipped), strict=True):
                wide = whole(nesterov).mT if _tall(matrix) else whole(nesterov)
                by_shape[tuple(wide.shape[-2:])].append((matrix, wide))
            decay = 1 - group["lr"] * group["weight_decay"]
            multiply_each(matrices, decay if skipped is None else torch.where(skipped, 1.0, decay))
            for shape, pairs in by_shape.items():
                stacks = [direction.reshape(-1, *shape) for _, direction in pairs]
                updates = orthogonalise(torch.cat(stacks))
                if skipped is not None:
                    updates.masked_fill_(skipped, 0)
                for (matrix, direction), update in zip(pairs, updates.split(list(map(len, stacks))), strict=True):
                    lr = group["lr"] * max(1, matrix.shape[-2] / matrix.shape[-1]) ** 0.5
                    update = update.view(direction.shape)
                    matrix.sub_(shard_like(matrix, update.mT if _tall(matrix) else update), alpha=lr)

    def _nesterov(self, matrices: list[Any], momentum: float, skipped: Tensor | None) -> list[Tensor]:
        """Add the gradients to their moving averages, and return the Nesterov momentum of each matrix."""
        for matrix in matrices:
            if not self.state[matrix]:
                self.state[matrix]["momentum_buffer"] = torch.zeros_like(matrix)
        averages = [self.state[matrix]["momentum_buffer"] for matrix in matrices]
        gradients = [matrix.grad for matrix in matrices]
        if skipped is not None:  # an average that moves towards itself stays exactly as it is
            gradients = [torch.where(skipped, *pair) for pair in zip(averages, gradients, strict=True)]
        lerp_each(averages, gradients, 1 - momentum)
        lerp_each(gradients, averages, momentum)
        return gradients


def _tall(matrix: Tensor) -> bool:
    return matrix.shape[-2] > matrix.shape[-1]
