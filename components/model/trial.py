"""Trying a model on random inputs."""

import torch
from torch import Tensor

from plugformer.components.model.network import Network
from plugformer.registry.contracts.optional import GivesExamples


def trial_inputs(model: Network, rows: int, length: int) -> dict[str, Tensor]:
    """Arguments that it can take, from PyTorch's generator. They are shorter if its positions end sooner."""
    if isinstance(model.embedding, GivesExamples):
        drawn = [model.embedding.example(rows).to(next(model.parameters()).dtype) for _ in model.stacks]
    else:
        drawn = [torch.randint(model.spec.vocab_size, (rows, min(length, s.limit or length))) for s in model.stacks]
    return {name: t.to(model.device) for name, t in zip(("inputs", "source"), reversed(drawn), strict=False)}
