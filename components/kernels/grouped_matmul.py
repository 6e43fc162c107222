"""x W^T for rows that are sorted into groups, where each group has a matrix of its own."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from plugformer.components.kernels.matmul import linear_into
from plugformer.components.precision import autocast_dtype, without_autocast
from plugformer.components.torch_internals import transformed


def grouped_linear(x: Tensor, weight: Tensor, counts: Tensor) -> Tensor:
    """[rows, inputs] and [groups, outputs, inputs] to [rows, outputs]. `counts` has the rows in each group."""
    if (dtype := autocast_dtype(x.device)) is not None and weight.dtype != torch.float64:
        x, weight = x.to(dtype), weight.to(dtype)
    with without_autocast(x.device):
        if torch.compiler.is_compiling() or x.is_meta:
            out: Tensor = _opaque_product(x, weight, counts)
        elif transformed():
            out = torch.cat([F.linear(*pair) for pair in zip(x.split(counts.tolist()), weight, strict=True)])
        else:
            out = Product.apply(x, weight, counts)  # type: ignore[no-untyped-call]
    return out


def has_fused_kernel(x: Tensor, weight: Tensor) -> bool:
    """PyTorch's needs bfloat16, a card from Ampere on, and rows of whole multiples of 16 bytes."""
    aligned = weight.shape[1] % 8 == 0 and weight.shape[2] % 8 == 0
    return x.is_cuda and x.dtype == torch.bfloat16 and aligned and torch.cuda.get_device_capability(x.device)[0] >= 8


def _product(x: Tensor, weight: Tensor, counts: Tensor) -> Tensor:
    if has_fused_kernel(x, weight):  # the counts then stay on the GPU
        return F.grouped_mm(x.contiguous(), weight.mT, offs=counts.cumsum(0, dtype=torch.int32))
    out, sizes = x.new_empty(len(x), weight.shape[1]), counts.tolist()
    for group, (its_out, rows) in enumerate(zip(out.split(sizes), x.split(sizes), strict=True)):
        if sizes[group]:
            linear_into(its_out, rows, weight[group])
    return out


def _outer(upstream: Tensor, x: Tensor, counts: Tensor) -> Tensor:
    """upstream^T x in each group, which is the gradient of the weight."""
    out = x.new_empty(len(counts), upstream.shape[1], x.shape[1])
    if has_fused_kernel(x, out):
        out = F.grouped_mm(upstream.contiguous().T, x.contiguous(), offs=counts.cumsum(0, dtype=torch.int32))
        return out.masked_fill_((counts == 0)[:, None, None], 0)
    sizes = counts.tolist()
    for matrix, its_upstream, rows in zip(out, upstream.split(sizes), x.split(sizes), strict=True):
        linear_into(matrix, its_upstream.T, rows.T)  # zeros, for a group with no rows
    return out


def _keep(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, counts: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight, counts)
        return _product(x, weight, counts)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, counts = ctx.saved_tensors
        of_x = grouped_linear(upstream, weight.mT, counts) if ctx.needs_input_grad[0] else None
        if not ctx.needs_input_grad[1]:
            return of_x, None, None
        if torch.is_grad_enabled():  # a second derivative may follow
            pairs = zip(upstream.split(sizes := counts.tolist()), x.split(sizes), strict=True)
            return of_x, torch.stack([its_upstream.T @ rows for its_upstream, rows in pairs]), None
        return of_x, _outer(upstream, x, counts), None


def _opaque_backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
    x, weight, counts = ctx.saved_tensors
    return _opaque_product(upstream, weight.mT, counts), _opaque_outer(upstream, x, counts), None


# As operators whose shapes do not depend on the counts, so that torch.compile and the meta device can follow them.
_opaque_product = torch.library.custom_op("plugformer::grouped_product", _product, mutates_args=())
_opaque_product.register_fake(lambda x, weight, counts: x.new_empty(x.shape[0], weight.shape[1]))
_opaque_product.register_autograd(_opaque_backward, setup_context=_keep)
_opaque_outer = torch.library.custom_op("plugformer::grouped_outer", _outer, mutates_args=())
_opaque_outer.register_fake(lambda upstream, x, counts: x.new_empty(counts.shape[0], upstream.shape[1], x.shape[1]))
