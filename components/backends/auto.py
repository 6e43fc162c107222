"""Choosing a backend for each request."""

from collections.abc import Mapping

from plugformer.components.fast_paths import allowed
from plugformer.registry.contracts.backend import Backend, Kernel, Request, refusal


class Auto(Backend):
    """The fastest installed backend that can serve each request. It chooses by rule, never by timing."""

    opts_in = frozenset({"score_mod", "return_lse", "chosen", "bidirectional"})
    graph_safe = True

    def __init__(self, backends: Mapping[str, Backend]) -> None:
        self.backends = dict(backends)

    def declines(self, request: Request) -> str | None:
        reasons = {name: refusal(backend, request) for name, backend in self.backends.items()}
        if any(reason is None for reason in reasons.values()):
            return None
        return "; ".join(f"{name}: {reason}" for name, reason in reasons.items())

    def choose(self, request: Request) -> str:
        able = [name for name, backend in self.backends.items() if refusal(backend, request) is None]
        able = [name for name in able if allowed(f"backend={name}")] or able
        best = able[0]
        for name in able[1:]:  # torch.compile cannot trace max() with a key
            if self.backends[name].preference(request) > self.backends[best].preference(request):
                best = name
        return best

    def kernel_name(self, request: Request) -> str:
        return self.backends[self.choose(request)].kernel_name(request)

    def plan(self, request: Request) -> Kernel:
        return self.backends[self.choose(request)].plan(request)
