"""The sequential part of a chunked scan, which carries the state S from each chunk to the next.

Each tensor but S has the chunks as its first axis. Under torch.compile each loop is one operator with a backward pass
of its own, so that it is neither unrolled nor compiled again for each number of chunks.
"""

from typing import Any

import torch
from torch import Tensor

from plugformer.components.torch_internals import transformed


def carry(decay: Tensor, added: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """S = decay S + added. Returns S before each chunk, and after the last."""
    result: tuple[Tensor, Tensor] = (_opaque if torch.compiler.is_compiling() else _loop)(decay, added, state)
    return result


def carry_delta(
    decay: Tensor, reading: Tensor, value: Tensor, mixing: Tensor, writing: Tensor, state: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """u = mixing (value - reading S), then S = decay S + writing u. Returns each u too, last."""
    loop = _opaque_delta if torch.compiler.is_compiling() else _delta_loop if transformed() else DeltaLoop.apply
    result: tuple[Tensor, Tensor, Tensor] = loop(decay, reading, value, mixing, writing, state)
    return result


def _loop(decay: Tensor, added: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    before = []
    for its_decay, its_added in zip(decay.unbind(), added.unbind(), strict=True):
        before.append(state)
        state = torch.addcmul(its_added, its_decay, state)
    return torch.stack(before).contiguous(), state.contiguous()


def _backward(ctx: Any, of_before: Tensor, of_last: Tensor) -> tuple[Tensor, ...]:
    """The gradients follow the same recurrence, from the last chunk to the first."""
    decay, _, _, before, _ = ctx.saved_tensors
    of_after, of_first = _opaque(decay.flip(0), of_before.flip(0), of_last)
    of_after = of_after.flip(0)
    return (of_after * before).sum((-2, -1), keepdim=True), of_after, of_first


def _delta_loop(
    decay: Tensor, reading: Tensor, value: Tensor, mixing: Tensor, writing: Tensor, state: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    before, updates = [], []
    chunks = (x.flatten(1, -3).unbind() for x in (decay, reading, value, mixing, writing))
    shape, state = state.shape, state.contiguous().flatten(0, -3)
    for its_decay, its_reading, its_value, its_mixing, its_writing in zip(*chunks, strict=True):
        before.append(state)
        updates.append(its_mixing.bmm(its_value.baddbmm(its_reading, state, alpha=-1)))
        state = (its_decay * state).baddbmm(its_writing, updates[-1])
    return torch.stack(before).view(-1, *shape), state.view(shape), torch.stack(updates).view(value.shape)


def _delta_backward(ctx: Any, of_before: Tensor, of_last: Tensor, of_updates: Tensor) -> tuple[Tensor, ...]:
    """Only what must be sequential is in the loop. The rest goes in products over all the chunks."""
    decay, reading, value, mixing, writing, _, before, _, updates = ctx.saved_tensors
    reverse = _reverse_loop if getattr(ctx, "eager", False) else _opaque_reverse
    of_after, of_updates, of_value, of_first = reverse(decay, reading, mixing, writing, of_before, of_updates, of_last)
    of_decay = (of_after * before).sum((-2, -1), keepdim=True)
    of_mixing = of_updates @ (value - reading @ before).mT
    return of_decay, -of_value @ before.mT, of_value, of_mixing, (updates @ of_after.mT).mT, of_first


def _reverse_loop(
    decay: Tensor,
    reading: Tensor,
    mixing: Tensor,
    writing: Tensor,
    of_before: Tensor,
    of_updates: Tensor,
    of_last: Tensor,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The whole gradients of S after each chunk, of each u, of each value, and of the first S."""
    steps, of_state = [], of_last.contiguous().flatten(0, -3)
    chunks = (
        x.flatten(1, -3).unbind()[::-1] for x in (decay, reading.mT, mixing.mT, writing.mT, of_before, of_updates)
    )
    for its_decay, unreading, unmixing, unwriting, of_its_before, of_update in zip(*chunks, strict=True):
        of_update = of_update.baddbmm(unwriting, of_state)
        steps.append((of_state, of_update, of_value := unmixing.bmm(of_update)))
        of_state = torch.addcmul(of_its_before, its_decay, of_state).baddbmm(unreading, of_value, alpha=-1)
    of_after, of_all, of_values = (torch.stack(each[::-1]) for each in zip(*steps, strict=True))
    shape = of_updates.shape
    return (
        of_after.view(of_before.shape),
        of_all.view(shape),
        of_values.view(shape),
        of_state.contiguous().view(of_last.shape),
    )


class DeltaLoop(torch.autograd.Function):
    """The same two passes outside the compiler. Autograd would take three times as many steps for each chunk."""

    @staticmethod
    def forward(ctx: Any, *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.eager, outputs = True, _delta_loop(*inputs)
        _keep(ctx, inputs, outputs)
        return outputs

    backward = staticmethod(_delta_backward)


def _keep(ctx: Any, inputs: tuple[Tensor, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs, *output)


def _like(*tensors: Tensor) -> tuple[Tensor, ...]:
    return tuple(tensor.new_empty(tensor.shape) for tensor in tensors)


def _blank_delta(
    decay: Tensor, reading: Tensor, value: Tensor, mixing: Tensor, writing: Tensor, state: Tensor
) -> tuple[Tensor, ...]:
    return state.new_empty(decay.shape[0], *state.shape), *_like(state, value)


_opaque = torch.library.custom_op("plugformer::carry", _loop, mutates_args=())
_opaque.register_fake(lambda decay, added, state: _like(added, state))
_opaque.register_autograd(_backward, setup_context=_keep)
_opaque_delta = torch.library.custom_op("plugformer::carry_delta", _delta_loop, mutates_args=())
_opaque_delta.register_fake(_blank_delta)
_opaque_delta.register_autograd(_delta_backward, setup_context=_keep)
_opaque_reverse = torch.library.custom_op("plugformer::carry_delta_backward", _reverse_loop, mutates_args=())
_opaque_reverse.register_fake(lambda *inputs: _like(inputs[4], inputs[5], inputs[5], inputs[6]))
