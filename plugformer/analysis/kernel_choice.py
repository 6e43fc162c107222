"""Which kernel each layer would train with, and why not the others."""

from collections.abc import Container
from contextlib import suppress
from dataclasses import replace
from functools import partial

import torch

from plugformer.analysis.chosen_keys import Limits, chosen_keys
from plugformer.analysis.tracing import RecordingBackend, run_until_error
from plugformer.components.architectures import Model
from plugformer.components.backends.auto import Auto
from plugformer.components.inputs import Inputs
from plugformer.components.model.forward_pass import EncoderOutput, Record
from plugformer.components.model.layer_context import DENSE_SCORES
from plugformer.components.model.wiring import Wiring
from plugformer.components.seeds import stream
from plugformer.composition.builder import assemble, outline
from plugformer.composition.initialisation import initialise
from plugformer.composition.part_factory import plain_backends
from plugformer.composition.spec import Tree
from plugformer.registry.catalog import Registry
from plugformer.registry.contracts.backend import Backend, Request, refusal
from plugformer.registry.contracts.sight import Sequences, Sight, Span

TRACED_LENGTH = 2
LARGEST_BUILT = 200_000_000
"""The most parameters that are allocated in order to trace a layer that reads its tensors' values."""
UNKNOWN = "unknown without real values"
NO_KERNEL: Tree = {"backend": None, "kernel": UNKNOWN, "others": {}}


def explain_kernels(
    model: Model, registry: Registry, device: torch.device, dtype: torch.dtype, length: int, given: Container[str] = ()
) -> Tree:
    """By attention path, for a training pass over `length` tokens.

    `given` names the model's arguments in that pass, of which those such as `mask` and `documents` bear on the kernel.
    """
    traced, stopped = _trace_requests(outline(model.spec, registry))
    if stopped and sum(parameter.numel() for parameter in model.parameters()) <= LARGEST_BUILT:
        traced, stopped = _trace_requests(initialise(assemble(model.spec, registry), registry, 0))
    source = _span(length, given, "source_")
    backends = plain_backends(registry)
    found: Tree = {}
    for stack in model.all_stacks:
        span = _span(stack.usual_length(length), given, "" if stack in model.stacks[-1].with_inner() else "source_")
        limits = chosen_keys(stack, model.spec.dim, span.length)
        for wiring in stack.wirings:
            sights = {"attention": wiring.sight(span, span, 0, True), "cross_attention": Sight(span, source)}
            for slot, sight in sights.items():
                path, attention = f"{wiring.path}.{slot}", getattr(wiring, slot)
                if (asked := traced.get(path)) is not None:
                    request = replace(asked, sight=sight, device=device, dtype=dtype)
                    level = f"attend with {' and '.join(request.extras)}" if request.extras else "attend"
                    whole = _with_whole_choice(request, limits.get(wiring.index, []))
                    found[path] = {"level": level, **(_explain(wiring, backends, whole) if whole else NO_KERNEL)}
                elif path in traced:
                    found[path] = {"level": "scores", "backend": None, "kernel": DENSE_SCORES, "others": {}}
                elif wiring.path in stopped and attention is not None and attention.heads is not None:
                    found[path] = {"level": UNKNOWN, **NO_KERNEL}
    return found


def _span(length: int, given: Container[str], prefix: str) -> Span:
    order = torch.arange(length, device="meta")[None]
    extras = {"mask": order.bool(), "documents": order, "global_mask": order.bool()}
    mask, documents, marks = (tensor if prefix + name in given else None for name, tensor in extras.items())
    one_row = Sequences(order.new_empty(2), length)  # the trainer has each batch on the host, and so its sequences
    return Span(order, order, mask, documents, marks, None if mask is None and documents is None else one_row)


def _with_whole_choice(request: Request, limits: Limits) -> Request | None:
    """The request with a choice of keys as large as at its length, or None if that could not be traced."""
    if (chosen := request.chosen) is None:
        return request
    if not any(limits):
        return None
    length, k = request.sight.queries.length, max(filter(None, limits)) // chosen.size
    blocks = torch.empty(*chosen.blocks.shape[:2], length, k, dtype=torch.long, device="meta")
    whole = replace(chosen, blocks=blocks, of_keys=blocks.new_empty(1, length), count=-(-length // chosen.size))
    return replace(request, chosen=whole)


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


def _trace_requests(model: Model) -> tuple[dict[str, Request | None], set[str]]:
    """What each attention asks of its backend in training, by its path, or None if it calls `scores`.

    The second result has the paths of the layers that stopped early, as one does that reads a value on the meta device.
    `model` is unusable afterwards.
    """
    backend, record = RecordingBackend(), Record()
    unfinished = {wiring.path for stack in model.all_stacks for wiring in stack.wirings}
    tokens = torch.zeros(1, TRACED_LENGTH, dtype=torch.long, device=model.device)
    x = torch.ones(1, TRACED_LENGTH, model.spec.dim, device=model.device)
    for stack in model.train().all_stacks:
        stack.visits = [replace(wiring, backend=backend) for wiring in stack.visits]
        for layer in stack.layers:
            layer.forward = partial(run_until_error, layer.forward, unfinished)
    for role, stack in zip(model.roles, model.stacks, strict=True):
        source = EncoderOutput(x, Span(tokens, tokens), tokens) if role.cross else None
        with suppress(Exception), torch.enable_grad(), stream("trace"):
            stack(x, Inputs(tokens=tokens), record, None, source)
    requests = {DENSE_SCORES: None, **{str(index): request for index, request in enumerate(backend.requests)}}
    return {path: requests[name] for path, name in record.kernels.items() if name in requests}, unfinished
