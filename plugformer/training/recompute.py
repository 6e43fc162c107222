"""Activation checkpointing: keep each layer's input alone, and run the layer again in the backward pass."""

import copy
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from plugformer.components.architectures import Model
from plugformer.components.model.context import LayerContext, Record

Layer = Callable[[Tensor, LayerContext], Tensor]


def recompute_layers(model: Model) -> None:
    """The modules stay in place, so the weights keep their names."""
    for layer in (layer for stack in model.stacks for layer in stack.layers):
        layer.forward = partial(_checkpointed, layer.forward)


def _checkpointed(layer: Layer, x: Tensor, context: LayerContext) -> Tensor:
    if not torch.is_grad_enabled():
        return layer(x, context)
    records = [context.shared.record]  # only the first run reports, so that an auxiliary loss counts once

    def run(x: Tensor) -> Tensor:
        return layer(x, _apart(context, records.pop() if records else Record()))

    out: Tensor = checkpoint(run, x, use_reentrant=False)
    return out


def _apart(context: LayerContext, record: Record) -> LayerContext:
    """A context that shares no plan. A plan may hold part of the graph, which both runs must build alike."""
    own = copy.copy(context)
    own.shared = replace(context.shared, record=record, plans={})
    if isinstance(context.cross, LayerContext):
        own.cross = _apart(context.cross, record)
    return own
