"""What keeps a training step from being replayed. A replay skips all Python, so nothing may depend on that."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from plugformer.components.architectures import Model
from plugformer.components.generation.steps import replay_obstacle
from plugformer.components.replay.cuda_graph import noting_waits
from plugformer.components.replay.guards import TrainingLog
from plugformer.components.replay.python_state import PythonState
from plugformer.components.seeds import generator_states
from plugformer.components.torch_internals import has_gradient_hooks
from plugformer.registry.contracts.optional import claim
from plugformer.registry.contracts.training import Batch
from plugformer.training.job import Job


class NotReplayable(Exception):
    """Says why."""


def known_obstacle(job: Job, model: Model, batch: Batch) -> str | None:
    """What shows before any step has run."""
    if job.ranks.parallel is not None:
        return f"parallel={job.ranks.parallel} exchanges gradients from hooks"
    if torch.are_deterministic_algorithms_enabled():
        return "deterministic=true takes kernels that are not known to be capturable"
    if job.run.train.seconds is not None and job.run.compile == "auto":
        return "train.seconds would give more steps to the arms that can be replayed; compile=true allows that"
    if job.run.train.activation_checkpointing:
        return "train.activation_checkpointing=true rewinds the random generators within a step"
    if not claim(job.task, "graph_safe", False):
        return f"task={job.run.task.name} does not set graph_safe = True"
    if not all(tensor.is_cpu for tensor in batch.values()):
        return "the task's batches are not on the host"
    if hooked := [name for name, parameter in model.named_parameters() if has_gradient_hooks(parameter)]:
        return f"{hooked[0]} has a hook"
    return replay_obstacle(model, training=True)


class Observation:
    """Holds an eager step to the promise of `graph_safe`, as far as a breach can be seen."""

    def __init__(self, device: torch.device) -> None:
        self.log, self.drew = TrainingLog(device), False
        self.waits: list[str] = []

    @contextmanager
    def of_pass(self) -> Iterator[None]:
        before = generator_states()
        with noting_waits(self.waits), self.log:
            yield
        self.drew |= generator_states() != before

    def obstacle(self, state: PythonState, earlier: "Observation | None") -> str | None:
        """`state` is from before the step, and `earlier` is of the step before."""
        if self.drew:
            return "the step draws random numbers on the host"
        if part := state.changed():
            return f"{part} changes its state in Python in a step"
        if part := state.with_generator():
            return f"{part} holds a random generator or an iterator"
        if not self.log.capturable:
            return f"the step needs the host, for {self.log.first_on_host}"
        if self.waits:
            return f"the step waits for the device, at {self.waits[0]}"
        if earlier is not None and earlier.log.entries != self.log.entries:
            return "two steps ran different operators, or gave them different numbers"
        return None
