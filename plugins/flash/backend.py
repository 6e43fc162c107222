"""Choosing between a fused kernel, tiles and, for a short sequence, plain products."""

from plugformer.components.kernels.online_softmax import tiled
from plugformer.components.kernels.tiling import NO_WEIGHTS, OPEN_LENGTH, open_length
from plugformer.plugins.flash import fused, short
from plugformer.plugins.flash.masks import form_of
from plugformer.registry.contracts.backend import Backend, Kernel, Request


class Flash(Backend):
    """PyTorch's fused kernels where they apply, and tiles with an online softmax elsewhere. Never quadratic."""

    opts_in = frozenset({"score_mod", "return_lse"})
    graph_safe = True

    def declines(self, request: Request) -> str | None:
        if open_length(request) and (request.extras or form_of(request.sight) == "masked"):
            return OPEN_LENGTH
        return None if request.weights is None else NO_WEIGHTS

    def preference(self, request: Request) -> float:
        return 10

    def kernel_name(self, request: Request) -> str:
        if short.serves(request):
            return f"flash: {short.NAME}"
        obstacle = fused.obstacle(request)
        return f"flash: {fused.name(request)}" if obstacle is None else f"flash: tiles, for {obstacle}"

    def plan(self, request: Request) -> Kernel:
        if short.serves(request):
            return short.plan(request)
        return fused.plan(request) if fused.obstacle(request) is None else tiled(request)
