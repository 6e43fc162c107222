"""Elementwise layers with gradients by hand. On a CPU, autograd would make a pass over memory for every operator."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from plugformer.components.kernels.modes import plain_cpu

LARGE = 1 << 14
"""With fewer numbers than this, the passes cost less than the Python that saves them."""


def worth_fusing(x: Tensor, *others: Tensor) -> bool:
    return plain_cpu(x, *others) and x.numel() >= LARGE


class RMS(torch.autograd.Function):
    """`F.rms_norm` over the last dimension."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, eps: float) -> Tensor:
        squares = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_()
        scale = squares.div_(x.shape[-1]).add_(eps).rsqrt_()
        ctx.save_for_backward(x, gain, scale)
        ctx.eps = eps
        return torch.mul(x, scale).mul_(gain)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        x, gain, scale = ctx.saved_tensors
        if torch.is_grad_enabled():  # a second derivative may follow, so the scale must depend on x
            scale = (x.square().mean(-1, keepdim=True) + ctx.eps).rsqrt()
            unit, weighted = x * scale, upstream * gain
            along = (weighted * unit).mean(-1, keepdim=True)
            return (weighted - unit * along) * scale, (upstream * unit).sum_to_size(gain.shape), None
        # LayerNorm's kernel with a mean of zero gives the same, but for taking the mean off x's gradient.
        upstream, scale, wanted = upstream.contiguous(), scale.contiguous(), [True, ctx.needs_input_grad[1], False]
        of_x, of_gain, _ = torch.ops.aten.native_layer_norm_backward(
            upstream, x, gain.shape, torch.zeros_like(scale), scale, gain, None, wanted
        )
        return of_x.addcmul_(upstream @ gain[:, None].to(upstream.dtype), scale, value=1 / len(gain)), of_gain, None


class HalfTurn(torch.autograd.Function):
    """x cos + x.roll(width / 2) sin, where `sin` carries the signs. Its gradient is the turn back."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, sign: int) -> Tensor:
        ctx.turn_back = (cos, sin, -sign)
        out = x * cos
        for half, partners, factor in zip(out.chunk(2, -1), x.chunk(2, -1)[::-1], sin.chunk(2, -1), strict=True):
            half.addcmul_(partners, factor, value=sign)
        return out

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return half_turn(upstream, *ctx.turn_back), None, None, None


class GatedSiLU(torch.autograd.Function):
    """silu(gate) * value. It works silu(gate) out again instead of keeping it."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, value: Tensor) -> Tensor:
        ctx.save_for_backward(gate, value)
        return F.silu(gate).mul_(value)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor]:
        gate, value = ctx.saved_tensors
        if torch.is_grad_enabled():
            opening = gate.sigmoid()
            return upstream * value * opening * (1 + gate * (1 - opening)), upstream * gate * opening
        of_gate = upstream * value
        torch.ops.aten.silu_backward(of_gate, gate, grad_input=of_gate)
        return of_gate, F.silu(gate).mul_(upstream)


rms_norm: Callable[..., Tensor] = RMS.apply
half_turn: Callable[..., Tensor] = HalfTurn.apply
gated_silu: Callable[..., Tensor] = GatedSiLU.apply


def silu_gate(gate: Tensor, value: Tensor) -> Tensor:
    """silu(gate) * value, for tensors of one shape."""
    return gated_silu(gate, value) if worth_fusing(gate, value) else F.silu(gate) * value
