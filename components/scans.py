"""Kernels for linear recurrences."""

import torch
from torch import Tensor

from plugformer.components.kernels.chunked_scan import chunked_scan
from plugformer.registry.contracts.scan import Recurrence, Scan


class Recurrent(Scan):
    """The formula, one token at a time. Decoding uses it, and every other kernel is tested against it."""

    def preference(self, recurrence: Recurrence) -> float:
        return 0

    def __call__(self, recurrence: Recurrence) -> tuple[Tensor, Tensor]:
        r, state, outputs = recurrence, recurrence.state, []
        group_size = r.value.shape[1] // r.key.shape[1]
        queries, keys = (x.repeat_interleave(group_size, 1) if group_size > 1 else x for x in (r.query, r.key))
        rows = [x.to(state.dtype).split(1, 2) for x in (queries, keys, r.value, r.log_decay.exp()[..., None])]
        betas = [None] * len(rows[0]) if r.beta is None else r.beta[..., None].split(1, 2)
        for query, key, value, decay, beta in zip(*rows, betas, strict=True):
            state = decay * state
            state = state + key.mT @ (value if beta is None else beta * (value - key @ state))
            outputs.append(query @ state)
        return torch.cat(outputs, 2), state


class Chunked(Scan):
    """Matrix products over chunks of tokens, in float32 or better, on any device."""

    def preference(self, recurrence: Recurrence) -> float:
        return 10

    def __call__(self, recurrence: Recurrence) -> tuple[Tensor, Tensor]:
        return chunked_scan(recurrence)
