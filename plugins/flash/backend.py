"""Choosing between a fused SDPA kernel, the variable-length one, tiles and, for a short sequence, plain matmuls."""

from plugformer.components.kernels.online_softmax import tiled
from plugformer.components.kernels.tiling import DYNAMIC_LENGTH, NO_WEIGHTS, has_dynamic_length
from plugformer.plugins.flash import fused, short, varlen
from plugformer.plugins.flash.masks import mask_kind
from plugformer.registry.contracts.backend import Backend, Kernel, Request


class Flash(Backend):
    """FlashAttention: exact attention in memory that is linear in the length (Dao et al. 2022).

    It uses the fused kernels of `F.scaled_dot_product_attention` (SDPA) where they apply, and elsewhere an online
    softmax over tiles, written in PyTorch. On a GPU, packed documents, padding and sliding windows go to the
    variable-length kernel, which needs no mask.
    """

    opts_in = frozenset({"score_mod", "return_lse", "chosen", "bidirectional"})
    graph_safe = True

    def declines(self, request: Request) -> str | None:
        if has_dynamic_length(request) and (request.extras or mask_kind(request.sight) == "masked"):
            return DYNAMIC_LENGTH
        return None if request.weights is None else NO_WEIGHTS

    def preference(self, request: Request) -> float:
        return 20.5 if varlen.serves(request) else 10  # `sparse` offers 20 for the same requests

    def kernel_name(self, request: Request) -> str:
        if short.serves(request):
            return f"flash: {short.NAME}"
        if varlen.serves(request):
            return f"flash: {varlen.NAME}"
        obstacle = fused.obstacle(request)
        return f"flash: {fused.name(request)}" if obstacle is None else f"flash: tiles, for {obstacle}"

    def plan(self, request: Request) -> Kernel:
        if short.serves(request):
            return short.plan(request)
        if varlen.serves(request):
            return varlen.plan(request)
        return fused.plan(request) if fused.obstacle(request) is None else tiled(request)
