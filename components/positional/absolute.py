"""Absolute positional embeddings, which are added to a stack's [batch, length, dim] input, and NoPE."""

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
    """No positional encoding (NoPE). A causal stack can still infer order from its mask (Haviv et al. 2022)."""

    graph_safe = True


class Learned(Positional):
    """Learned absolute positional embedding: x + P[position], where P is [max_length, dim] (Gehring et al. 2017)."""

    graph_safe = True

    def __init__(self, dim: int, max_length: int) -> None:
        super().__init__()
        self.table = Table(max_length, dim)
        self.limit = max_length

    def embed(self, x: Tensor, positions: Tensor) -> Tensor:
        vectors: Tensor = self.table(positions)
        return x + vectors

    def weight_conversions(self, swap: Swap) -> Conversions:
        """The embedding keeps its rows. An image's positions are interpolated to its new grid of patches."""
        if not isinstance(swap.old, Learned):
            return
        old = swap.old_model.embedding
        new = swap.new_model.embedding
        name = f"{swap.path}.table.weight"
        if _has_grid(old) and _has_grid(new) and (old.grid, old.length) != (new.grid, new.length):
            resample = partial(_resampled, old, new, self.table.num_embeddings)
            yield name, Conversion(name, "resampled to the new grid", resample)
        else:
            yield from swap.keep_rows("table.weight")


def _has_grid(embedding: object) -> bool:
    return isinstance(embedding, PatchGrid) and isinstance(embedding.grid, tuple)


def _resampled(old: PatchGrid, new: PatchGrid, rows: int, weight: Tensor) -> Tensor:
    """Interpolate the patches' rows to the new grid. Rows before them, such as a class token's, are kept or zero."""
    old_leading, new_leading = (embedding.length - embedding.grid[0] * embedding.grid[1] for embedding in (old, new))
    grid = weight[old_leading : old.length].T.reshape(1, -1, *old.grid)
    patches = F.interpolate(grid, new.grid, mode="bicubic")[0].flatten(1).T
    return torch.cat([F.pad(weight[:old_leading], (0, 0, 0, new_leading - old_leading)), patches])[:rows]


class Sinusoidal(Positional):
    """Sinusoidal absolute positional encoding (Vaswani et al. 2017).

        x + [sin(p w_0), cos(p w_0), sin(p w_1), ...], with w_i = base^(-2i / dim) at position p

    x is [batch, length, dim]. `layout=half` puts all the sines first. `scale` multiplies the sinusoids: at 1 they
    drown token embeddings that start small, which is why the 2017 model sets `embedding.scale`.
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
    """The usual `inv_freq`, base^(-2i / width), in float32. It is no buffer, since `.to(bfloat16)` would round it."""
    exponents = torch.arange(0, width, 2, device=device, dtype=torch.float32) / width
    return torch.pow(base, exponents).reciprocal()
