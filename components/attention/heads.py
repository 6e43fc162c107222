"""Splitting a width into heads, and joining it again."""

import torch
from torch import Tensor

from plugformer.registry.errors import ConfigError


def head_width(dim: int, heads: int) -> int:
    """dim / heads, refused unless it is whole."""
    if dim % heads:
        nearest = min((n for n in range(1, dim + 1) if dim % n == 0), key=lambda n: abs(n - heads))
        raise ConfigError(
            f"dim={dim} is not divisible by heads={heads}. Use a divisor such as heads={nearest}, "
            "or set attention.head_dim."
        )
    return dim // heads


def split_heads(x: Tensor, heads: int) -> Tensor:
    """[batch, length, heads x width] to [batch, heads, length, width]."""
    return torch.unflatten(x, -1, (heads, -1)).transpose(1, 2)


def merge_heads(x: Tensor) -> Tensor:
    """[batch, heads, length, width] to [batch, length, heads x width]."""
    return x.transpose(1, 2).flatten(2)
