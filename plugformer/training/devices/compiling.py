"""`compile=true`: the model under `torch.compile`."""

from collections.abc import Callable
from typing import Any

import torch

from plugformer.components.architectures import Model
from plugformer.components.model.output import Output
from plugformer.components.torch_internals import recompile_limit
from plugformer.training.devices.parallel import Ranks

GRAPHS = 32
"""How many graphs a function may need. Tiles take one for each doubling of the length, on each side of an
encoder-decoder, and at PyTorch's usual limit of 8 the run would stop."""


def compiled(model: Model, ranks: Ranks, checkpointed: bool) -> Callable[..., Output]:
    """One graph where that is possible. Under FSDP, each layer is a graph, whose published tensors are outputs."""
    forward = torch.compile(model, fullgraph=ranks.parallel is None and not checkpointed)
    if ranks.parallel == "ddp":  # which must be given a module. Past the limit it goes on uncompiled.
        return forward
    # Layers share their code, and so their limit.
    graphs = GRAPHS * (sum(len(stack.visits) for stack in model.stacks) if ranks.sharded else 1)

    def with_more_graphs(*inputs: Any, **named: Any) -> Output:
        with recompile_limit(graphs):
            out: Output = forward(*inputs, **named)
        return out

    return with_more_graphs
