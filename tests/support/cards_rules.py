"""Which attention kernel PyTorch 2.13 gives a call on each card, after its sdp_utils.cpp and sdp_utils_cpp.h.

This is an oracle: its rules come from PyTorch alone, never from plugformer. A `call` is an `SDPAParams`.
"""

from dataclasses import dataclass

import torch
from torch.nn.attention import SDPBackend

HALVES = (torch.float16, torch.bfloat16)
GRID_LIMIT = 65_535  # CUDA's limit on the second and third dimensions of a launch


@dataclass(frozen=True)
class Card:
    name: str
    capability: tuple[int, int]
    shared_memory: int  # the bytes that one block may opt in to
    flash: bool = True
    triton: bool = True
    cudnn: int = 92000  # 9.20.0, as in the wheels of 2.13 for CUDA 13


CARDS = {
    card.name: card
    for card in (
        Card("T4", (7, 5), 65_536),
        Card("A100", (8, 0), 166_912),
        Card("RTX 3090", (8, 6), 101_376),
        Card("RTX 4090 on Windows", (8, 9), 101_376, flash=False, triton=False),
        Card("H100", (9, 0), 232_448),
        Card("RTX 5090", (12, 0), 101_376),
    )
}


def can_use_flash(card, call):
    query, key, value = tensors(call)
    if not (card.flash and torch.backends.cuda.flash_sdp_enabled() and _fusable(call, groups=True)):
        return False
    width = query.shape[3]
    little_memory = (8, 6) <= card.capability <= (8, 9) or card.capability >= (12, 0)
    backward_fits = not little_memory or width <= 192 or (width > 224 and not call.dropout)
    return (
        card.capability >= (8, 0)
        and query.dtype in HALVES
        and call.attn_mask is None
        and width == key.shape[3] == value.shape[3] <= 256
        and key.shape[1] == value.shape[1]
        and (backward_fits or not trains(call))
        and (not call.is_causal or query.shape[2] == key.shape[2])
        and (_dense_rows(call) or width == 1)
    )


def can_use_efficient(card, call):
    query, key, value = tensors(call)
    if not (torch.backends.cuda.mem_efficient_sdp_enabled() and _fusable(call, groups=False)):
        return False
    ampere = card.capability >= (8, 0)
    step = 16 // query.element_size() if ampere or (card.capability >= (7, 0) and query.dtype in HALVES) else 1
    return (
        query.dtype in (torch.float32, *(HALVES if ampere else [torch.float16]))
        and query.shape[3] == key.shape[3]
        and all(t.shape[3] > 0 and t.shape[3] % step == 0 for t in (query, value))
        and (not ampere or all(t.storage_offset() % step == 0 for t in tensors(call)))
        and _dense_rows(call)
        and _dense_mask(call)
    )


def can_use_cudnn(card, call):
    query, key, value = tensors(call)
    if not (torch.backends.cuda.cudnn_sdp_enabled() and _fusable(call, groups=True)):
        return False
    strict = torch.are_deterministic_algorithms_enabled() and not torch.is_deterministic_algorithms_warn_only_enabled()
    widest = 256 if card.capability == (9, 0) and card.cudnn >= 91000 else 128
    return (
        card.capability >= (8, 0)
        and not strict
        and query.dtype in HALVES
        and all(t.shape[3] <= widest and t.shape[3] % 8 == 0 for t in (query, value))
        and max(query.shape[:2]) <= GRID_LIMIT
        and key.shape[2] > 1
        and (call.dropout * 16).is_integer()
        and not (call.dropout and (query.shape[2] == 1 or 91100 < card.cudnn < 91400))
        and (call.attn_mask is None or _cudnn_takes(call.attn_mask, (*query.shape[:3], key.shape[2])))
        and _dense_rows(call)
        and _dense_mask(call)
    )


KERNELS = {
    SDPBackend.FLASH_ATTENTION: ("flash", can_use_flash),
    SDPBackend.EFFICIENT_ATTENTION: ("efficient", can_use_efficient),
    SDPBackend.MATH: ("math", lambda card, call: torch.backends.cuda.math_sdp_enabled()),
    SDPBackend.CUDNN_ATTENTION: ("cudnn", can_use_cudnn),
}
FLASH_FIRST = [*map(int, KERNELS), int(SDPBackend.OVERRIDEABLE)]  # cuDNN comes after even math
CUDNN_FIRST = sorted(FLASH_FIRST, key=lambda backend: backend != int(SDPBackend.CUDNN_ATTENTION))


def prefers_cudnn(card):
    return card.capability[0] in (9, 10) and card.cudnn > 91500


def choose(card, call):
    for backend in map(SDPBackend, torch._C._get_sdp_priority_order()):
        if backend in KERNELS and KERNELS[backend][1](card, call):
            return backend
        if backend not in KERNELS and torch._C._get_overrideable_sdp_enabled():
            raise RuntimeError("Invalid backend")
    raise RuntimeError("No available kernel")


def tensors(call):
    return call.query, call.key, call.value


def trains(call):
    """PyTorch does not look at the mask here, though a mask can need a gradient too."""
    return torch.is_grad_enabled() and any(t.requires_grad for t in tensors(call))


def _fusable(call, groups):
    query = call.query
    grouped = groups and call.enable_gqa
    return all(
        t.dim() == 4
        and t.dtype == query.dtype
        and t.shape[0] == query.shape[0]
        and t.shape[2] > 0
        and (query.shape[1] % t.shape[1] == 0 if grouped else query.shape[1] == t.shape[1])
        for t in tensors(call)
    )


def _dense_rows(call):
    return all(t.stride(-1) == 1 for t in tensors(call))


def _dense_mask(call):
    return call.attn_mask is None or call.attn_mask.stride(-1) == 1


def _cudnn_takes(mask, scores):
    fits = all(size in (1, full) for size, full in zip(mask.shape[::-1], scores[::-1], strict=False))
    return mask.dim() in (2, 4) and fits and not mask.requires_grad
