"""Capturing a step that has just run eagerly, and comparing its first replay with that before the update."""

import gc

import torch
from torch import Tensor

from plugformer.registry.errors import BackendError
from plugformer.training.graphs.obstacles import NotReplayable
from plugformer.training.graphs.recording import Passes, Recording
from plugformer.training.optimisation.optimisation import Optimisation
from plugformer.verify.differences import whole_error
from plugformer.verify.stepping_aside import KernelMismatch, Referee, described
from plugformer.verify.tolerances import SUM_STRICTNESS


class Rewind:
    """Tensors that a pass may change in place, such as running statistics, with their values when this was made."""

    def __init__(self, tensors: list[Tensor]) -> None:
        self.pairs = [(tensor, tensor.clone()) for tensor in tensors]

    @torch.no_grad()
    def __call__(self) -> None:
        for tensor, value in self.pairs:
            if not torch.equal(tensor, value):
                tensor.copy_(value)


def capture_checked(
    recording: Recording, passes: Passes, loss: Tensor, before: Rewind, optimisation: Optimisation
) -> None:
    """`loss` and the parameters' gradients are the eager step's. If this raises NotReplayable, they still are.

    Those gradients wait on the host, so that the comparison takes no more of the card's memory than a step does.
    """
    hardware, parameters = recording.hardware, recording.parameters
    after = Rewind([tensor for tensor, _ in before.pairs])
    expected = [None if parameter.grad is None else parameter.grad.cpu() for parameter in parameters]
    optimisation.model.zero_grad()
    before()
    try:
        recording.load(passes)  # a task may have changed the batch in place
        recording.capture(passes)
        referee = Referee(hardware.precision, trains=True)
        referee.judge("a replay's loss", whole_error(recording.replay(passes), loss), SUM_STRICTNESS)
        referee.judge("a replay's gradient", _gradient_error(recording.gradients, expected))
        if optimisation.stays_on_device:
            recording.capture_update(optimisation)
    except (BackendError, KernelMismatch, RuntimeError) as error:
        failure = described(error.__cause__ if isinstance(error.__cause__, RuntimeError) else error)
    else:
        return
    recording.release()
    gc.collect()  # the error's frames hold the autograd graph, whose nodes are tied to the stream that captured
    optimisation.model.zero_grad()
    optimisation.abandon_update()
    after()
    for parameter, gradient in zip(parameters, expected, strict=True):
        parameter.grad = None if gradient is None else gradient.to(parameter.device)
    raise NotReplayable(f"when the step was recorded, {failure}")


def _gradient_error(actual: list[Tensor | None], expected: list[Tensor | None]) -> float:
    """Of all the gradients as one vector, since a single one may be nothing but rounding."""
    errors, norms = [], []
    for ours, theirs in zip(actual, expected, strict=True):
        if ours is not None and theirs is not None:
            errors.append((ours.cpu() - theirs).norm())
            norms.append(theirs.norm())
        elif ours is not theirs:
            raise KernelMismatch("a replay gives gradients to other parameters")
    return float(torch.stack(errors).norm() / torch.stack(norms).norm().clamp(min=1e-30))
