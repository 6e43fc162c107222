"""A linear recurrence in chunks: matrix products within each, and a short loop that carries the state between them.

This is the chunked form of Mamba-2 (Dao and Gu 2024) and of Gated DeltaNet (Yang et al. 2025).
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from plugformer.components.kernels.state_carry import carry
from plugformer.registry.contracts.scan import Recurrence

CHUNK = 64
CPU_SLAB = 1 << 19
"""A CPU takes as many chunks at once as have this many pairs of tokens, so that their matrices stay in its cache."""


def chunked_scan(recurrence: Recurrence) -> tuple[Tensor, Tensor]:
    r, state = recurrence, recurrence.state
    batch, heads, length = r.log_decay.shape
    size, groups = min(CHUNK, length), r.key.shape[1]
    count = (length + size - 1) // size

    def in_chunks(x: Tensor) -> Tensor:
        """[batch, heads, length, width] to [chunks, batch, key heads, heads in each, size, width]."""
        x = x if count * size == length else F.pad(x, (0, 0, 0, count * size - length))
        return x.to(state.dtype).unflatten(2, (count, size)).unflatten(1, (groups, -1)).permute(3, 0, 1, 2, 4, 5)

    # Below this a decay counts as zero. It is far under rounding, and spares the processor subnormal numbers.
    floor = 2 * math.log(torch.finfo(state.dtype).eps)
    tensors = [r.query, r.key, r.value, r.log_decay.clamp(min=2 * floor)[..., None]]
    tensors = [in_chunks(x) for x in tensors + ([] if r.beta is None else [r.beta[..., None]])]
    slabs = [tensors]
    if state.is_cpu and not torch.compiler.is_compiling():
        together = max(1, CPU_SLAB // (batch * heads * size * size))
        slabs = [list(slab) for slab in zip(*(x.split(together) for x in tensors), strict=True)]
    state, outputs = state.unflatten(1, (groups, -1)), []
    for slab in slabs:
        out, state = _chunks(state, floor, *(x.contiguous() for x in slab))
        outputs.append(out.permute(1, 0, 4, 2, 3, 5))
    # Tokens lie before heads in memory, so that merging the heads copies nothing.
    out = torch.cat(outputs, 1).flatten(3, 4).flatten(1, 2).transpose(1, 2)
    return out if count * size == length else out[:, :, :length], state.flatten(1, 2)


def _chunks(
    state: Tensor,
    floor: float,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    log_decay: Tensor,
    beta: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The outputs of consecutive chunks, and the state after the last."""
    ones = query.new_ones(query.shape[-2], query.shape[-2])
    lower, below = ones.tril(), ones.tril(-1)
    # Each span is summed by itself. A difference of two running sums would lose its digits after a strong decay.
    between = _decay(lower @ (log_decay * below), floor) * lower
    from_start = _decay(log_decay.cumsum(-2), floor)
    to_end, whole = between[..., -1:, :], from_start[..., -1:, :]
    written, scores = key.mT * to_end, (query @ key.mT) * between
    if beta is None:
        before, state = carry(whole, written @ value, state)
        return scores @ value + (query @ before) * from_start, state

    # Each write corrects for those before it, which makes a triangular system. With S the state before the chunk,
    # the tokens write `new - recalled @ S`. The decays can be applied after solving, since they only scale its rows
    # and columns.
    identity = lower - below
    mixing = torch.linalg.solve_triangular(key @ key.mT * beta, identity, upper=False, unitriangular=True) * beta.mT
    new, recalled = (mixing * between) @ value, (mixing @ key) * from_start
    transition = torch.diag_embed(whole[..., 0].expand(*whole.shape[:-2], key.shape[-1])) - written @ recalled
    before, state = carry(transition, written @ new, state)
    return scores @ (new - recalled @ before) + (query @ before) * from_start, state


def _decay(logarithm: Tensor, floor: float) -> Tensor:
    return F.threshold(logarithm, floor, -math.inf).exp()
