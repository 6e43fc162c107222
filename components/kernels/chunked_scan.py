"""A linear recurrence in chunks: matrix products within each, and a short loop that carries the state between them.

This is the chunked form of Mamba-2 (Dao and Gu 2024) and of Gated DeltaNet (Yang et al. 2025).
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from plugformer.components.kernels.state_carry import carry, carry_delta
from plugformer.registry.contracts.scan import Recurrence

CPU_CHUNK, GPU_CHUNK = 32, 64
"""A longer chunk takes more arithmetic, and fewer steps of the loop."""
CPU_SLAB = 1 << 13
"""A CPU takes as many chunks at once as have this many tokens over all heads, so that they stay in its cache."""


def chunked_scan(recurrence: Recurrence) -> tuple[Tensor, Tensor]:
    r, state = recurrence, recurrence.state
    batch, heads, length = r.log_decay.shape
    size, groups = min(CPU_CHUNK if state.is_cpu else GPU_CHUNK, length), r.key.shape[1]
    count = (length + size - 1) // size

    def in_chunks(x: Tensor) -> Tensor:
        """[batch, heads, length, width] to [batch, chunks, size, key heads, heads in each, width].

        Projections give tokens before heads, so in this order neither they nor their gradients are copied whole.
        """
        x = x.transpose(1, 2).to(state.dtype)
        x = x if count * size == length else F.pad(x, (0, 0, 0, 0, 0, count * size - length))
        return torch.unflatten(x.unflatten(2, (groups, -1)), 1, (count, size))

    # Below this a decay counts as zero. It is far under rounding, and spares the processor subnormal numbers.
    floor = 2 * math.log(torch.finfo(state.dtype).eps)
    tensors = [r.query, r.key, r.value, r.log_decay.clamp(min=2 * floor)[..., None]]
    tensors = [in_chunks(x) for x in tensors + ([] if r.beta is None else [r.beta[..., None]])]
    slabs = [tensors]
    if state.is_cpu and not torch.compiler.is_compiling():
        together = max(1, CPU_SLAB // (batch * heads * size))
        slabs = [list(slab) for slab in zip(*(x.split(together, 1) for x in tensors), strict=True)]
    state, outputs = state.unflatten(1, (groups, -1)), []
    for slab in slabs:
        out, state = _chunks(state, floor, *(x.permute(1, 0, 3, 4, 2, 5).contiguous() for x in slab))
        outputs.append(out.permute(1, 0, 4, 2, 3, 5))
    out = torch.cat(outputs, 1).flatten(3, 4).flatten(1, 2)
    return (out if count * size == length else out[:, :length]).transpose(1, 2), state.flatten(1, 2)


def _chunks(
    state: Tensor,
    floor: float,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    beta: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The outputs, and the state after them, from [chunks, batch, key heads, heads in each, size, width]."""
    ones = query.new_ones(query.shape[-2], query.shape[-2])
    lower, below = ones.tril(), ones.tril(-1)
    # Each span is summed by itself. A difference of two running sums would lose its digits after a strong decay.
    between = _decay(lower @ (log_decay * below), floor) * lower
    from_start = _decay(log_decay.cumsum(-2), floor)
    to_end, whole = between[..., -1:, :].mT, from_start[..., -1:, :]
    writing, scores = (key * to_end).mT, (query @ key.mT) * between
    if beta is None:
        (before, state), updates = carry(whole, writing @ value, state), value
    else:
        # Each write corrects for those before it in the chunk, which makes a triangular system. The decays can be
        # applied after solving it, since they only scale its rows and columns.
        inverse = torch.linalg.solve_triangular((key * beta) @ key.mT, lower - below, upper=False, unitriangular=True)
        before, state, updates = carry_delta(
            whole, key * from_start, value, inverse * between * beta.mT, writing, state
        )
    return torch.addcmul(scores @ updates, query @ before, from_start), state


def _decay(logarithm: Tensor, floor: float) -> Tensor:
    return F.threshold(logarithm, floor, -math.inf).exp()
