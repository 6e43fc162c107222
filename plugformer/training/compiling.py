"""`compile=true`: the model under `torch.compile`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from plugformer.components.architectures import Model
from plugformer.components.model.output import Output
from plugformer.components.packing import with_sequences_noted
from plugformer.components.torch_internals import recompile_limit
from plugformer.training.job import Job

GRAPHS = 32
"""How many graphs a function may need. Tiles take one for each doubling of the length, on each side of an
encoder-decoder, and at PyTorch's usual limit of 8 the run would stop."""


def compiled(model: Model, job: Job) -> Callable[..., Output]:
    """One graph where that is possible. Under FSDP, each layer is a graph, whose published tensors are outputs."""
    if not job.compiles:
        return model
    ranks, checkpointed = job.ranks, job.run.train.activation_checkpointing
    forward = NotingSequences(torch.compile(model, fullgraph=ranks.parallel is None and not checkpointed))
    if ranks.parallel == "ddp":  # which must be given a module. Past the limit it goes on uncompiled.
        return forward
    # Layers share their code, and so their limit.
    graphs = GRAPHS * (sum(len(stack.visits) for stack in model.stacks) if ranks.sharded else 1)

    def with_more_graphs(*inputs: Any, **named: Any) -> Output:
        with recompile_limit(graphs):
            out: Output = forward(*inputs, **named)
        return out

    return with_more_graphs


class NotingSequences(nn.Module):
    """Finds a batch's sequences outside the compiled graph, where the host's copy of the batch can still be read."""

    def __init__(self, compiled_model: Callable[..., Output]) -> None:
        super().__init__()
        self.compiled_model = compiled_model

    def forward(self, *given: Any, **named: Any) -> Output:
        arguments: dict[Any, Any] = {**dict(enumerate(given)), **named}
        mask = 1 if len(given) > 1 else "mask"
        for keys in ((mask, "documents"), ("source_mask", "source_documents")):
            arguments |= zip(keys, with_sequences_noted(*map(arguments.get, keys)), strict=True)
        by_position = [arguments[index] for index in range(len(given))]
        return self.compiled_model(*by_position, **{name: arguments[name] for name in named})
