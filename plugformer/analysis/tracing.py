"""Finding out what each attention asks of its backend, by running the layers on the meta device."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from plugformer.components.architectures import Model
from plugformer.components.inputs import Inputs
from plugformer.components.model.forward_pass import EncoderOutput, Record
from plugformer.components.model.layer_context import DENSE_SCORES
from plugformer.registry.contracts.backend import Backend, Kernel, Request
from plugformer.registry.contracts.sight import Span

LENGTH = 2


class Listener(Backend):
    """Notes each request, and gives results of the right shape."""

    opts_in = frozenset({"score_mod", "return_lse"})

    def __init__(self) -> None:
        self.requests: list[Request] = []

    def kernel_name(self, request: Request) -> str:
        self.requests.append(request)
        return str(len(self.requests) - 1)

    def plan(self, request: Request) -> Kernel:
        def attend(query: Tensor, key: Tensor, value: Tensor) -> Any:
            out = query.new_empty(*query.shape[:3], value.shape[3])
            return (out, out[..., 0].float()) if request.return_lse else out

        return attend


def trace(outline: Model) -> dict[str, Request | None]:
    """By attention path: its request in training, or None if it calls `scores`. `outline` is unusable afterwards.

    The meta device has no values, so a layer that reads any stops early, with whatever error.
    An attention that it did not reach is absent.
    """
    listener, record = Listener(), Record()
    tokens = torch.zeros(1, LENGTH, dtype=torch.long, device="meta")
    x = torch.empty(1, LENGTH, outline.spec.dim, device="meta")
    for role, stack in zip(outline.roles, outline.train().stacks, strict=True):
        stack.visits = [replace(wiring, backend=listener) for wiring in stack.visits]
        for layer in stack.layers:
            layer.forward = partial(_as_far_as_it_goes, layer.forward)
        source = EncoderOutput(x, Span(tokens, tokens), tokens) if role.cross else None
        with suppress(Exception), torch.enable_grad():
            stack(x, Inputs(tokens=tokens), record, None, source)
    requests = {DENSE_SCORES: None, **{str(index): request for index, request in enumerate(listener.requests)}}
    return {path: requests[name] for path, name in record.kernels.items() if name in requests}  # not the scans


def _as_far_as_it_goes(layer: Callable[..., Tensor], x: Tensor, context: Any) -> Tensor:
    with suppress(Exception):
        return layer(x, context)
    context.finish = lambda: None  # its modifiers may not have been reached
    return x
