"""Attention as its formula, with the whole score matrix in memory."""

import torch
import torch.nn.functional as F
from torch import Tensor

from plugformer.registry.contracts.backend import Request


def attend(request: Request, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    heads, dtype = query.shape[1], query.dtype
    exact = torch.promote_types(dtype, torch.float32)
    query = query.to(exact)
    key, value = (t.to(exact).repeat_interleave(heads // t.shape[1], dim=1) for t in (key, value))
    scores = (request.scale * query) @ key.mT
    if (bias := request.sight.bias(heads)) is not None:
        scores = scores + bias.to(scores.dtype)
    if (visible := request.sight.mask()) is None:
        weights = scores.softmax(-1)
    else:
        # A row of nothing but -inf would give NaN, so a query that sees no key is left open and zeroed after.
        blind = ~visible.any(-1, keepdim=True)
        weights = scores.masked_fill(~(visible | blind), -torch.inf).softmax(-1) * ~blind
    if request.weights is not None:
        request.weights.append(weights)
    return (F.dropout(weights, request.dropout) @ value).to(dtype)
