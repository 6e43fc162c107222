"""A positional bias or a `score_mod`, applied to one tile of scores at a time, and their gradients."""

import torch
import torch.nn.functional as F
from torch import Tensor

from plugformer.components.torch_internals import hooked
from plugformer.registry.contracts.backend import Request
from plugformer.registry.contracts.positional import Positional
from plugformer.registry.contracts.score_mod import ScoreMod
from plugformer.registry.contracts.sight import Sight


class PointwiseBias:
    """Calls the positional on each tile."""

    def __init__(self, request: Request, parameters: list[Tensor]) -> None:
        self.sight, self.heads, self.parameters = request.sight, request.heads.query, parameters
        self.totals = [torch.zeros_like(p, dtype=torch.promote_types(p.dtype, torch.float32)) for p in parameters]

    def tile(self, queries: slice, keys: slice) -> Tensor:
        with torch.set_grad_enabled(bool(self.parameters)):
            bias = self.sight.part(queries, keys).bias(self.heads)
        assert bias is not None
        self.latest = bias
        return bias.detach()

    def accumulate(self, queries: slice, keys: slice, gradient: Tensor) -> None:
        """Take the gradient [batch, heads, queries, keys] of the latest tile."""
        self._add(self.latest, gradient)

    def gradients(self) -> list[Tensor]:
        return self.totals

    def _add(self, bias: Tensor, gradient: Tensor) -> None:
        if bias.requires_grad:
            gradient = gradient.sum_to_size(bias.shape).to(bias.dtype)
            parts = torch.autograd.grad(bias, self.parameters, gradient, materialize_grads=True)
            for total, part in zip(self.totals, parts, strict=True):
                total += part


class ToeplitzBias(PointwiseBias):
    """For a relative bias over consecutive positions: one value per diagonal, of which a tile is a view."""

    def __init__(self, request: Request, parameters: list[Tensor]) -> None:
        super().__init__(request, parameters)
        sight = request.sight
        assert sight.positional is not None and sight.offset is not None
        self.last = sight.queries.length - 1
        # Diagonal d holds the pairs with key - query = d - last, in columns.
        distance = torch.arange(self.last + sight.keys.length, device=request.device) - self.last - sight.offset
        with torch.set_grad_enabled(bool(parameters)):
            self.diagonals = bias_by_distance(sight.positional, self.heads, distance)
        self.values = self.diagonals.detach().expand(self.heads, len(distance))
        self.by_diagonal = torch.zeros_like(self.values, dtype=torch.promote_types(self.diagonals.dtype, torch.float32))

    def tile(self, queries: slice, keys: slice) -> Tensor:
        return toeplitz(self.values[:, self._diagonal_range(queries, keys)], keys.stop - keys.start)

    def accumulate(self, queries: slice, keys: slice, gradient: Tensor) -> None:
        self.by_diagonal[:, self._diagonal_range(queries, keys)] += diagonal_sums(gradient)

    def gradients(self) -> list[Tensor]:
        self._add(self.diagonals, self.by_diagonal)
        return self.totals

    def _diagonal_range(self, queries: slice, keys: slice) -> slice:
        return slice(self.last + keys.start - queries.stop + 1, self.last + keys.stop - queries.start)


def toeplitz(diagonals: Tensor, width: int) -> Tensor:
    """[heads, height, width] from one value per diagonal, [heads, height + width - 1], from the bottom left on."""
    return diagonals.unfold(1, width, 1).flip(1)


def diagonal_sums(gradient: Tensor) -> Tensor:
    """The gradient of `toeplitz`, in float32 or better, from that of a batch of its matrices."""
    # Rereading padded rows at one column less shifts each against the last, so diagonals become columns.
    height, width = gradient.shape[-2:]
    rows = F.pad(gradient.sum(0).flip(1), (0, height)).flatten(1)[:, :-height]
    shifted = torch.unflatten(rows, 1, (height, height + width - 1))
    return shifted.sum(1, dtype=torch.promote_types(rows.dtype, torch.float32))


def has_distance_table(sight: Sight) -> bool:
    """Whether a sequence attends to itself under a bias that `distance_table` holds for every visible pair."""
    whole = sight.counted and sight.offset == 0 and sight.queries.length == sight.keys.length
    return whole and sight.positional is not None and sight.positional.relative


def distance_table(request: Request) -> Tensor:
    """A relative bias as [heads, 2 x keys - 1], in float32 or better. Distance 0 is in the middle column."""
    assert request.sight.positional is not None
    heads, length = request.heads.query, request.sight.keys.length
    table = bias_by_distance(request.sight.positional, heads, torch.arange(1 - length, length, device=request.device))
    return table.to(torch.promote_types(table.dtype, torch.float32)).expand(heads, 2 * length - 1)


def bias_by_distance(positional: Positional, heads: int, distances: Tensor) -> Tensor:
    """A relative bias at each key - query, broadcastable to [heads, distances]."""
    head = torch.arange(heads, device=distances.device)[:, None]
    return positional.bias(head, (-distances).clamp(min=0)[None], distances.clamp(min=0)[None])


def altered_bias(request: Request) -> bool:
    """Whether a hook or a wrapper takes part in the bias. It may bring in tensors that are not the positional's."""
    positional = request.sight.positional
    return positional is not None and (positional.calls_layers() or any(map(hooked, positional.modules())))


def tile_bias(request: Request, parameters: list[Tensor]) -> PointwiseBias | None:
    """The bias for one forward or backward pass; `parameters` are those whose gradients are wanted."""
    sight = request.sight
    if sight.positional is None:
        return None
    by_column = sight.positional.relative and sight.counted and sight.unbroken
    return ToeplitzBias(request, parameters) if by_column else PointwiseBias(request, parameters)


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
        grad_scores, *grad_data = torch.autograd.grad(self.latest, wanted, gradient, materialize_grads=True)
        totals = [total[:, :, span] for total, span in zip(self.totals, self.ranges, strict=True) if total is not None]
        for total, part in zip(totals, grad_data, strict=True):
            total += part
        return grad_scores


def _leaf(data: Tensor) -> Tensor:
    return data.detach().requires_grad_(data.requires_grad)
