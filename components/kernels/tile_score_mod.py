"""A `score_mod` one tile at a time, and its gradients."""

import torch
from torch import Tensor

from plugformer.registry.contracts.score_mod import ScoreMod


class TileScoreMod:
    """For one forward or backward pass. In the latter, autograd differentiates the rule on each tile in turn."""

    def __init__(self, score_mod: ScoreMod, differentiate: bool) -> None:
        self.score_mod, self.differentiate = score_mod, differentiate
        self.totals = [
            torch.zeros_like(data, dtype=torch.promote_types(data.dtype, torch.float32))
            if differentiate and data.requires_grad
            else None
            for data in score_mod.tensors()
        ]
        """The gradient of each of the rule's tensors so far."""

    def tile(self, scores: Tensor, queries: slice, keys: slice) -> Tensor:
        part = self.score_mod.part(queries, keys)
        if not self.differentiate:
            return part.apply(scores)
        part = part.map(_leaf, _leaf)
        self.inputs = [scores.detach().requires_grad_(), *part.tensors()]
        self.ranges = [queries] * len(part.query_data) + [keys] * len(part.key_data)
        with torch.enable_grad():
            self.latest = part.apply(self.inputs[0].clone())  # a rule may work in place, which a leaf forbids
        return self.latest.detach()

    def backward(self, gradient: Tensor) -> Tensor:
        """From the gradient of the latest tile's modified scores to that of its plain ones."""
        if not self.latest.requires_grad:
            return torch.zeros_like(gradient)
        wanted = [tensor for tensor in self.inputs if tensor.requires_grad]
        of_scores, *of_data = torch.autograd.grad(self.latest, wanted, gradient, materialize_grads=True)
        totals = [total[:, :, its] for total, its in zip(self.totals, self.ranges, strict=True) if total is not None]
        for total, part in zip(totals, of_data, strict=True):
            total += part
        return of_scores


def _leaf(data: Tensor) -> Tensor:
    return data.detach().requires_grad_(data.requires_grad)
