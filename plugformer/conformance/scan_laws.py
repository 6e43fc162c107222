"""The law of a kernel for linear recurrences."""

from itertools import product

import torch
import torch.nn.functional as F

from plugformer.components.scans import Recurrent
from plugformer.conformance.check import law
from plugformer.conformance.subject import Subject
from plugformer.registry.contracts.scan import Recurrence
from plugformer.verify.scans import outputs_and_gradients

LENGTHS = (2, 63, 64, 65, 128, 150)
"""On and off the usual sizes of a chunk."""
ROWS, HEADS, KEY_WIDTH, VALUE_WIDTH = 2, 4, 32, 64


@law(
    "recurrence",
    "A scan equals the recurrence, token by token, in its outputs, its last state and its gradients.",
    "It ignores the first state, `beta` or shared key heads, mishandles a last chunk that is not full, or takes the "
    "difference of two sums of `log_decay` that are minus infinity.",
    shrinks=False,
    sized=False,
)
def recurrence(subject: Subject, length: int) -> None:
    scan = subject.entry("scan").create_with_defaults()
    for (turn, length), delta in product(enumerate(LENGTHS), (False, True)):
        given = _random(subject, length, HEADS >> turn % 3, delta)
        subject.trying = f"{length} tokens and {given.key.shape[1]} key heads, {'with' if delta else 'without'} beta"
        if (reason := scan.declines(given)) is not None:
            subject.skips.append(reason)
            continue
        expected = outputs_and_gradients(Recurrent(), given)
        for what, actual in outputs_and_gradients(scan, given).items():
            subject.same(actual.to(expected[what]), expected[what], f"{what} differs")


def _random(subject: Subject, length: int, key_heads: int, delta: bool) -> Recurrence:
    """The heads range from remembering for long to forgetting at once. The second row holds several documents."""
    query, key = F.normalize(torch.randn(2, ROWS, key_heads, length, KEY_WIDTH), dim=-1).to(
        subject.device, subject.dtype
    )
    value = torch.randn(ROWS, HEADS, length, VALUE_WIDTH).to(subject.device, subject.dtype)
    log_decay = -torch.rand(ROWS, HEADS, length) * torch.logspace(-2, 1, HEADS)[:, None]
    log_decay[1, :, 1::21] = -torch.inf
    exact = subject.device, torch.promote_types(subject.dtype, torch.float32)
    beta, state = 2 * torch.rand(ROWS, HEADS, length), torch.randn(ROWS, HEADS, KEY_WIDTH, VALUE_WIDTH)
    return Recurrence(query, key, value, log_decay.to(*exact), beta.to(*exact) if delta else None, state.to(*exact))
