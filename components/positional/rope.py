"""Rotary position embedding (RoPE)."""

from functools import partial
from typing import Literal, Protocol

import torch
from torch import Tensor

from plugformer.components.positional.absolute import frequencies
from plugformer.components.positional.rope_scaling import RopeScaling, Scaling
from plugformer.registry.contracts.positional import Positional, Rotation
from plugformer.registry.errors import ConfigError
from plugformer.registry.options import Count, Positive, Share


class Stretch(Protocol):
    """A scaling of RoPE's frequencies, and of the rotated channels by `magnitude`."""

    @property
    def magnitude(self) -> float: ...

    def __call__(self, frequencies: Tensor, base: float) -> Tensor: ...


class Rotary(Positional):
    """Rotary position embedding (RoPE), with optional linear, Llama 3 or YaRN scaling (Su et al. 2021).

        (a, b) -> (a cos t - b sin t, b cos t + a sin t), with t = position x base^(-2i / width) for channel pair i

    It rotates queries and keys, [batch, heads, length, head_dim]. `base` is the usual theta. `layout=half` pairs
    channel i with i + width / 2, and `interleaved` pairs neighbours. Only the first `width` channels of a head rotate
    (partial RoPE); by default that is `fraction` of it. `scaling` extends the context by `factor`; `RopeScaling`
    explains it and the options after it.
    """

    graph_safe = True
    alternatives: tuple[str, ...] = ("fraction", "width")
    check_with: tuple[dict[str, object], ...] = (
        {},
        {"scaling": "linear", "factor": 2.0},
        {"scaling": "llama3", "factor": 4.0, "original_length": 16},
        {"scaling": "yarn", "factor": 4.0, "original_length": 16},
    )

    def __init__(
        self,
        head_dim: int,
        *,
        base: Positive = 10000.0,
        layout: Literal["half", "interleaved"] = "half",
        fraction: Share = 1.0,
        width: Count | None = None,
        scaling: Scaling | None = None,
        factor: Positive | None = None,
        original_length: Count | None = None,
        slow_turns: Positive | None = None,
        fast_turns: Positive | None = None,
        magnitude: Positive | None = None,
        whole_pairs: bool | None = None,
    ) -> None:
        super().__init__()
        blend = {"slow_turns": slow_turns, "fast_turns": fast_turns, "whole_pairs": whole_pairs}
        self.stretch: Stretch | None = RopeScaling.of(
            scaling, factor=factor, original_length=original_length, magnitude=magnitude, **blend
        )
        self.base, self.layout = base, layout
        self.width = width or int(head_dim * fraction)
        if self.width % 2 or not 0 < self.width <= head_dim:
            given = f"width={width}" if width else f"fraction={fraction:g}"
            raise ConfigError(
                f"positional.{given} with head_dim={head_dim} gives a rotary width of {self.width}, which must be "
                f"even and from 2 to {head_dim}. Set positional.width={max(2, min(self.width, head_dim) // 2 * 2)}, "
                "or change dim or heads."
            )

    def rotate(self, x: Tensor, positions: Tensor) -> Tensor:
        return self.rotation(positions)(x)

    def rotation(self, positions: Tensor) -> Rotation:
        inv_freq = frequencies(self.width, self.base, positions.device)
        if self.stretch is not None:
            inv_freq = self.stretch(inv_freq, self.base)
        angles = positions[:, None, :, None].float() * inv_freq
        cos = angles.cos()
        sin = angles.sin()
        if self.stretch is not None:
            cos, sin = cos * self.stretch.magnitude, sin * self.stretch.magnitude
        if positions.is_cpu and torch.compiler.is_compiling():
            # Inductor stores the result of a stack. It would otherwise take each cosine anew for every head and row.
            return partial(self._rotate_by_halves, table=torch.stack([cos, sin]))
        axis = -2 if self.layout == "half" else -1
        cos, sin = torch.stack([cos, cos], axis).flatten(-2), torch.stack([-sin, sin], axis).flatten(-2)
        return partial(self._rotate_pairs, cos=cos, sin=sin)

    def _rotate_pairs(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """(a, b) to (a cos - b sin, b cos + a sin); `sin` carries the signs."""
        if self.width < x.shape[-1]:
            return torch.cat([self._rotate_pairs(x[..., : self.width], cos, sin), x[..., self.width :]], -1)
        if x.is_cpu:
            x = x.contiguous()  # a CPU then runs over all of a head's tokens at once, and not a few channels at a time
        if self.layout == "interleaved":
            partners = x.unflatten(-1, (-1, 2)).flip(-1).flatten(-2)
        elif x.is_cpu:
            partners = x.roll(self.width // 2, -1)
        else:  # on a GPU, `roll` would first copy x to make it contiguous
            partners = x.unflatten(-1, (2, -1)).flip(-2).flatten(-2)
        return torch.addcmul(x * cos, partners, sin).to(x.dtype)

    def _rotate_by_halves(self, x: Tensor, table: Tensor) -> Tensor:
        """The same, in a form that Inductor vectorises on a CPU, as it does not a `roll` or a `flip`."""
        if self.width < x.shape[-1]:
            return torch.cat([self._rotate_by_halves(x[..., : self.width], table), x[..., self.width :]], -1)
        axis, pairs = (-2, (2, -1)) if self.layout == "half" else (-1, (-1, 2))
        (a, b), (cos, sin) = x.unflatten(-1, pairs).unbind(axis), table
        return torch.stack([a * cos - b * sin, b * cos + a * sin], axis).flatten(-2).to(x.dtype)
