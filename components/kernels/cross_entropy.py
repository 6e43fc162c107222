"""Fused linear cross-entropy: the output matmul and the loss in chunks of rows, so that few logits exist at once."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from plugformer.components.kernels.matmul import linear, weight_gradient
from plugformer.components.precision import autocast_dtype
from plugformer.components.torch_internals import transformed
from plugformer.registry.contracts.parts import IGNORED, cross_entropy

CHUNK_LOGITS = 1 << 22
"""About how many logits a chunk holds."""
MIN_ROWS = 256
"""A chunk has at least this many rows, so that reading the weight pays off."""


def linear_cross_entropy(
    x: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, smoothing: float = 0.0
) -> Tensor:
    """The cross-entropy of x W^T + b, summed over the targets that are not `IGNORED`. On a CPU it runs in chunks."""
    chunks = x.is_cpu and weight.dtype in (torch.float32, torch.float64)
    if not chunks or (not torch.compiler.is_compiling() and transformed()):
        return cross_entropy(F.linear(x, weight, bias), targets, smoothing)
    return chunked_cross_entropy(x.flatten(0, -2), weight, bias, targets.flatten(), smoothing)


class ChunkedCrossEntropy(torch.autograd.Function):
    """Chunked cross-entropy of [rows, dim] inputs and [rows] targets. The forward pass also computes the gradients."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, smoothing: float) -> Tensor:
        dtype = autocast_dtype(x.device) or weight.dtype
        needed = list(ctx.needs_input_grad[:3])
        work = _loss_and_gradients_op if torch.compiler.is_compiling() else _loss_and_gradients
        total, *gradients = work(x, weight, bias, targets, smoothing, dtype, needed)
        ctx.save_for_backward(x, weight, bias, targets, *gradients)
        ctx.smoothing, ctx.needed = smoothing, needed
        return total

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias, targets, *gradients = ctx.saved_tensors
        # If a second derivative may follow, the gradients must depend on the inputs.
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            x, one_hot = x.to(weight.dtype), F.one_hot(targets.clamp(min=0), len(weight)).to(weight.dtype)
            grad_logits = F.linear(x, weight, bias).softmax(1) - ctx.smoothing / len(weight)
            grad_logits = (grad_logits - (1 - ctx.smoothing) * one_hot) * (targets != IGNORED)[:, None]
            gradients = [grad_logits @ weight, grad_logits.T @ x, grad_logits.sum(0)]
        scaled = [g * grad_out if needed else None for g, needed in zip(gradients, ctx.needed, strict=True)]
        return *scaled, None, None


def chunked_cross_entropy(x: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, smoothing: float) -> Tensor:
    total: Tensor = ChunkedCrossEntropy.apply(x, weight, bias, targets, smoothing)  # type: ignore[no-untyped-call]
    return total


def _zero_results(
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
    results = _zero_results(x, weight, bias, targets, smoothing, dtype, needed)
    total, grad_x, grad_weight, grad_bias = results
    x = x.to(dtype)
    weight = weight.to(dtype)
    bias = None if bias is None else bias.to(dtype)
    (scored,) = (targets != IGNORED).nonzero(as_tuple=True)
    size = max(MIN_ROWS, CHUNK_LOGITS // len(weight))
    for first in range(0, len(scored), size):
        rows = slice(first, first + size) if len(scored) == len(x) else scored[first : first + size]
        chunk = x[rows]
        logits = linear(chunk, weight, bias).to(total.dtype)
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
_loss_and_gradients_op = torch.library.custom_op(
    "plugformer::cross_entropy_with_gradients", _loss_and_gradients, mutates_args=()
)
_loss_and_gradients_op.register_fake(_zero_results)


def _loss_and_grad_logits(logits: Tensor, targets: Tensor, smoothing: float) -> Tensor:
    """Returns the loss, and leaves its gradient in `logits`: the softmax less the smoothed target."""
    target_logit = logits.gather(1, targets)
    if smoothing:
        target_logit = target_logit.lerp(logits.mean(1, keepdim=True), smoothing)
    margin = logits.amax(1, keepdim=True) - target_logit
    # logsumexp = max logit - log(max probability). That cannot underflow, and reuses the softmax's exponentials.
    loss = margin - torch.softmax(logits, 1, out=logits).amax(1, keepdim=True).log()
    if smoothing:
        logits -= smoothing / logits.shape[1]
    logits.scatter_add_(1, targets, torch.full_like(target_logit, smoothing - 1))
    return loss.sum()
