"""Variable-length FlashAttention, which computes packed documents, padding and a sliding window with no mask.

The rows are laid end to end, and each sequence attends within itself. Within a sequence, columns are as far apart as
the tokens are in their document, so the kernel's window is the pattern's. Each run of padding is a sequence too, since
the kernel leaves the output and the gradients of any other token uninitialised.
"""

from inspect import signature
from typing import Any

import torch
from torch import Tensor

from plugformer.components.fast_paths import allowed
from plugformer.components.packing import most_sequences
from plugformer.components.torch_internals import transformed
from plugformer.plugins.flash.cuda_kernels import MAX_BATCH, fitted, flash_width
from plugformer.registry.contracts.backend import Kernel, Request
from plugformer.registry.contracts.sight import Sequences, Sight

NAME = "variable-length FlashAttention"


def serves(request: Request) -> bool:
    if request.device.type != "cuda" or request.dropout or request.extras or not _needs_no_mask(request.sight):
        return False
    if _exporting() or (not torch.compiler.is_compiling() and transformed()):
        return False
    keys = request.sight.keys
    count = request.batch if keys.sequences is None else keys.sequences.edges.shape[0] - 1
    most = min(MAX_BATCH, most_sequences(request.batch * keys.length))
    return request.batch > 0 and count <= most and flash_width(request) is not None and allowed(NAME)


def _needs_no_mask(sight: Sight) -> bool:
    """Whether sequences and a window say it all. Where neither is needed, SDPA's own kernels serve."""
    keys, pattern = sight.keys, sight.pattern
    if sight.positional is not None or sight.offset != 0 or sight.queries.length != keys.length or keys.length < 2:
        return False
    if sight.has_runs:
        return False
    if pattern is None:
        return keys.sequences is not None
    if not pattern.fills_reach or pattern.reach() is None or (pattern.reads_marks and keys.marks is not None):
        return False
    return keys.sequences is not None or (keys.mask is None and keys.documents is None)


def plan(request: Request) -> Kernel:
    from torch.nn.attention.varlen import varlen_attn  # which imports the compiler, and so takes seconds

    sight, width = request.sight, flash_width(request)
    assert width is not None
    shape = request.batch, sight.keys.length
    sequences = sight.keys.sequences or _rows(*shape, request.device)
    longest = max(2, sequences.longest)  # 1 would select a kernel for decoding, whose log-sum-exp is laid out otherwise
    grouped = {"enable_gqa": True} if request.heads.query != request.heads.key_value and _has_enable_gqa() else {}
    options: dict[str, Any] = {"scale": request.scale, "window_size": _window(sight), **grouped}
    padding = None if sight.keys.mask is None else ~sight.keys.mask[:, :, None, None]

    def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        query, key, value = (fitted(x.transpose(1, 2).flatten(0, 1), width, aligned=True) for x in (query, key, value))
        flat = varlen_attn(query, key, value, sequences.edges, sequences.edges, longest, longest, **options)
        assert isinstance(flat, Tensor)
        out = torch.unflatten(flat, 0, shape)
        if request.heads.value_width < width:
            out = out[..., : request.heads.value_width]
        return (out if padding is None else out.masked_fill(padding, 0)).transpose(1, 2)

    return attend


def _rows(batch: int, length: int, device: torch.device) -> Sequences:
    return Sequences(torch.arange(batch + 1, dtype=torch.int32, device=device) * length, length)


def _window(sight: Sight) -> tuple[int, int]:
    """How many keys a query sees before its own, and after it. -1 is all of them."""
    reach = None if sight.pattern is None else sight.pattern.reach()
    if reach is None and sight.causal:
        return -1, 0
    # Never (-1, -1), for which torch 2.14 may take cuDNN. That would plan anew for each number of sequences.
    distance = sight.keys.length if reach is None else min(reach.distance, sight.keys.length)
    return distance, 0 if sight.causal else distance


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _exporting() -> bool:
    """An exported model keeps to ATen's operators. In a traced function, torch 2.11 says True when only compiling."""
    return torch.compiler.is_exporting()


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _has_enable_gqa() -> bool:
    """torch 2.11 takes grouped heads without being told, and has no such argument."""
    from torch.nn.attention.varlen import varlen_attn

    return "enable_gqa" in signature(varlen_attn).parameters
