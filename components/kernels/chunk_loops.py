"""The loops of the chunked scan, which carry the state S from chunk to chunk.

Each tensor but S has the chunks as its first axis, and a decay is one number or one for each row of S. Under
torch.compile each loop is a custom operator with its own backward pass, so that it is neither unrolled nor compiled
again for each number of chunks.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from plugformer.components.torch_internals import transformed


def carry(decay: Tensor, added: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """S = decay S + added. Returns S before each chunk, and after the last."""
    loop = _carry_op if torch.compiler.is_compiling() else _loop
    result: tuple[Tensor, Tensor] = loop(decay, added, state)
    return result


def carry_delta(
    decay: Tensor, reading: Tensor, value: Tensor, mixing: Tensor, writing: Tensor, state: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """u = mixing (value - reading S), then S = decay S + writing u. Returns each u too, last."""
    loop: Callable[..., Any]
    if torch.compiler.is_compiling():
        loop = _carry_delta_op
    elif transformed():
        loop = _delta_loop
    else:
        loop = DeltaLoop.apply
    result: tuple[Tensor, Tensor, Tensor] = loop(decay, reading, value, mixing, writing, state)
    return result


def _loop(decay: Tensor, added: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    before = []
    for chunk_decay, chunk_added in zip(decay.unbind(), added.unbind(), strict=True):
        before.append(state)
        state = torch.addcmul(chunk_added, chunk_decay, state)
    return torch.stack(before).contiguous(), state.contiguous()


def _backward(ctx: Any, grad_before: Tensor, grad_last: Tensor) -> tuple[Tensor, ...]:
    """The gradients follow the same recurrence, from the last chunk to the first."""
    decay, _, _, before, _ = ctx.saved_tensors
    grad_after, grad_first = _carry_op(decay.flip(0), grad_before.flip(0), grad_last)
    grad_after = grad_after.flip(0)
    return (grad_after * before).sum_to_size(decay.shape), grad_after, grad_first


def _delta_loop(
    decay: Tensor, reading: Tensor, value: Tensor, mixing: Tensor, writing: Tensor, state: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    before, updates = [], []
    chunks = (x.flatten(1, -3).unbind() for x in (decay, reading, value, mixing, writing))
    shape = state.shape
    state = state.contiguous().flatten(0, -3)
    for chunk_decay, chunk_reading, chunk_value, chunk_mixing, chunk_writing in zip(*chunks, strict=True):
        before.append(state)
        updates.append(chunk_mixing.bmm(chunk_value.baddbmm(chunk_reading, state, alpha=-1)))
        state = (chunk_decay * state).baddbmm(chunk_writing, updates[-1])
    return torch.stack(before).view(-1, *shape), state.view(shape), torch.stack(updates).view(value.shape)


def _delta_backward(ctx: Any, grad_before: Tensor, grad_last: Tensor, grad_updates: Tensor) -> tuple[Tensor, ...]:
    """Only what must be sequential is in the loop. The rest goes in matmuls over all the chunks."""
    decay, reading, value, mixing, writing, _, before, _, updates = ctx.saved_tensors
    reverse = _reverse_loop if getattr(ctx, "eager", False) else _carry_delta_backward_op
    grad_after, grad_updates, grad_value, grad_first = reverse(
        decay, reading, mixing, writing, grad_before, grad_updates, grad_last
    )
    grad_decay = (grad_after * before).sum_to_size(decay.shape)
    grad_mixing = grad_updates @ (value - reading @ before).mT
    return grad_decay, -grad_value @ before.mT, grad_value, grad_mixing, (updates @ grad_after.mT).mT, grad_first


def _reverse_loop(
    decay: Tensor,
    reading: Tensor,
    mixing: Tensor,
    writing: Tensor,
    grad_before: Tensor,
    grad_updates: Tensor,
    grad_last: Tensor,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The whole gradients of S after each chunk, of each u, of each value, and of the first S."""
    steps = []
    grad_state = grad_last.contiguous().flatten(0, -3)
    chunks = (
        x.flatten(1, -3).unbind()[::-1] for x in (decay, reading.mT, mixing.mT, writing.mT, grad_before, grad_updates)
    )
    for chunk_decay, reading_t, mixing_t, writing_t, chunk_grad_before, grad_update in zip(*chunks, strict=True):
        grad_update = grad_update.baddbmm(writing_t, grad_state)
        grad_value = mixing_t.bmm(grad_update)
        steps.append((grad_state, grad_update, grad_value))
        grad_state = torch.addcmul(chunk_grad_before, chunk_decay, grad_state).baddbmm(reading_t, grad_value, alpha=-1)
    grad_after, grad_all, grad_values = (torch.stack(each[::-1]) for each in zip(*steps, strict=True))
    shape = grad_updates.shape
    return (
        grad_after.view(grad_before.shape),
        grad_all.view(shape),
        grad_values.view(shape),
        grad_state.contiguous().view(grad_last.shape),
    )


class DeltaLoop(torch.autograd.Function):
    """The same two passes outside the compiler. Autograd would take three times as many steps for each chunk."""

    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.eager = True
        outputs = _delta_loop(*inputs)
        _save_for_backward(ctx, inputs, outputs)
        return outputs

    backward = staticmethod(_delta_backward)


def _save_for_backward(ctx: Any, inputs: tuple[Tensor, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs, *output)


def _empty_like(*tensors: Tensor) -> tuple[Tensor, ...]:
    return tuple(tensor.new_empty(tensor.shape) for tensor in tensors)


def _fake_delta(
    decay: Tensor, reading: Tensor, value: Tensor, mixing: Tensor, writing: Tensor, state: Tensor
) -> tuple[Tensor, ...]:
    return state.new_empty(decay.shape[0], *state.shape), *_empty_like(state, value)


_carry_op = torch.library.custom_op("plugformer::carry", _loop, mutates_args=())
_carry_op.register_fake(lambda decay, added, state: _empty_like(added, state))
_carry_op.register_autograd(_backward, setup_context=_save_for_backward)
_carry_delta_op = torch.library.custom_op("plugformer::carry_delta", _delta_loop, mutates_args=())
_carry_delta_op.register_fake(_fake_delta)
_carry_delta_op.register_autograd(_delta_backward, setup_context=_save_for_backward)
_carry_delta_backward_op = torch.library.custom_op("plugformer::carry_delta_backward", _reverse_loop, mutates_args=())
_carry_delta_backward_op.register_fake(lambda *inputs: _empty_like(inputs[4], inputs[5], inputs[5], inputs[6]))
