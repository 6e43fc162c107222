"""Gradient accumulation on several ranks: after which of a step's micro-batches the gradients are reduced."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from plugformer.training.job import Job


class Accumulation:
    """DDP reduces after the last alone. So does FSDP, if every rank has room for the whole gradients until then.

    Without that room it reduces after each, but under `hsdp` only within a node.
    """

    def __init__(self, model: Any, forward: Any, job: Job) -> None:
        """`forward` is what `replicate` made of the model."""
        self.model, self.forward, self.ranks = model, forward, job.ranks
        has_room = job.ranks.sharded and job.memory_estimate(job.blueprint.outline()).reduces_once()
        self.keeps_whole = job.ranks.sharded and job.ranks.agree(not has_room) == [0]

    def micro_batch(self, *, last: bool) -> AbstractContextManager[Any]:
        """Around its forward and backward passes."""
        if self.keeps_whole:
            self.model.set_requires_gradient_sync(last)
        elif self.ranks.sharded:
            self.model.set_requires_all_reduce(last)
        return self.forward.no_sync() if self.ranks.parallel == "ddp" and not last else nullcontext()
