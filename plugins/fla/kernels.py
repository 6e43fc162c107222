"""Calling flash-linear-attention's kernels, with or without torch.compile.

The library keeps the compiler out of its functions, which would break the graph. So under torch.compile each pass is a
custom operator. Tensors are laid out as the library wants them: [batch, length, heads, width], and the state
[batch, heads, key width, value width].
"""

import warnings
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from plugformer.registry.errors import BackendError, PluginWarning


@cache
def library() -> Any:
    """`fla.ops`, or None. It is imported when a GPU first needs it, since that takes seconds."""
    if find_spec("fla") is None:
        return None
    try:
        return import_module("fla.ops")
    except Exception as error:  # Triton raises all sorts
        warnings.warn(f"flash-linear-attention is left unused, since it failed to load: {error!r}", PluginWarning, 2)
        return None


def scan(inputs: list[Tensor]) -> tuple[Tensor, Tensor]:
    """The outputs and the last state, from the query, key, value, log decay, first state, and beta or p and r."""
    inputs = [tensor.contiguous() for tensor in inputs]
    out, state = _forward_op(inputs) if torch.compiler.is_compiling() else _forward(inputs)
    if not torch.compiler.is_compiling() and out.grad_fn is not None:
        out.grad_fn.register_prehook(_refuse_second_derivatives)
    return out, state


def _forward(inputs: list[Tensor]) -> tuple[Tensor, Tensor]:
    query, key, value, log_decay, first_state, *more = inputs
    ops, gates = library(), [log_decay, *more]
    if len(more) == 2:
        p, r = more
        kernel, gates = ops.chunk_dplr_delta_rule, [r, p, log_decay]
    elif log_decay.ndim == 4:
        kernel = ops.chunk_kda if more else ops.chunk_gla
    else:
        kernel = ops.chunk_gated_delta_rule if more else ops.chunk_simple_gla
    out, state = kernel(query, key, value, *gates, scale=1.0, initial_state=first_state, output_final_state=True)
    return out, state


def _backward(inputs: list[Tensor], grad_out: Tensor, grad_state: Tensor) -> list[Tensor]:
    """The library's backward kernels are public only through autograd, so this runs the forward pass again."""
    with torch.enable_grad():
        leaves = [tensor.detach().requires_grad_() for tensor in inputs]
        gradients = torch.autograd.grad(_forward(leaves), leaves, (grad_out, grad_state))
    return [gradient.contiguous() for gradient in gradients]


def _refuse_second_derivatives(gradients: tuple[Tensor, ...]) -> None:
    """Autograd would take the kernels' gradients for constants, and give a wrong Hessian without a word."""
    if torch.is_grad_enabled():
        raise BackendError("kernel=fla has no second derivatives (create_graph=True). Set attention.kernel=chunked.")


def _fake_forward(inputs: list[Tensor]) -> tuple[Tensor, Tensor]:
    _, _, value, _, state, *_ = inputs
    return value.new_empty(value.shape), state.new_empty(state.shape)


_backward_op = torch.library.custom_op("plugformer::fla_scan_backward", _backward, mutates_args=())
_backward_op.register_fake(lambda inputs, grad_out, grad_state: [tensor.new_empty(tensor.shape) for tensor in inputs])
_forward_op = torch.library.custom_op("plugformer::fla_scan", _forward, mutates_args=())
_forward_op.register_fake(_fake_forward)
_forward_op.register_autograd(
    lambda ctx, grad_out, grad_state: _backward_op(list(ctx.saved_tensors), grad_out, grad_state),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs[0]),
)
