"""Choosing between FlexAttention and the block path."""

from functools import partial

import torch

from plugformer.components.kernels import dense_attention
from plugformer.components.kernels.online_softmax import tiled
from plugformer.components.kernels.tiling import NO_WEIGHTS, OPEN_LENGTH, fits_one_tile, open_length, strips_from_shape
from plugformer.components.kernels.torch_internals import transformed
from plugformer.plugins.sparse import flex, narrow
from plugformer.plugins.sparse.arrangement import arrange
from plugformer.plugins.sparse.block_layout import occupied_strips
from plugformer.plugins.sparse.mask_cache import cached_mask
from plugformer.registry.contracts.backend import Backend, Kernel, Request

SHORT = 256
"""With no more queries than this there is too little to skip to pay for looking."""


class Sparse(Backend):
    """Visits only the tiles that hold a visible pair: by compiled FlexAttention on CUDA, and in blocks elsewhere."""

    opts_in = frozenset({"score_mod", "return_lse"})
    graph_safe = True

    def declines(self, request: Request) -> str | None:
        if open_length(request):
            return OPEN_LENGTH
        return None if request.weights is None else NO_WEIGHTS

    def preference(self, request: Request) -> float:
        sight = request.sight
        gains = sight.pattern is not None or sight.keys.documents is not None
        if flex.serves(request):  # which also beats tiles in eager PyTorch
            triangular = sight.regular and not sight.offset  # the only causal mask that fused kernels take
            unfused = sight.positional is not None or len(request.extras) > 0
            gains = gains or unfused or (sight.causal and not triangular)
        return 20 if gains and sight.queries.length > SHORT else 5

    def kernel_name(self, request: Request) -> str:
        return "sparse: FlexAttention" if flex.serves(request) else "sparse: blocks"

    def plan(self, request: Request) -> Kernel:
        sight = request.sight
        flexible = flex.serves(request)
        opaque = torch.compiler.is_compiling() or sight.queries.order.is_meta or transformed()
        if sight.queries.length == 1:  # one row of scores, and a step that can be replayed
            return partial(dense_attention.attend, request)
        brief = len(request.extras) > 0 and fits_one_tile(request)
        if not flexible and (brief or opaque):
            return tiled(request, strips_from_shape(request))
        arrangement = arrange(sight)
        arranged = arrangement.of(request)
        if flexible:
            blocks = cached_mask(request, "flex", lambda: flex.block_mask(arranged))
            return arrangement.around(flex.kernel(arranged, blocks))
        strips = cached_mask(request, "blocks", lambda: occupied_strips(arranged))
        return arrangement.around((narrow.kernel if narrow.serves(arranged, strips) else tiled)(arranged, strips))
