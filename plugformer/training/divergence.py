"""Finding the layer in which a run diverged to NaN or infinity, by running the step again with hooks on the model."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from plugformer.components.architectures import Model
from plugformer.training.devices.parallel import Ranks
from plugformer.training.devices.sharding import own_shard
from plugformer.verify.observing import forward_hooks, layers_of, stages_of

JUMP = 1e6
"""A stage that enlarges its input this many times gets the blame, even if the overflow comes in a later one."""
QUANTITIES = ("weights", "output", "gradient")
"""In the order in which each would spoil the next."""


@dataclass(frozen=True)
class Divergence:
    step: int
    """Counted from 1."""
    layer: str | None = None
    """Such as `decoder.layers.1`, `embedding` or `head`. None if the fault did not show again."""
    part: str | None = None
    """The part of that layer, such as `feedforward`, if one shows it."""
    quantity: str | None = None

    def __str__(self) -> str:
        if self.layer is None:
            return f"at step {self.step} the loss was not finite, and running the step again showed no faulty layer"
        within = "" if self.part is None else f", in its {self.part}"
        return f"at step {self.step} the {self.quantity} of {self.layer} blew up first{within}"


class Diverged(Exception):
    """The loss, the gradients or the weights are no longer finite."""

    def __init__(self, found: Divergence | None = None) -> None:
        super().__init__(found)
        self.found = found


def finite(tensors: Iterable[Tensor | None]) -> bool:
    """Of a sharded tensor, this rank's part."""
    local = (own_shard(t) for t in tensors if t is not None)
    return all(bool(tensor.isfinite().all()) for tensor in local)


def trace(model: Model, ranks: Ranks, step: int, run_again: Callable[[], object]) -> Divergence:
    """`run_again` makes a forward pass, and perhaps a backward one. All ranks must call this, and get one answer."""
    tracer = _Tracer(model)
    model.zero_grad()
    with forward_hooks(tracer.modules, tracer.check_output):
        run_again()
    faults = [(quantity, place) for quantity in QUANTITIES for place in tracer.places]
    fault = tracer.first_fault()
    model.zero_grad()
    (negated,) = ranks.agree(-(len(faults) if fault is None else faults.index(fault)))  # the earliest on any rank
    if -negated == len(faults):
        return Divergence(step)
    quantity, (layer, part) = faults[-negated]
    return Divergence(step, layer, part, quantity)


Place = tuple[str, str | None]
"""A stage, and perhaps a part of it."""


class _Tracer:
    def __init__(self, model: Model) -> None:
        self.stages, layers = stages_of(model), layers_of(model)
        self.places: list[Place] = []
        for path, stage in self.stages.items():
            if path in layers:
                self.places += [(path, part) for part, _ in stage.named_children()]
            self.places.append((path, None))
        self.modules = {_path(place): model.get_submodule(_path(place)) for place in self.places}
        self.bad_outputs: list[str] = []
        self.bad_gradients: set[str] = set()
        """The stages whose output was handed a gradient that is not finite."""

    def check_output(self, path: str, inputs: tuple[Any, ...], output: Tensor) -> None:
        given = [x for x in inputs[:1] if isinstance(x, Tensor) and x.is_floating_point()]
        if not _largest(output) <= JUMP * max([1.0, *map(_largest, given)]) or not finite([output]):
            self.bad_outputs.append(path)
        if output.requires_grad:
            output.register_hook(partial(self._check_gradient, path))

    def first_fault(self) -> tuple[str, Place] | None:
        for path, stage in self.stages.items():
            if not finite(stage.parameters()):
                return "weights", (path, None)
        if stage_path := next((path for path in self.bad_outputs if path in self.stages), None):
            inside = {_path(place): place for place in self.places if place[0] == stage_path}
            return "output", next(inside[path] for path in self.bad_outputs if path in inside)
        later = "head"
        for path, stage in reversed(self.stages.items()):  # as the backward pass goes
            if path in self.bad_gradients:
                return "gradient", (later, None)
            if not finite(parameter.grad for parameter in stage.parameters()):
                return "gradient", (path, None)
            later = path
        return None

    def _check_gradient(self, path: str, gradient: Tensor | None) -> None:
        if not finite([gradient]):
            self.bad_gradients.add(path)


def _path(place: Place) -> str:
    return ".".join(filter(None, place))


def _largest(tensor: Tensor) -> float:
    return float(tensor.detach().abs().max())
