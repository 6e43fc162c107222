"""A short depthwise convolution along a sequence, for a CPU."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from plugformer.components.kernels.modes import plain_cpu
from plugformer.components.precision import autocast_dtype

LARGE = 1 << 14
"""With fewer numbers than this, setting oneDNN up costs more than it saves."""
BLOCK = 1 << 17
"""The weight's gradient is summed over this many numbers at a time, which stay in the processor's cache."""


def suits_onednn(x: Tensor, weight: Tensor) -> bool:
    usable = plain_cpu(x, weight) and torch.backends.mkldnn.enabled and autocast_dtype(x.device) is None
    return bool(usable) and x.numel() >= LARGE


class DepthwiseConv(torch.autograd.Function):
    """[batch, length + size - 1, width] and [width, 1, size] to [batch, length, width].

    oneDNN takes the sequence as an image of one row with its channels last, and reads it where it lies. Its own
    gradient of the weight is ten times as slow as its other two passes.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _convolve(x, weight, 0).detach()  # not a view, so that the caller may change it in place

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, Tensor]:
        (x, weight), (batch, length, width) = ctx.saved_tensors, upstream.shape
        size, step = weight.shape[2], max(1, BLOCK // (batch * width))
        upstream = upstream.contiguous()
        blocks = zip(range(0, length, step), upstream.split(step, 1), strict=True)
        sums = [(x.narrow(1, at + tap, part.shape[1]) * part).sum((0, 1)) for at, part in blocks for tap in range(size)]
        return _convolve(upstream, weight.flip(2), size - 1), torch.stack(sums).view(-1, size, width).sum(0).T[:, None]


def _convolve(x: Tensor, weight: Tensor, padding: int) -> Tensor:
    image = F.conv2d(x[:, None].permute(0, 3, 1, 2), weight[:, :, None], padding=(0, padding), groups=len(weight))
    return image.permute(0, 2, 3, 1).squeeze(1)


depthwise_conv: Callable[..., Tensor] = DepthwiseConv.apply
