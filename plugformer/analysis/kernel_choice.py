"""Which kernel each layer would train with, and why not the others."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from plugformer.components.architectures import Model
from plugformer.components.backends.auto import Auto
from plugformer.components.inputs import Inputs
from plugformer.components.model.forward_pass import EncoderOutput, Record
from plugformer.components.model.layer_context import DENSE_SCORES
from plugformer.components.model.wiring import Wiring
from plugformer.composition.builder import outline, plain_backends
from plugformer.composition.spec import Tree
from plugformer.registry.catalog import Registry
from plugformer.registry.contracts.backend import Backend, Kernel, Request, refusal
from plugformer.registry.contracts.sight import Sight, Span

TRACED_LENGTH = 2


def explain_kernels(model: Model, registry: Registry, device: torch.device, dtype: torch.dtype, length: int) -> Tree:
    """By attention path, for a training pass over `length` tokens with no padding."""
    order = torch.arange(length, device="meta")[None]
    span, backends = Span(order, order), plain_backends(registry)
    found: Tree = {}
    wirings = [wiring for stack in model.stacks for wiring in stack.wirings]
    plain = all(wiring.plain_attend and not wiring.modifiers for wiring in wirings)
    traced = {} if plain else _trace_requests(outline(model.spec, registry))
    for wiring in wirings:
        sights = {"attention": wiring.sight(span, span, 0, True), "cross_attention": Sight(span, span)}
        for (slot, sight), attention in zip(sights.items(), (wiring.attention, wiring.cross_attention), strict=True):
            path = f"{wiring.path}.{slot}"
            if path in traced and traced[path] is None:
                found[path] = {"level": "scores", "backend": None, "kernel": DENSE_SCORES, "others": {}}
            elif (asked := traced.get(path)) is not None:
                request = replace(asked, sight=sight, device=device, dtype=dtype)
                level = f"attend with {' and '.join(request.extras)}" if request.extras else "attend"
                found[path] = {"level": level, **_explain(wiring, backends, request)}
            elif attention is not None and attention.heads is not None:
                dropout = rate if isinstance(rate := getattr(attention, "dropout", 0.0), float) else 0.0
                request = Request(
                    sight=sight,
                    batch=1,
                    heads=attention.heads,
                    scale=1.0,
                    device=device,
                    dtype=dtype,
                    dropout=dropout,
                    gradients=True,
                )
                level = "attend" if wiring.plain_attend and not wiring.modifiers else "unknown without real values"
                found[path] = {"level": level, **_explain(wiring, backends, request)}
    return found


def _explain(wiring: Wiring, backends: dict[str, Backend], request: Request) -> Tree:
    backend, name = wiring.backend, wiring.backend_name
    if (reason := refusal(backend, request)) is not None:
        return {"backend": name, "kernel": f"refused: {reason}", "others": {}}
    chosen = backend.choose(request) if isinstance(backend, Auto) else name
    others = {}
    for other_name, other in backends.items():
        if other_name != chosen:
            passed_over = "ranked lower here" if chosen != name else f"backend={name} was asked for"
            others[other_name] = refusal(other, request) or passed_over
    return {"backend": chosen, "kernel": backend.kernel_name(request), "others": others}


class _RecordingBackend(Backend):
    """Records each request, and gives results of the right shape."""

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


def _trace_requests(outline: Model) -> dict[str, Request | None]:
    """What each attention asks of its backend in training, by its path, or None if it calls `scores`.

    The layers are run on the meta device, and `outline` is unusable afterwards.
    That device has no values, so a layer that reads any stops early. An attention that was not reached is absent.
    """
    backend, record = _RecordingBackend(), Record()
    tokens = torch.zeros(1, TRACED_LENGTH, dtype=torch.long, device="meta")
    x = torch.empty(1, TRACED_LENGTH, outline.spec.dim, device="meta")
    for role, stack in zip(outline.roles, outline.train().stacks, strict=True):
        stack.visits = [replace(wiring, backend=backend) for wiring in stack.visits]
        for layer in stack.layers:
            layer.forward = partial(_run_until_error, layer.forward)
        source = EncoderOutput(x, Span(tokens, tokens), tokens) if role.cross else None
        with suppress(Exception), torch.enable_grad():
            stack(x, Inputs(tokens=tokens), record, None, source)
    requests = {DENSE_SCORES: None, **{str(index): request for index, request in enumerate(backend.requests)}}
    return {path: requests[name] for path, name in record.kernels.items() if name in requests}  # not the scans


def _run_until_error(layer: Callable[..., Tensor], x: Tensor, context: Any) -> Tensor:
    with suppress(Exception):
        return layer(x, context)
    context.finish = lambda: None  # its modifiers may not have been reached
    return x
