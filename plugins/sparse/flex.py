"""A request as FlexAttention's mask and score functions."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

from plugformer.components.kernels.torch_internals import recompile_limit
from plugformer.registry.contracts.backend import Kernel, Request
from plugformer.registry.contracts.sight import Sight, Span

FEWEST_QUERIES = 128
"""Below one block of queries, compiling a kernel costs more than it saves."""
NARROWEST, WIDEST = 16, 256
RECOMPILES = 256
"""Each pattern and bias compiles anew, and again when lengths first vary. Past the limit
compilation fails aloud; it never turns dense."""


def serves(request: Request) -> bool:
    """FlexAttention has no dropout and no float64, and no backward pass on a CPU."""
    narrow = max(request.heads.key_width, request.heads.value_width) <= WIDEST
    plain = not request.dropout and request.dtype != torch.float64
    return request.device.type == "cuda" and plain and narrow and request.sight.queries.length >= FEWEST_QUERIES


def mask_function(sight: Sight) -> Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]:
    def mask(row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        allowed = sight.allows(*_tokens(sight, sight.regular, row, query, key))
        return key >= 0 if allowed is None else allowed

    return mask


def score_function(sight: Sight) -> Callable[[Tensor, Tensor, Tensor, Tensor, Tensor], Tensor] | None:
    if (positional := sight.positional) is None:
        return None

    def score(score: Tensor, row: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        of_query, of_key = _tokens(sight, sight.regular and sight.counted, row, query, key)
        return score + positional.bias(head, of_query.positions, of_key.positions)

    return score


def _tokens(sight: Sight, by_column: bool, row: Tensor, query: Tensor, key: Tensor) -> tuple[Span, Span]:
    """The facts about one query and one key. When columns say it all, the kernel need load nothing."""
    if by_column:
        query = query + sight.offset if sight.offset else query
        return Span(query, query), Span(key, key)
    return _token(sight.queries, row, query), _token(sight.keys, row, key)


def _token(span: Span, row: Tensor, column: Tensor) -> Span:
    return span.map(lambda t: t[0][column] if len(t) == 1 else t[row, column])


def block_mask(request: Request) -> BlockMask:
    sight = request.sight
    facts = [t for s in (sight.queries, sight.keys) for t in (s.order, s.mask, s.documents, s.marks) if t is not None]
    rows = None if sight.regular else max(len(t) for t in facts)
    lengths = sight.queries.length, sight.keys.length
    blocks: BlockMask = _run(create_block_mask, request, mask_function(sight), rows, None, *lengths, request.device)
    return blocks


def kernel(request: Request, blocks: BlockMask) -> Kernel:
    score, grouped = score_function(request.sight), request.heads.query != request.heads.key_value

    def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        tensors = [
            F.pad(t, (0, NARROWEST - t.shape[-1])) if t.shape[-1] < NARROWEST else t for t in (query, key, value)
        ]
        out: Tensor = _run(flex_attention, request, *tensors, score, blocks, request.scale, grouped)
        return out[..., : value.shape[-1]]

    return attend


def _run(function: Callable[..., Any], request: Request, *arguments: Any) -> Any:
    """Both of FlexAttention's functions are quadratic unless compiled. On a CPU only tests call them."""
    if torch.compiler.is_compiling() or request.device.type != "cuda":
        return function(*arguments)
    with recompile_limit(RECOMPILES):
        return _compiled(function)(*arguments)


@cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, fullgraph=True)
