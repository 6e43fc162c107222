"""What each CUDA attention kernel does with a call: its launch checks, its known faults, and otherwise the formula."""

import torch

from .cards_rules import GRID_LIMIT, HALVES, tensors, trains


class Fault(AssertionError):
    """A card would crash or be wrong without raising. Not a RuntimeError, so that no fallback can swallow it."""


def run(kernel, card, call, scale):
    bias = call.attn_mask
    if bias is not None and bias.dtype == torch.bool:
        bias = torch.where(bias, 0.0, -torch.inf).to(call.query.dtype)
    return {"flash": _flash, "efficient": _efficient, "cudnn": _cudnn, "math": _math}[kernel](card, call, bias, scale)


def _math(card, call, bias, scale):
    _check(bias is None or not call.is_causal, "a mask and is_causal exclude each other")
    return _formula(call, bias, scale)


def _flash(card, call, bias, scale):
    _check(max(call.query.shape[:2]) <= GRID_LIMIT, "CUDA error: too many rows or heads for one launch")
    # Other widths are padded first, which makes aligned copies.
    if call.query.shape[3] % 8 == 0 and not all(map(_aligned, tensors(call))):
        raise Fault("FlashAttention loads 16 bytes at a time and does not check that its inputs are aligned")
    return _formula(call, bias, scale)


def _cudnn(card, call, bias, scale):
    queries, keys = call.query.shape[2], call.key.shape[2]
    if card.cudnn <= 91500 and (queries % 128 or keys % 128):
        raise Fault("before 9.15.1, cuDNN is faulty at lengths that 128 does not divide (sdp_utils.cpp)")
    if bias is not None and bias.dtype != call.query.dtype:
        raise Fault("cuDNN reads the bytes of a float32 mask as if they had the query's dtype (pytorch 191612)")
    if bias is not None and trains(call) and 64 in (queries % 128, keys % 128):
        raise Fault("with a mask, cuDNN can give NaN gradients at lengths of 64 modulo 128 (pytorch 196678)")
    if not all(map(_aligned, tensors(call))):
        raise Fault("cuDNN needs inputs aligned to 16 bytes, which PyTorch does not check")
    return _formula(call, bias, scale)


def _efficient(card, call, bias, scale):
    """After preprocess_mask in attention.cpp, the launch in attention.cu, and kernel_forward.h."""
    query, key, value = tensors(call)
    if bias is not None:
        if any(stride % 8 for stride in bias.stride()[:-1]) or bias.stride(-1) != 1:
            bias = torch.nn.functional.pad(bias, (0, 8 - bias.shape[-1] % 8))[..., : bias.shape[-1]]
        bias = bias.expand(*query.shape[:3], key.shape[2])
        _check(bias.dtype == query.dtype, "invalid dtype for bias")
        _check(bias.stride(3) == 1, "the last dimension of the bias must be contiguous")
    _check_efficient_alignment(card, call, bias)
    _check(query.shape[1] <= GRID_LIMIT, "CUDA error: too many heads for one launch")
    _check(query.shape[0] <= GRID_LIMIT or not call.dropout, "too many rows for dropout")

    output = _formula(call, bias, scale)
    if trains(call):
        return output
    if key.stride(1) == value.stride(1) == 0:
        output = _with_shortcut(output, card, call, bias, scale)
    if output.requires_grad:
        output.register_hook(_backward_without_logsumexp)
    return output


def _backward_without_logsumexp(gradient):
    """The forward pass keeps the logsumexp only if the query, key or value needs a gradient, not if the mask does."""
    _check(gradient.shape[:2] == (1, 1), "LSE is not correctly aligned")
    raise Fault("the efficient kernel's backward pass reads a logsumexp that was never kept")


def _check_efficient_alignment(card, call, bias):
    query, key, value = tensors(call)
    step = 16 // query.element_size()
    starts = [n for t in (query, key) for n in (t.storage_offset(), t.stride(1))]
    starts += [] if bias is None else [bias.storage_offset()]
    if card.capability < (8, 0) and (query.dtype not in HALVES or any(n % step for n in starts)):
        step = 4 if query.dtype in HALVES else 1  # older cards have a second, less demanding set of kernels
    _check(not any(n % step for n in (*starts, query.stride(2), key.stride(2))), "inputs are not correctly aligned")
    if not all(_aligned(t, step) for t in (query, key, value)):
        raise Fault("the efficient kernel needs aligned values and batch strides, which its launch does not check")


def _with_shortcut(output, card, call, bias, scale):
    """A block that holds one query runs the heads as its rows, and so steps to its row of the mask by the wrong stride.

    With one mask for all heads it lands on the first row. Otherwise it lands in another head or past the end, which
    NaN stands for here. It also forgets is_causal, except for skipping the keys beyond the block.
    """
    width, last = max(call.key.shape[3], call.value.shape[3]), call.query.shape[2] - 1
    block = 64 if width <= (128 if card.capability >= (8, 0) else 64) else 32
    if last % block:
        return output
    seen = torch.arange(call.key.shape[2]) < (last + block if call.is_causal else torch.inf)
    first = 0.0 if bias is None else bias[:, :, :1] + (torch.nan if last and bias.stride(1) else 0.0)
    wrong = _formula(call, torch.where(seen, first, -torch.inf), scale, causal=False)
    return torch.cat([output[:, :, :last], wrong[:, :, last:]], 2)


def _formula(call, bias, scale, causal=True):
    query, key, value = (t.to(torch.promote_types(t.dtype, torch.float32)) for t in tensors(call))
    if call.enable_gqa:
        _check(not any(query.shape[-3] % t.shape[-3] for t in (key, value)), "key heads must divide query heads")
        key, value = (t.repeat_interleave(query.shape[-3] // t.shape[-3], -3) for t in (key, value))
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    if bias is not None:
        scores = scores + bias.to(scores.dtype).expand_as(scores)
    if causal and call.is_causal:
        scores = scores.masked_fill(torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1), -torch.inf)
    blind = scores.isneginf().all(-1, keepdim=True)
    weights = scores.masked_fill(blind, 0).softmax(-1).masked_fill(blind, 0)
    return (torch.nn.functional.dropout(weights, call.dropout) @ value).to(call.query.dtype)


def _aligned(tensor, step=8):
    strides = [stride for stride, size in zip(tensor.stride()[:-1], tensor.shape, strict=False) if size > 1]
    return all(n % step == 0 for n in (tensor.storage_offset(), *strides))


def _check(holds, message):
    if not holds:
        raise RuntimeError(message)
