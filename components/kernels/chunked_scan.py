"""A linear recurrence in chunks: matrix products within each, and a short loop that carries the state between them.

This is the chunked form of Mamba-2 (Dao and Gu 2024) and of Gated DeltaNet (Yang et al. 2025).
"""

import math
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
    size, groups = min(CPU_CHUNK if state.is_cpu else GPU_CHUNK, length), r.key.shape[1]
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
    tensors = [in_chunks(x) for x in tensors + ([] if r.beta is None else [r.beta[..., None]])]
    slabs = [tensors]
    if state.is_cpu and not torch.compiler.is_compiling():
        together = max(1, CPU_SLAB // (batch * heads * size))
        slabs = [list(slab) for slab in zip(*(x.split(together, 1) for x in tensors), strict=True)]
    state, outputs = state.unflatten(1, (groups, -1)), []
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
    to_end, whole = between[..., -1:, :].mT, from_start[..., -1:, :]
    writing, scores = (key * to_end).mT, (query @ key.mT) * between
    if beta is None:
        (before, state), updates = carry(whole, writing @ value, state), value
    else:
        # Each write corrects for those before it in the chunk, which makes a triangular system. The decays can be
        # applied after solving it, since they only scale its rows and columns.
        inverse = torch.linalg.solve_triangular((key * beta) @ key.mT, lower - below, upper=False, unitriangular=True)
        before, state, updates = carry_delta(
            whole, key * from_start, value, inverse * between * beta.mT, writing, state
        )
    return torch.addcmul(scores @ updates, query @ before, from_start), state


def _decay(logarithm: Tensor, floor: float) -> Tensor:
    return F.threshold(logarithm, floor, -math.inf).exp()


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
