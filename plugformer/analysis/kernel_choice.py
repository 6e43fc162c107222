"""Which kernel each layer would train with, and why not the others."""

from dataclasses import replace

import torch

from plugformer.analysis.tracing import trace
from plugformer.components.architectures import Model
from plugformer.components.backends.auto import Auto
from plugformer.components.model.layer_context import DENSE_SCORES
from plugformer.components.model.wiring import Wiring
from plugformer.composition.builder import outline, plain_backends
from plugformer.composition.spec import Tree
from plugformer.registry.catalog import Registry
from plugformer.registry.contracts.backend import Backend, Request, refusal
from plugformer.registry.contracts.sight import Sight, Span


def explain_kernels(model: Model, registry: Registry, device: torch.device, dtype: torch.dtype, length: int) -> Tree:
    """By attention path, for a training pass over `length` tokens with no padding."""
    order = torch.arange(length, device="meta")[None]
    span, backends = Span(order, order), plain_backends(registry)
    found: Tree = {}
    wirings = [wiring for stack in model.stacks for wiring in stack.wirings]
    plain = all(wiring.plain_attend and not wiring.modifiers for wiring in wirings)
    traced = {} if plain else trace(outline(model.spec, registry))
    for wiring in wirings:
        sights = {"attention": wiring.sight(span, span, 0, True), "cross_attention": Sight(span, span)}
        for (slot, sight), attention in zip(sights.items(), (wiring.attention, wiring.cross_attention), strict=True):
            path = f"{wiring.path}.{slot}"
            if path in traced and traced[path] is None:
                found[path] = {"level": "scores", "backend": None, "kernel": DENSE_SCORES, "others": {}}
            elif (asked := traced.get(path)) is not None:
                request = replace(asked, sight=sight, device=device, dtype=dtype)
                level = "attend" + f" with {' and '.join(request.extras)}" * bool(request.extras)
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
