"""The model as a task calls it in training."""

from collections.abc import Callable
from typing import Any

from plugformer.components.model.output import Output
from plugformer.training.counts import Counters


class TrainingForward:
    """Calls the model, which may be compiled or distributed, and notes what the trainer needs from its output."""

    def __init__(self, forward: Callable[..., Output], takes_targets: bool, counters: Counters) -> None:
        self.forward, self.takes_targets, self.counters = forward, takes_targets, counters
        self.kernels: list[str] = []
        self.head_gave_loss = False

    def __call__(self, *inputs: Any, **named: Any) -> Output:
        out = self.forward(*inputs, **named)
        self.kernels = self.kernels or sorted(set(out.kernels.values()))
        self.head_gave_loss |= out.loss is not None
        self.counters.add(out.counts)
        return out
