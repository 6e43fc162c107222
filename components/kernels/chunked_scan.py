"""The chunkwise parallel scan: matmuls within each chunk, and a short loop that carries the state S between them.

This is the chunked form of Mamba-2 (SSD, Dao and Gu 2024) and of Gated DeltaNet (Yang et al. 2025).

In the loops, each tensor but S has the chunks as its first axis. Under torch.compile each loop is a custom operator
with its own backward pass, so that it is neither unrolled nor compiled again for each number of chunks.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from plugformer.components.torch_internals import transformed
from plugformer.registry.contracts.scan import Recurrence

CPU_CHUNK, GPU_CHUNK = 32, 64
"""A longer chunk takes more arithmetic, and fewer steps of the loop."""
CPU_SLAB = 1 << 13
"""A CPU takes as many chunks at once as have this many tokens over all heads, so that they stay in its cache."""


def chunked_scan(recurrence: Recurrence) -> tuple[Tensor, Tensor]:
    r, state = recurrence, recurrence.state
    batch, heads, length = r.log_decay.shape
    size = min(CPU_CHUNK if state.is_cpu else GPU_CHUNK, length)
    groups = r.key.shape[1]
    count = (length + size - 1) // size

    def in_chunks(x: Tensor) -> Tensor:
        """[batch, heads, length, width] to [batch, chunks, size, key heads, heads in each, width].

        Projections give tokens before heads, so in this order neither they nor their gradients are copied whole.
        """
        x = x.transpose(1, 2).to(state.dtype)
        x = x if count * size == length else F.pad(x, (0, 0, 0, 0, 0, count * size - length))
        return torch.unflatten(x.unflatten(2, (groups, -1)), 1, (count, size))

    # Below this a decay counts as zero. It is far under rounding, and spares the processor subnormal numbers.
    floor = 2 * math.log(torch.finfo(state.dtype).eps)
    tensors = [r.query, r.key, r.value, r.log_decay.clamp(min=2 * floor)[..., None]]
    if r.beta is not None:
        tensors.append(r.beta[..., None])
    tensors = [in_chunks(x) for x in tensors]
    slabs = [tensors]
    if state.is_cpu and not torch.compiler.is_compiling():
        together = max(1, CPU_SLAB // (batch * heads * size))
        slabs = [list(slab) for slab in zip(*(x.split(together, 1) for x in tensors), strict=True)]
    state = state.unflatten(1, (groups, -1))
    outputs = []
    for slab in slabs:
        out, state = _chunks(state, floor, *(x.permute(1, 0, 3, 4, 2, 5).contiguous() for x in slab))
        outputs.append(out.permute(1, 0, 4, 2, 3, 5))
    out = torch.cat(outputs, 1).flatten(3, 4).flatten(1, 2)
    return (out if count * size == length else out[:, :length]).transpose(1, 2), state.flatten(1, 2)


def _chunks(
    state: Tensor,
    floor: float,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    beta: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The outputs, and the state after them, from [chunks, batch, key heads, heads in each, size, width]."""
    ones = query.new_ones(query.shape[-2], query.shape[-2])
    lower, below = ones.tril(), ones.tril(-1)
    # Each span is summed by itself. A difference of two running sums would lose its digits after a strong decay.
    between = _decay(lower @ (log_decay * below), floor) * lower
    from_start = _decay(log_decay.cumsum(-2), floor)
    to_end = between[..., -1:, :].mT
    chunk_decay = from_start[..., -1:, :]
    writing = (key * to_end).mT
    scores = (query @ key.mT) * between
    if beta is None:
        before, state = carry(chunk_decay, writing @ value, state)
        updates = value
    else:
        # Each write corrects for those before it in the chunk, which makes a triangular system. The decays can be
        # applied after solving it, since they only scale its rows and columns.
        inverse = torch.linalg.solve_triangular((key * beta) @ key.mT, lower - below, upper=False, unitriangular=True)
        before, state, updates = carry_delta(
            chunk_decay, key * from_start, value, inverse * between * beta.mT, writing, state
        )
    return torch.addcmul(scores @ updates, query @ before, from_start), state


def _decay(logarithm: Tensor, floor: float) -> Tensor:
    return F.threshold(logarithm, floor, -math.inf).exp()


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
    return (grad_after * before).sum((-2, -1), keepdim=True), grad_after, grad_first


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
    grad_decay = (grad_after * before).sum((-2, -1), keepdim=True)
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
