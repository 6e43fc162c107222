"""Which kernel each layer would train with, and why not the others."""

import torch

from plugformer.components.architectures import Model
from plugformer.components.backends.auto import Auto
from plugformer.components.model.wiring import Wiring
from plugformer.composition.builder import plain_backends
from plugformer.composition.spec import Tree
from plugformer.registry.catalog import Registry
from plugformer.registry.contracts.backend import Backend, Request
from plugformer.registry.contracts.sight import Sight, Span


def explain_kernels(model: Model, registry: Registry, device: torch.device, dtype: torch.dtype, length: int) -> Tree:
    """By attention path, for a training pass over `length` tokens with no padding."""
    order = torch.arange(length, device="meta")[None]
    span, backends, found = Span(order, order), plain_backends(registry), {}
    for wiring in (wiring for stack in model.stacks for wiring in stack.wirings):
        sights = {"attention": wiring.sight(span, span, 0, True), "cross_attention": Sight(span, span)}
        for slot, sight in sights.items():
            attention = getattr(wiring, slot)
            if attention is not None and attention.heads is not None:
                dropout = rate if isinstance(rate := getattr(attention, "dropout", 0.0), float) else 0.0
                request = Request(sight, 1, attention.heads, 1.0, device, dtype, dropout, True)
                found[f"{wiring.path}.{slot}"] = _explain(wiring, backends, request)
    return found


def _explain(wiring: Wiring, backends: dict[str, Backend], request: Request) -> Tree:
    backend, name = wiring.backend, wiring.backend_name
    if (reason := backend.declines(request)) is not None:
        return {"backend": name, "kernel": f"refused: {reason}", "others": {}}
    chosen = backend.choose(request) if isinstance(backend, Auto) else name
    others = {}
    for other_name, other in backends.items():
        if other_name != chosen:
            passed_over = "ranked lower here" if chosen != name else f"backend={name} was asked for"
            others[other_name] = other.declines(request) or passed_over
    return {"backend": chosen, "kernel": backend.kernel_name(request), "others": others}
