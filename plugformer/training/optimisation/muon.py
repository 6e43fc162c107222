"""Muon's update, for all the matrices of one shape at once.

It is the update of `torch.optim.Muon`, which works one matrix at a time and always in bfloat16. That is several
times slower on a processor without bfloat16 instructions.
"""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from plugformer.components.torch_internals import lerp_each, multiply_each, subtract_each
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

    A step overwrites the gradients. A group's `lr` may be a tensor on the device, which is then never read by the host.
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
            directions = self._nesterov(matrices, group["momentum"], skipped)
            decay = 1 - group["lr"] * group["weight_decay"]
            multiply_each(matrices, decay if skipped is None else torch.where(skipped, 1.0, decay))
            by_shape: dict[tuple[int, ...], list[int]] = defaultdict(list)
            for index, matrix in enumerate(matrices):
                by_shape[tuple(sorted(matrix.shape[-2:]))].append(index)
            by_aspect: dict[float, list[tuple[Tensor, Tensor]]] = defaultdict(list)
            for indices in by_shape.values():
                updates = _orthogonalise_together([whole(directions[index]) for index in indices], skipped)
                for index, update in zip(indices, updates, strict=True):
                    matrix = matrices[index]
                    by_aspect[max(1, matrix.shape[-2] / matrix.shape[-1])].append((matrix, shard_like(matrix, update)))
                while by_aspect:
                    aspect, pairs = by_aspect.popitem()
                    subtract_each([pair[0] for pair in pairs], [pair[1] for pair in pairs], group["lr"] * aspect**0.5)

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


def _orthogonalise_together(stacks: list[Tensor], skipped: Tensor | None) -> list[Tensor]:
    """`orthogonalise` in one batch, for matrices and stacks of them that have one shape or its transpose."""
    wide = [stack.mT if _tall(stack) else stack for stack in stacks]
    flat = [stack.reshape(-1, *stack.shape[-2:]) for stack in wide]
    batch = orthogonalise(torch.cat(flat)).to(stacks[0].dtype)
    if skipped is not None:
        batch.masked_fill_(skipped, 0)
    updates = (
        update.view(stack.shape) for update, stack in zip(batch.split([len(each) for each in flat]), wide, strict=True)
    )
    return [update.mT if _tall(stack) else update for update, stack in zip(updates, stacks, strict=True)]


def _tall(matrix: Tensor) -> bool:
    return matrix.shape[-2] > matrix.shape[-1]
