"""Training on short sequences on a CPU, where plain matmuls beat PyTorch's fused kernel.

That kernel works out the hidden half of a causal square as well, and all of it again in the backward pass. Here each
strip of queries meets only the keys that it may see, and its attention weights are kept for the backward pass.
"""

import torch
from torch import Tensor

from plugformer.components.kernels.tiling import bounds_from_shape
from plugformer.components.torch_internals import is_static, transformed
from plugformer.plugins.flash.masks import additive_mask, mask_kind, max_distance_of
from plugformer.registry.contracts.backend import Kernel, Request

NAME = "matrix products, for a short sequence"
SHORTEST, LONGEST = 32, 256
KEYS_PER_CHANNEL = 8
"""A query has at most this many keys for each channel of its head, which keeps the weights' memory linear."""
STRIP = 64


def serves(request: Request) -> bool:
    if request.device.type != "cpu" or request.dtype not in (torch.float32, torch.float64) or not request.gradients:
        return False
    if request.dropout or request.extras:
        return False
    lengths = request.sight.queries.length, request.sight.keys.length
    if torch.compiler.is_compiling():
        if not all(is_static(length) for length in lengths):  # the strips would take a graph for each length
            return False
    elif transformed():
        return False
    longest = min(LONGEST, KEYS_PER_CHANNEL * request.heads.key_width)
    return all(SHORTEST <= length <= longest for length in lengths)


def plan(request: Request) -> Kernel:
    sight = request.sight
    shape = request.batch, request.heads.query, sight.queries.length, sight.keys.length
    mask, has_keys = additive_mask(request, request.dtype, max_distance_of(sight))
    if mask is None:
        mask = torch.zeros(shape[2:], dtype=request.dtype, device=request.device)
    if mask_kind(sight) == "causal":
        mask = torch.full_like(mask, -torch.inf).triu(1)
    strips = bounds_from_shape(request, STRIP if sight.causal else sight.queries.length)
    masks = [mask.expand(shape)[:, :, first:last, start:stop].flatten(0, 1) for first, last, start, stop in strips]

    def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        query, key, value = (_by_query_head(x, request.heads.query) for x in (query, key, value))
        queries = query.split([last - first for first, last, _, _ in strips], 1) if len(strips) > 1 else [query]
        outs = []
        for (_, _, start, stop), strip, strip_mask in zip(strips, queries, masks, strict=True):
            weights = _scores(strip, key[:, start:stop], strip_mask, request.scale).softmax(-1)
            outs.append(torch.bmm(weights, value[:, start:stop]).unflatten(0, shape[:2]).transpose(1, 2))
        out = torch.cat(outs, 1).transpose(1, 2)  # laid out by token, so that merging the heads copies nothing
        return out if has_keys is None else out * has_keys

    return attend


def _scores(query: Tensor, key: Tensor, mask: Tensor, scale: float) -> Tensor:
    if torch.compiler.is_compiling():  # the scale and the mask are then fused into the softmax
        return torch.bmm(query, key.mT) * scale + mask
    return torch.baddbmm(mask, query, key.mT, alpha=scale)


def _by_query_head(x: Tensor, heads: int) -> Tensor:
    """[batch, its heads, length, width] to [batch x `heads`, length, width]. A shared head is repeated."""
    return (x if x.shape[1] == heads else x.repeat_interleave(heads // x.shape[1], 1)).flatten(0, 1)
