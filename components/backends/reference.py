"""Attention as its formula. Every other backend is tested against this one."""

from functools import partial

from plugformer.components.kernels.dense_attention import attend
from plugformer.registry.contracts.backend import Backend, Kernel, Request


class Reference(Backend):
    """Eager attention: softmax(scale q k^T + bias + mask) v, with the whole score matrix in memory.

    That matrix is [batch, heads, queries, keys]. No other bundled backend can return the attention weights.
    """

    opts_in = frozenset({"score_mod", "return_lse", "chosen", "bidirectional"})
    graph_safe = True
    scan_kernel = "recurrent"

    def preference(self, request: Request) -> float:
        return 0

    def plan(self, request: Request) -> Kernel:
        return partial(attend, request)
