"""x W^T + b in float32, in whichever form is fastest on this make of processor.

The form follows from the processor and the shapes, never from timing, so that runs repeat. Every form reads the
weight where it lies: a packed copy would double the memory, and go stale unseen when the weight changes.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from plugformer.components.modes import plain_cpu
from plugformer.components.torch_internals import HAS_ONEDNN_LINEAR, onednn

Form = Callable[[Tensor, Tensor, Tensor | None], Tensor]
"""[rows, inputs], [outputs, inputs] and [outputs] to [rows, outputs]."""

LARGE = 1 << 18
"""Weights in a matrix that takes longer to fetch from memory than any form takes to set up."""
MUCH = 1 << 22
"""From this many multiplications on, oneDNN's set-up time pays off."""
STREAMS = 16


def streamed(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Many tiny products, each with rows from far apart. MKL does these without first copying the weight."""
    count, rest = divmod(len(weight), STREAMS)
    slivers = weight[: count * STREAMS].unflatten(0, (STREAMS, count)).permute(1, 2, 0)
    out = torch.bmm(x.expand(count, -1, -1), slivers).permute(1, 2, 0).reshape(len(x), -1).contiguous()
    if rest:
        out = torch.cat([out, F.linear(x, weight[-rest:])], 1)
    return out if bias is None else out.add_(bias)


def transposed(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """(W x^T)^T, in which MKL copies x and not the weight."""
    out = F.linear(weight, x).T.contiguous()
    return out if bias is None else out.add_(bias)


def for_intel(rows: int, weights: int, gradients: bool) -> Form | None:
    """MKL, behind `F.linear`, is at its best with up to 3 rows or with hundreds."""
    if gradients or weights < LARGE or not 3 < rows < 128:
        return None
    return streamed if rows <= 12 else transposed if rows <= 40 else onednn


def for_amd(rows: int, weights: int, gradients: bool) -> Form | None:
    """MKL does not use AVX-512 there, and oneDNN does."""
    if weights < LARGE and rows * weights < MUCH:
        return None
    return Differentiable.apply if gradients else onednn


def for_older_amd(rows: int, weights: int, gradients: bool) -> Form | None:
    """Without AVX-512, MKL is as fast as any with hundreds of rows. With a few, it leaves all cores but one idle."""
    if gradients or weights < LARGE or rows > 128:
        return None
    return streamed if 1 < rows <= 16 else onednn


def _rule() -> Callable[[int, int, bool], Form | None] | None:
    features = torch.cpu.get_capabilities()
    if not (features.get("avx2") and torch.backends.mkl.is_available() and HAS_ONEDNN_LINEAR):
        return None
    if features["sse4a"]:  # only AMD has it
        return for_amd if features["avx512_f"] else for_older_amd
    return for_intel if features["avx512_f"] else None


RULE = _rule()


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, to rounding. `torch.backends.mkldnn.enabled = False` makes it that exactly."""
    if (form := _form(x, weight, (x, weight, bias))) is None:
        return F.linear(x, weight, bias)
    if form in (streamed, transposed):  # these two take nothing but rows
        return form(x.reshape(-1, x.shape[-1]), weight, bias).view(*x.shape[:-1], -1)
    return form(x, weight, bias)


def linear_into(out: Tensor, x: Tensor, weight: Tensor) -> None:
    """x W^T for [rows, inputs], without gradients. Where `F.linear` is the fastest form, this saves a copy."""
    if (form := _form(x, weight, ())) is None:
        torch.mm(x, weight.T, out=out)
    else:
        out.copy_(form(x, weight, None))


def _form(x: Tensor, weight: Tensor, tracked: tuple[Tensor | None, ...]) -> Form | None:
    """None for `F.linear`. `tracked` has the tensors whose gradients may be wanted."""
    if RULE is None or not plain_cpu(x, weight) or not x.numel():
        return None
    gradients = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tracked)
    form = RULE(x.numel() // x.shape[-1], weight.numel(), gradients)
    return None if form is None or torch.is_autocast_enabled("cpu") or not torch.backends.mkldnn.enabled else form


def weight_gradient(upstream: Tensor, x: Tensor) -> Tensor:
    """upstream^T x, for [rows, outputs] and [rows, inputs]. oneDNN copies its left side, so that is the narrower."""
    if RULE is for_amd and upstream.shape[1] > x.shape[1]:
        return linear(x.T, upstream.T).T
    return linear(upstream.T, x.T)


class Differentiable(torch.autograd.Function):
    """oneDNN in both passes."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        needs_x, needs_weight, _ = ctx.needs_input_grad
        ctx.save_for_backward(x if needs_weight else None, weight if needs_x else None)
        return onednn(x, weight, bias).detach()  # not a view, so that the caller may change it in place

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), rows = ctx.saved_tensors, upstream.reshape(-1, upstream.shape[-1])
        return (
            None if weight is None else linear(upstream, weight.T),
            None if x is None else weight_gradient(rows, x.reshape(len(rows), -1)),
            rows.sum(0) if ctx.needs_input_grad[2] else None,
        )
