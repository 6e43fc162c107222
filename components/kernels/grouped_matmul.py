"""Grouped matmul (grouped GEMM) for MoE: x W^T for rows sorted into groups, each with its own matrix."""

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
            out: Tensor = _matmul_op(x, weight, counts)
        elif transformed():
            out = torch.cat([F.linear(*pair) for pair in zip(x.split(counts.tolist()), weight, strict=True)])
        else:
            out = GroupedMatmul.apply(x, weight, counts)  # type: ignore[no-untyped-call]
    return out


def has_fused_kernel(x: Tensor, weight: Tensor) -> bool:
    """`F.grouped_mm` needs bfloat16, a card from Ampere on, and rows of whole multiples of 16 bytes."""
    aligned = weight.shape[1] % 8 == 0 and weight.shape[2] % 8 == 0
    return x.is_cuda and x.dtype == torch.bfloat16 and aligned and torch.cuda.get_device_capability(x.device)[0] >= 8


def _matmul(x: Tensor, weight: Tensor, counts: Tensor) -> Tensor:
    if has_fused_kernel(x, weight):  # the counts then stay on the GPU
        return F.grouped_mm(x.contiguous(), weight.mT, offs=counts.cumsum(0, dtype=torch.int32))
    out = x.new_empty(len(x), weight.shape[1])
    sizes = counts.tolist()
    for group, (group_out, rows) in enumerate(zip(out.split(sizes), x.split(sizes), strict=True)):
        if sizes[group]:
            linear_into(group_out, rows, weight[group])
    return out


def _weight_gradient(grad_out: Tensor, x: Tensor, counts: Tensor) -> Tensor:
    """grad_out^T x in each group, which is the gradient of the weight."""
    out = x.new_empty(len(counts), grad_out.shape[1], x.shape[1])
    if has_fused_kernel(x, out):
        out = F.grouped_mm(grad_out.contiguous().T, x.contiguous(), offs=counts.cumsum(0, dtype=torch.int32))
        return out.masked_fill_((counts == 0)[:, None, None], 0)
    sizes = counts.tolist()
    for matrix, group_grad, rows in zip(out, grad_out.split(sizes), x.split(sizes), strict=True):
        linear_into(matrix, group_grad.T, rows.T)  # zeros, for a group with no rows
    return out


def _save_for_backward(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


class GroupedMatmul(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, counts: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight, counts)
        return _matmul(x, weight, counts)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, counts = ctx.saved_tensors
        grad_x = grouped_linear(grad_out, weight.mT, counts) if ctx.needs_input_grad[0] else None
        if not ctx.needs_input_grad[1]:
            return grad_x, None, None
        if torch.is_grad_enabled():  # a second derivative may follow
            sizes = counts.tolist()
            pairs = zip(grad_out.split(sizes), x.split(sizes), strict=True)
            return grad_x, torch.stack([group_grad.T @ rows for group_grad, rows in pairs]), None
        return grad_x, _weight_gradient(grad_out, x, counts), None


def _op_backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
    x, weight, counts = ctx.saved_tensors
    return _matmul_op(grad_out, weight.mT, counts), _weight_gradient_op(grad_out, x, counts), None


# As operators whose shapes do not depend on the counts, so that torch.compile and the meta device can follow them.
_matmul_op = torch.library.custom_op("plugformer::grouped_product", _matmul, mutates_args=())
_matmul_op.register_fake(lambda x, weight, counts: x.new_empty(x.shape[0], weight.shape[1]))
_matmul_op.register_autograd(_op_backward, setup_context=_save_for_backward)
_weight_gradient_op = torch.library.custom_op("plugformer::grouped_outer", _weight_gradient, mutates_args=())
_weight_gradient_op.register_fake(
    lambda grad_out, x, counts: x.new_empty(counts.shape[0], grad_out.shape[1], x.shape[1])
)
