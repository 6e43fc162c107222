"""Positions that are added to a stack's input, or not encoded at all."""

from functools import partial
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from plugformer.components.weights import Table
from plugformer.registry.contracts.conversion import Conversion, Conversions, Swap
from plugformer.registry.contracts.optional import PatchGrid
from plugformer.registry.contracts.positional import Positional
from plugformer.registry.options import Positive


class NoPositions(Positional):
    """Nothing; a causal stack can still infer order from its mask (Haviv et al. 2022)."""

    graph_safe = True


class Learned(Positional):
    """x + table[position], for positions below `max_length` (Gehring et al. 2017)."""

    graph_safe = True

    def __init__(self, dim: int, max_length: int) -> None:
        super().__init__()
        self.table = Table(max_length, dim)
        self.limit = max_length

    def embed(self, x: Tensor, positions: Tensor) -> Tensor:
        vectors: Tensor = self.table(positions)
        return x + vectors

    def weight_conversions(self, swap: Swap) -> Conversions:
        """The table keeps its rows. An image's positions are resampled to its new grid of patches."""
        if not isinstance(swap.old, Learned):
            return
        old, new, name = swap.old_model.embedding, swap.new_model.embedding, f"{swap.path}.table.weight"
        if _has_grid(old) and _has_grid(new) and (old.grid, old.length) != (new.grid, new.length):
            resample = partial(_resampled, old, new, self.table.num_embeddings)
            yield name, Conversion(name, "resampled to the new grid", resample)
        else:
            yield from swap.keep_rows("table.weight")


def _has_grid(embedding: object) -> bool:
    return isinstance(embedding, PatchGrid) and isinstance(embedding.grid, tuple)


def _resampled(old: PatchGrid, new: PatchGrid, rows: int, table: Tensor) -> Tensor:
    """Interpolate the patches' rows to the new grid. Rows before them, such as a class token's, are kept or zero."""
    had, has = (embedding.length - embedding.grid[0] * embedding.grid[1] for embedding in (old, new))
    grid = table[had : old.length].T.reshape(1, -1, *old.grid)
    patches = F.interpolate(grid, new.grid, mode="bicubic")[0].flatten(1).T
    return torch.cat([F.pad(table[:had], (0, 0, 0, has - had)), patches])[:rows]


class Sinusoidal(Positional):
    """x + [sin(p w_0), cos(p w_0), sin(p w_1), ...] with w_i = base^(-2i / dim) (Vaswani et al. 2017).

    `layout=half` puts all the sines first. `scale` multiplies the waves: at 1 they drown token vectors that
    start small, which is why the 2017 model sets `embedding.scale`.
    """

    graph_safe = True

    def __init__(
        self,
        dim: int,
        *,
        base: Positive = 10000.0,
        layout: Literal["interleaved", "half"] = "interleaved",
        scale: Positive = 1.0,
    ) -> None:
        super().__init__()
        self.dim, self.base, self.layout, self.scale = dim, base, layout, scale

    def embed(self, x: Tensor, positions: Tensor) -> Tensor:
        angles = positions[..., None].float() * frequencies(self.dim, self.base, positions.device)
        waves = torch.stack([angles.sin(), angles.cos()], -1 if self.layout == "interleaved" else -2).flatten(-2)
        return x + (self.scale * waves[..., : self.dim]).to(x.dtype)


def frequencies(width: int, base: float, device: torch.device) -> Tensor:
    """base^(-2i / width) in float32. Not kept as a buffer, since `.to(bfloat16)` would round it."""
    exponents = torch.arange(0, width, 2, device=device, dtype=torch.float32) / width
    return torch.pow(base, exponents).reciprocal()
