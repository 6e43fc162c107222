"""What a model costs, worked out without its weights."""

from dataclasses import dataclass

import torch
from torch import nn

from plugformer.components.architectures import Model
from plugformer.components.cache.layouts import Ring
from plugformer.components.model.wiring import Wiring
from plugformer.registry.contracts.sight import Sight, Span

SAMPLED_QUERIES = 512


@dataclass(frozen=True)
class Costs:
    parameters: int
    flops_per_token: int
    """Forward pass, averaged over a sequence; an encoder-decoder counts one source token with each target token."""
    cache_bytes_per_token: int
    """What each new token adds, until windows are full."""
    cache_bytes: int
    """For one whole sequence: windows, recurrent state and the source's keys and values included."""


def count_parameters(model: nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


def costs(model: Model, length: int, dtype: torch.dtype = torch.float32) -> Costs:
    flops = float(weight_flops(model))
    visible: dict[tuple[int, bool], float] = {}
    for wiring in (wiring for stack in model.stacks for wiring in stack.wirings):
        alike = (id(wiring.pattern), wiring.causal)
        if alike not in visible:
            visible[alike] = _mean_visible(wiring, length)
        for attention, keys in ((wiring.attention, visible[alike]), (wiring.cross_attention, length)):
            if attention is not None and (heads := attention.heads) is not None:
                flops += 2 * heads.query * (heads.key_width + heads.value_width) * keys
    per_token = total = 0
    for wiring in model.stacks[-1].wirings if model.causal else ():
        width, reach = _numbers(wiring.attention.history()), wiring.ring(length)
        per_token += width
        total += width * (length if reach is None else Ring.size(reach)) + _numbers(wiring.attention.state())
        total += 0 if wiring.cross_attention is None else _numbers(wiring.cross_attention.history()) * length
    return Costs(count_parameters(model), round(flops), per_token * dtype.itemsize, total * dtype.itemsize)


def weight_flops(module: nn.Module) -> int:
    """Two per matrix weight that is not a lookup, plus a module's own `extra_flops` (negative for idle experts)."""
    matrices = () if isinstance(module, nn.Embedding) else module.parameters(recurse=False)
    own = sum(2 * matrix.numel() for matrix in matrices if matrix.ndim > 1) + int(getattr(module, "extra_flops", 0))
    return own + sum(map(weight_flops, module.children()))


def _numbers(shapes: dict[str, tuple[int, ...]]) -> int:
    return sum(torch.Size(shape).numel() for shape in shapes.values())


def _mean_visible(wiring: Wiring, length: int) -> float:
    if wiring.pattern is None:
        return (length + 1) / 2 if wiring.causal else length
    keys = torch.arange(length)[None]
    seen = []
    for query in torch.linspace(0, length - 1, min(length, SAMPLED_QUERIES)).round().long().view(-1, 1, 1):
        mask = Sight(Span(query, query), Span(keys, keys), wiring.causal, wiring.pattern).mask()
        seen.append(length if mask is None else int(mask.expand(1, 1, 1, length).sum()))
    return sum(seen) / len(seen)
