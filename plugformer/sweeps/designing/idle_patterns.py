"""Noticing a pattern that hides nothing at a run's lengths, so that its arm is full attention by another name."""

import torch

from plugformer.registry.contracts.sight import Sight, Span
from plugformer.training.job import Job

LONGEST = 4096
"""Beyond this a dense mask is too large to be worth building."""


def idle_at(job: Job) -> int | None:
    """The longest length in use, if the model has patterns and they allow every pair of tokens within it."""
    length = max((job.run.train.length, *job.run.eval.lengths))
    if length > LONGEST or "length" not in job.config.registry["task"].find(job.run.task.name).needs:
        return None
    wirings = [wiring for stack in job.blueprint.outline().stacks for wiring in stack.wirings]
    patterned = {(id(wiring.pattern), wiring.causal): wiring for wiring in wirings if wiring.pattern is not None}
    order = torch.arange(length)[None]
    span = Span(order, order)
    for wiring in patterned.values():
        mask = Sight(span, span, wiring.causal, wiring.pattern).mask()
        pairs = length * (length + 1) // 2 if wiring.causal else length * length
        if mask is not None and int(mask.expand(1, 1, length, length).sum()) < pairs:
            return None
    return length if patterned else None
