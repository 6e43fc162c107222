"""Refusing a run that cannot fit, and measuring one that does."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from plugformer.analysis.costs import count_parameters
from plugformer.components.architectures import Model
from plugformer.composition.run import Train
from plugformer.registry.errors import ConfigError
from plugformer.training.devices.hardware import Hardware
from plugformer.training.devices.parallel import Ranks
from plugformer.utils.host import host_memory

FLOAT, GB = 4, 1e9
KEPT_PER_LAYER = 8
"""The fewest vectors of the model's width that a layer keeps of each token for the backward pass."""


def check_memory(model: Model, train: Train, state_copies: int, tokens: int, hardware: Hardware, ranks: Ranks) -> None:
    """Compare a lower bound with the device's capacity. `tokens` is the size of one forward pass."""
    count = count_parameters(model)
    trained = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad and train.steps)
    weights = FLOAT * (count + (1 + state_copies) * trained) // (ranks.size if ranks.sharded else 1)
    depth = min(len(stack.visits) for stack in model.stacks)
    kept = depth * (1 if train.activation_checkpointing else KEPT_PER_LAYER) if train.steps else 1
    activations = tokens * kept * model.spec.dim * hardware.dtype.itemsize
    if (capacity := hardware.memory) is not None and weights + activations > capacity:
        fix = (
            "Shrink it with dim= and depth=, or shard it over more devices with torchrun and parallel=fsdp."
            if weights > activations
            else "Raise train.accumulate, set train.activation_checkpointing=true, or lower train.batch_size."
        )
        raise ConfigError(
            f"This model of {count:,} parameters needs at least {(weights + activations) / GB:,.1f} GB of memory "
            f"({weights / GB:,.1f} for weights, gradients and optimizer state, {activations / GB:,.1f} for "
            f"activations), and the {hardware.device.type} device has {capacity / GB:,.1f} GB. {fix}"
        )
    if (host := host_memory()) is not None and FLOAT * count > host:
        raise ConfigError(
            f"Each rank builds the whole model in the host's memory first, which needs {FLOAT * count / GB:,.1f} GB "
            f"of its {host / GB:,.1f} GB. Shrink it with dim= and depth=."
        )


def ample_memory(model: Model, state_copies: int, tokens: int, length: int) -> int:
    """A generous estimate of a run's bytes, for deciding how many runs fit side by side.

    It allows for a spare copy of the weights, and for a backend that writes out every attention score.
    """
    count = count_parameters(model)
    mixers = [wiring.attention for stack in model.stacks for wiring in stack.visits]
    scores = length * sum(mixer.heads.query for mixer in mixers if mixer.heads is not None)
    per_token = 4 * KEPT_PER_LAYER * len(mixers) * model.spec.dim + 3 * (scores + model.spec.vocab_size)
    return int(FLOAT * ((3 + state_copies) * count + tokens * per_token))


class Footprint:
    """The bytes in a set of tensors, with shared storage counted once."""

    def __init__(self) -> None:
        self.storages: dict[int, int] = {}

    @property
    def nbytes(self) -> int:
        return sum(self.storages.values())

    def add(self, tensors: Iterable[object]) -> None:
        for tensor in tensors:
            tensor = tensor.to_local() if hasattr(tensor, "to_local") else tensor
            if isinstance(tensor, Tensor) and tensor.layout == torch.strided:
                storage = tensor.untyped_storage()
                self.storages[storage.data_ptr()] = storage.nbytes()

    @contextmanager
    def saved_for_backward(self) -> Iterator[None]:
        def pack(tensor: Tensor) -> Tensor:
            self.add([kept := tensor.detach()])
            return kept

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            yield
