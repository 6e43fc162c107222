"""Cross-entropy of projected vectors, a few rows at a time, so that the logits never exist all at once."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from plugformer.components.kernels.matmul import linear, weight_gradient
from plugformer.components.precision import autocast_dtype

LOGITS, FEWEST_ROWS = 1 << 22, 256
"""A chunk has about this many logits, but rows enough to repay reading the weight."""


class ChunkedCrossEntropy(torch.autograd.Function):
    """The summed cross-entropy of x W^T + b. Each chunk's gradients are taken while its logits are at hand."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, smoothing: float) -> Tensor:
        ctx.save_for_backward(x, weight, bias, targets)
        ctx.smoothing = smoothing
        of_x, of_weight, of_bias = ctx.gradients = [
            torch.zeros_like(tensor) if needed and tensor is not None else None
            for tensor, needed in zip((x, weight, bias), ctx.needs_input_grad, strict=False)
        ]
        dtype, total = autocast_dtype(x.device) or weight.dtype, torch.zeros((), dtype=weight.dtype)
        x, weight, size = x.to(dtype), weight.to(dtype), max(FEWEST_ROWS, LOGITS // len(weight))
        for rows in (slice(first, first + size) for first in range(0, len(x), size)):
            logits = linear(x[rows], weight, bias).to(total.dtype)
            total += _loss_and_grad_logits(logits, targets[rows, None], smoothing)
            grad_logits = logits.to(dtype)
            if of_x is not None:
                of_x[rows] = linear(grad_logits, weight.T)
            if of_weight is not None:
                of_weight += weight_gradient(grad_logits, x[rows])
            if of_bias is not None:
                of_bias += logits.sum(0)
        return total

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        gradients = ctx.gradients
        if torch.is_grad_enabled():  # a second derivative may follow, so these must depend on the inputs
            x, weight, bias, targets = ctx.saved_tensors
            x = x.to(weight.dtype)
            grad_logits = F.linear(x, weight, bias).softmax(1) - ctx.smoothing / len(weight)
            grad_logits = grad_logits - (1 - ctx.smoothing) * F.one_hot(targets, len(weight)).to(grad_logits.dtype)
            gradients = [grad_logits @ weight, grad_logits.T @ x, None if bias is None else grad_logits.sum(0)]
        return *(None if gradient is None else gradient * upstream for gradient in gradients), None, None


chunked_cross_entropy: Callable[..., Tensor] = ChunkedCrossEntropy.apply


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
