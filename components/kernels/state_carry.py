"""The one sequential step of a chunked scan: S = A S + B, from each chunk to the next."""

from typing import Any

import torch
from torch import Tensor


def carry(transitions: Tensor, additions: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """The state before each chunk, and after the last. Chunks are the first axis, and each A is a matrix or 1 x 1."""
    result: tuple[Tensor, Tensor] = (_opaque if torch.compiler.is_compiling() else _loop)(transitions, additions, state)
    return result


def _loop(transitions: Tensor, additions: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    before = []
    for transition, addition in zip(transitions.unbind(), additions.unbind(), strict=True):
        before.append(state)
        state = addition + (transition * state if transition.shape[-1] == 1 else transition @ state)
    return torch.stack(before), state


def _contiguous_loop(transitions: Tensor, additions: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    before, last = _loop(transitions, additions, state)
    return before.contiguous(), last.contiguous()


def _blank(transitions: Tensor, additions: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    return additions.new_empty(additions.shape), state.new_empty(state.shape)


def _keep(ctx: Any, inputs: tuple[Tensor, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(inputs[0], output[0])


def _backward(ctx: Any, of_before: Tensor, of_last: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients follow the same recurrence, from the last chunk to the first."""
    transitions, before = ctx.saved_tensors
    of_after, of_first = _opaque(transitions.mT.flip(0), of_before.flip(0), of_last)
    of_after = of_after.flip(0)
    if transitions.shape[-1] == 1:
        return (of_after * before).sum((-2, -1), keepdim=True), of_after, of_first
    return of_after @ before.mT, of_after, of_first


# As one operator, so that torch.compile neither unrolls the loop nor compiles again for each number of chunks.
_opaque = torch.library.custom_op("plugformer::carry", _contiguous_loop, mutates_args=())
_opaque.register_fake(_blank)
_opaque.register_autograd(_backward, setup_context=_keep)
