"""Exact attention in linear memory: an online softmax over tiles, recomputed in the backward pass.

The method is that of Milakov and Gimelshein 2018 and Dao et al. 2022. Scores are kept in base 2, because exp2
is several times faster than exp on a CPU and has no slow path for -inf.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from plugformer.components.kernels import dense_attention
from plugformer.components.kernels.tile_bias import tile_bias
from plugformer.components.kernels.tiling import Strip, Tile, penalty_of
from plugformer.components.precision import without_autocast
from plugformer.registry.contracts.backend import Kernel, Request
from plugformer.registry.errors import BackendError

LOG2_E = math.log2(math.e)
NEGLIGIBLE = -60.0
"""Weights below 2^this of their row's largest become zero. They are far under rounding error, and products of
them would be subnormal numbers, which processors handle very slowly."""


def tiled(request: Request, strips: Sequence[Strip]) -> Kernel:
    """A kernel that visits only `strips`, which must cover every visible pair once."""
    if torch.compiler.is_compiling():
        return partial(_traceable, request, strips)

    def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        bias = request.bias_parameters
        out: Tensor = OnlineSoftmax.apply(request, strips, query, key, value, *bias)  # type: ignore[no-untyped-call]
        return out

    return attend


class Scores:
    """The tiles of one call. Query heads that share keys are stacked as rows, so keys are never repeated."""

    def __init__(self, request: Request, query: Tensor, key: Tensor, seed: int, parameters: list[Tensor]) -> None:
        self.request, self.query = request, query
        self.dtype = torch.promote_types(query.dtype, torch.float32)
        self.key = self.flat(key)
        self.bias = tile_bias(request, parameters)
        self.generator = None
        if request.dropout and not query.is_meta:
            self.generator = torch.Generator(query.device).manual_seed(seed)

    def flat(self, x: Tensor) -> Tensor:
        """[batch, heads, length, width] to [batch x key heads, rows, width]."""
        return x.to(self.dtype).reshape(self.request.batch * self.request.heads.key_value, -1, x.shape[-1])

    def by_head(self, x: Tensor) -> Tensor:
        """The inverse of `flat`, for a tensor with query rows."""
        return x.view(*self.query.shape[:2], -1, x.shape[-1])

    def rows(self, queries: slice) -> Tensor:
        return self.flat(self.query[:, :, queries]) * (self.request.scale * LOG2_E)

    def tile(self, rows: Tensor, queries: slice, tile: Tile) -> Tensor:
        scores = torch.bmm(rows, self.key[:, tile.keys].mT)
        if self.bias is not None:
            self.by_head(scores).add_(self.bias.tile(queries, tile.keys), alpha=LOG2_E)
        if tile.penalty is not None:
            self.by_head(scores).sub_(tile.penalty)
        elif tile.masked and (visible := self.request.sight.part(queries, tile.keys).mask()) is not None:
            self.by_head(scores).sub_(penalty_of(visible))
        return scores

    def kept(self, weights: Tensor) -> Tensor:
        """Dropout's factors for the next tile. The backward pass draws the same ones, in the same order."""
        keep = 1 - self.request.dropout
        return torch.empty_like(weights).bernoulli_(keep, generator=self.generator).div_(keep)


def _exponentiate(scores: Tensor, shift: Tensor) -> Tensor:
    return F.threshold(scores.sub_(shift), NEGLIGIBLE, -math.inf, inplace=True).exp2_()


class OnlineSoftmax(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, request: Request, strips: Sequence[Strip], query: Tensor, key: Tensor, value: Tensor, *bias: Tensor
    ) -> Tensor:
        seed = int(torch.randint(1 << 62, (), device="cpu")) if request.dropout else 0
        scores = Scores(request, query, key, seed, [])
        values = scores.flat(value)
        out = values.new_zeros(*query.shape[:3], value.shape[-1])
        log_total = values.new_zeros(*query.shape[:3], 1)
        floor = values.new_full((), torch.finfo(values.dtype).min)
        for strip in strips:
            rows = scores.rows(strip.queries)
            top, so_far = floor, None
            for tile in strip.tiles:
                weights = scores.tile(rows, strip.queries, tile)
                previous, top = top, torch.maximum(top, weights.amax(-1, keepdim=True))
                total = _exponentiate(weights, top).sum(-1, keepdim=True)
                if request.dropout:
                    weights *= scores.kept(weights)
                mixed = torch.bmm(weights, values[:, tile.keys])
                if so_far is not None:  # the earlier tiles were weighed against a lower maximum
                    fade = _exponentiate(previous, top)
                    total, mixed = total.addcmul_(so_far[0], fade), mixed.addcmul_(so_far[1], fade)
                so_far = total, mixed
            if so_far is not None:
                total = so_far[0].clamp_(min=1)  # at least 1 already, unless the query sees no key
                out[:, :, strip.queries] = scores.by_head(so_far[1].div_(total))
                log_total[:, :, strip.queries] = scores.by_head(total.log2_().add_(top))
        ctx.request, ctx.strips, ctx.seed, ctx.bias = request, strips, seed, list(bias)
        ctx.save_for_backward(query, key, value, out, log_total)
        return out.to(query.dtype)

    @staticmethod
    def backward(ctx: Any, out_grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, out, log_total = ctx.saved_tensors
        request = ctx.request
        with without_autocast(query.device), torch.no_grad():
            scores = Scores(request, query, key, ctx.seed, ctx.bias)
            values = scores.flat(value)
            query_grad = torch.empty_like(query)
            key_grad, value_grad = values.new_zeros(scores.key.shape), values.new_zeros(values.shape)
            for strip in ctx.strips:
                rows = scores.rows(strip.queries)
                upstream, outs, shift = (scores.flat(t[:, :, strip.queries]) for t in (out_grad, out, log_total))
                upstream = upstream.contiguous()
                mean = (upstream * outs).sum(-1, keepdim=True)
                rows_grad = rows.new_zeros(rows.shape)
                for tile in strip.tiles:
                    used = weights = _exponentiate(scores.tile(rows, strip.queries, tile), shift)
                    grad = torch.bmm(upstream, values[:, tile.keys].mT)
                    if request.dropout:
                        kept = scores.kept(weights)
                        used, grad = weights * kept, grad.mul_(kept)
                    grad.sub_(mean).mul_(weights)
                    value_grad[:, tile.keys].add_(torch.bmm(used.mT, upstream))
                    key_grad[:, tile.keys].add_(torch.bmm(grad.mT, rows), alpha=1 / LOG2_E)
                    rows_grad.baddbmm_(grad, scores.key[:, tile.keys], alpha=request.scale)
                    if ctx.bias and scores.bias is not None:
                        scores.bias.accumulate(strip.queries, tile.keys, scores.by_head(grad))
                query_grad[:, :, strip.queries] = scores.by_head(rows_grad)
            bias_grads = scores.bias.gradients() if ctx.bias and scores.bias is not None else []
        grads = [query_grad, key_grad.view(key.shape), value_grad.view(value.shape), *bias_grads]
        if torch.is_grad_enabled():
            grads = FirstOnly.apply(grads, out_grad, query, key, value, *ctx.bias)  # type: ignore[no-untyped-call]
        return None, None, *grads


class FirstOnly(torch.autograd.Function):
    """Ties gradients to what they depend on, and refuses to be differentiated.

    `once_differentiable` ties them to nothing, so `autograd.grad` would pass it by and return a wrong sum.
    """

    @staticmethod
    def forward(ctx: Any, grads: list[Tensor], *sources: Tensor) -> tuple[Tensor, ...]:
        return tuple(grad.detach() for grad in grads)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> None:
        raise BackendError("Tiled attention has no second derivative. Use backend=reference.")


def _traceable(request: Request, strips: Sequence[Strip], query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """For torch.compile, which cannot trace a backward pass that calls autograd: the formula on one strip at a
    time, recomputed in the backward pass. Memory stays linear, and the compiler fuses each strip."""
    outs = []
    for strip in strips:
        keys = slice(strip.tiles[0].keys.start, strip.tiles[-1].keys.stop)
        attend = partial(dense_attention.attend, replace(request, sight=request.sight.part(strip.queries, keys)))
        parts = query[:, :, strip.queries], key[:, :, keys], value[:, :, keys]
        outs.append(checkpoint(attend, *parts, use_reentrant=False) if request.gradients else attend(*parts))
    return torch.cat(outs, 2)
