"""Cross-entropy of projected vectors, a few rows at a time, so that the logits never exist all at once."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from plugformer.components.kernels.matmul import linear, weight_gradient
from plugformer.components.precision import autocast_dtype
from plugformer.components.torch_internals import transformed
from plugformer.registry.contracts.parts import IGNORED, cross_entropy

LOGITS, FEWEST_ROWS = 1 << 22, 256
"""A chunk has about LOGITS logits, but at least FEWEST_ROWS rows, so that reading the weight pays off."""


def linear_cross_entropy(
    x: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, smoothing: float = 0.0
) -> Tensor:
    """The cross-entropy of x W^T + b, summed over the targets that are not `IGNORED`. On a CPU it runs in chunks."""
    chunks = x.is_cpu and weight.dtype in (torch.float32, torch.float64)
    if not chunks or (not torch.compiler.is_compiling() and transformed()):
        return cross_entropy(F.linear(x, weight, bias), targets, smoothing)
    return chunked_cross_entropy(x.flatten(0, -2), weight, bias, targets.flatten(), smoothing)


class ChunkedCrossEntropy(torch.autograd.Function):
    """For [rows, dim] and [rows]. Each chunk's gradients are taken while its logits are at hand."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, smoothing: float) -> Tensor:
        dtype, needed = autocast_dtype(x.device) or weight.dtype, list(ctx.needs_input_grad[:3])
        work = _opaque if torch.compiler.is_compiling() else _loss_and_gradients
        total, *gradients = work(x, weight, bias, targets, smoothing, dtype, needed)
        ctx.save_for_backward(x, weight, bias, targets, *gradients)
        ctx.smoothing, ctx.needed = smoothing, needed
        return total

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias, targets, *gradients = ctx.saved_tensors
        # If a second derivative may follow, the gradients must depend on the inputs.
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            x, wanted = x.to(weight.dtype), F.one_hot(targets.clamp(min=0), len(weight)).to(weight.dtype)
            grad_logits = F.linear(x, weight, bias).softmax(1) - ctx.smoothing / len(weight)
            grad_logits = (grad_logits - (1 - ctx.smoothing) * wanted) * (targets != IGNORED)[:, None]
            gradients = [grad_logits @ weight, grad_logits.T @ x, grad_logits.sum(0)]
        return *(g * upstream if needed else None for g, needed in zip(gradients, ctx.needed, strict=True)), None, None


def chunked_cross_entropy(x: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, smoothing: float) -> Tensor:
    total: Tensor = ChunkedCrossEntropy.apply(x, weight, bias, targets, smoothing)  # type: ignore[no-untyped-call]
    return total


def _blank(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    smoothing: float,
    dtype: torch.dtype,
    needed: list[bool],
) -> list[Tensor]:
    """Zeros for the loss and for the gradients of x, W and b. A gradient that is not needed is empty."""
    likes = (x, weight, weight[:, 0] if bias is None else bias)
    return [weight.new_zeros(()), *(t.new_zeros(t.shape if need else 0) for t, need in zip(likes, needed, strict=True))]


def _loss_and_gradients(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    smoothing: float,
    dtype: torch.dtype,
    needed: list[bool],
) -> list[Tensor]:
    total, grad_x, grad_weight, grad_bias = results = _blank(x, weight, bias, targets, smoothing, dtype, needed)
    x, weight, bias = x.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
    (scored,) = (targets != IGNORED).nonzero(as_tuple=True)
    size = max(FEWEST_ROWS, LOGITS // len(weight))
    for first in range(0, len(scored), size):
        rows = slice(first, first + size) if len(scored) == len(x) else scored[first : first + size]
        logits = linear(chunk := x[rows], weight, bias).to(total.dtype)
        total += _loss_and_grad_logits(logits, targets[rows][:, None], smoothing)
        grad_logits = logits.to(dtype)
        if needed[0]:
            grad_x[rows] = linear(grad_logits, weight.T).to(grad_x.dtype)
        if needed[1]:
            grad_weight += weight_gradient(grad_logits, chunk)
        if needed[2]:
            grad_bias += logits.sum(0)
    return results


# As one operator, so that torch.compile neither unrolls the loop nor breaks its graph at the count of targets.
_opaque = torch.library.custom_op("plugformer::cross_entropy_with_gradients", _loss_and_gradients, mutates_args=())
_opaque.register_fake(_blank)


def _loss_and_grad_logits(logits: Tensor, targets: Tensor, smoothing: float) -> Tensor:
    """Returns the loss, and leaves its gradient in `logits`: the softmax less the smoothed target."""
    wanted = logits.gather(1, targets)
    if smoothing:
        wanted = wanted.lerp(logits.mean(1, keepdim=True), smoothing)
    margin = logits.amax(1, keepdim=True) - wanted
    # Going by the likeliest token, whose probability cannot underflow, takes one exponential where two are usual.
    loss = margin - torch.softmax(logits, 1, out=logits).amax(1, keepdim=True).log()
    if smoothing:
        logits -= smoothing / logits.shape[1]
    logits.scatter_add_(1, targets, torch.full_like(wanted, smoothing - 1))
    return loss.sum()
