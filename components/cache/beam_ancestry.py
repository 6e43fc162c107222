"""Moving a cache's rows in place, copying only the tokens in which they differ."""

import torch
from torch import Tensor


class Ancestry:
    """Which row wrote each column. Beams share all but their last few tokens, and those need no copying."""

    def __init__(self, rows: int) -> None:
        self.writers = torch.empty(rows, 0, dtype=torch.long, device="cpu")

    def truncate(self, length: int) -> None:
        self.writers = self.writers[:, :length]

    def reorder(self, parents: Tensor, length: int) -> tuple[Tensor, Tensor]:
        """The rows and columns that change when row i becomes row `parents[i]`. All of them, if rows are added."""
        rows, known = self.writers.shape
        before = torch.cat([self.writers, torch.arange(rows, device="cpu")[:, None].expand(-1, length - known)], 1)
        self.writers = before[parents]
        changed_rows, columns = (self.writers != (before[: len(parents)] if len(parents) <= rows else -1)).nonzero().T
        return changed_rows, columns


class Move:
    """One reordering, for contiguous [batch, heads, slots, width] tensors that keep a slot for each column."""

    def __init__(self, parents: Tensor, rows: Tensor, columns: Tensor) -> None:
        self.count, self.rows, self.columns = len(parents), torch.stack([parents[rows].long(), rows]), columns
        self.places: dict[tuple[int, int], tuple[Tensor, ...]] = {}

    def __call__(self, tensor: Tensor) -> Tensor:
        batch, heads, slots, width = tensor.shape
        if (heads, slots) not in self.places:
            each = (self.rows[..., None] * heads + torch.arange(heads, device="cpu")) * slots + self.columns[:, None]
            self.places[heads, slots] = each.flatten(1).to(tensor.device).unbind()
        sources, targets = self.places[heads, slots]
        moved = tensor.view(-1, width).index_select(0, sources)
        tensor = tensor.new_zeros(self.count, heads, slots, width) if self.count > batch else tensor
        tensor.view(-1, width).index_copy_(0, targets, moved)
        return tensor[: self.count] if self.count < batch else tensor
