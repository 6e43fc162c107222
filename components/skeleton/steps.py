"""One-token steps of a cached model: called directly, or replayed as a CUDA graph."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from plugformer.components.precision import autocast_dtype
from plugformer.components.skeleton.cache import Cache

if TYPE_CHECKING:
    from plugformer.components.skeleton.model import Model


class Steps:
    def __init__(self, model: "Model", cache: Cache) -> None:
        self.model, self.cache = model, cache

    def __call__(self, tokens: Tensor) -> Tensor:
        """[rows, 1] tokens to [rows, vocabulary] logits."""
        logits: Tensor = self.model(tokens, cache=self.cache).logits[:, -1]
        return logits


class GraphedSteps(Steps):
    """Runs one step to warm up, records the next, and replays that for as long as the rows stay as many."""

    def __init__(self, model: "Model", cache: Cache) -> None:
        super().__init__(model, cache)
        self.stream = torch.cuda.Stream(model.device)
        self.tally: Tensor | None = None
        self.graph: torch.cuda.CUDAGraph | None = None

    @staticmethod
    def suit(model: "Model") -> bool:
        """A part from outside may read values on the host, so it must opt in by setting `graph_safe = True`."""
        parts = [*model.modules(), *(wiring.backend for stack in model.stacks for wiring in stack.wirings)]
        ours = ("torch.", "plugformer.")
        return all(getattr(part, "graph_safe", type(part).__module__.startswith(ours)) for part in parts)

    def __call__(self, tokens: Tensor) -> Tensor:
        self.cache.static = True
        device, dtype = tokens.device, autocast_dtype(tokens.device)
        # Autocast's cached weight copies would be freed under the graph.
        with torch.cuda.device(device), torch.autocast("cuda", dtype, dtype is not None, cache_enabled=False):
            if self.tally is not self.cache.tally["count"]:  # the first step, or the cache has new tensors
                self.tally, self.graph = self.cache.tally["count"], None
                self.stream.wait_stream(torch.cuda.current_stream())
                with torch.cuda.stream(self.stream):
                    logits = super().__call__(tokens)
                torch.cuda.current_stream().wait_stream(self.stream)
                return logits.clone()
            if self.graph is None:
                self.tokens, self.graph = tokens.clone(), torch.cuda.CUDAGraph()
                with torch.cuda.graph(self.graph, stream=self.stream):
                    self.logits = super().__call__(self.tokens)
            else:
                self.tokens.copy_(tokens)
                self.cache.length += 1
            self.graph.replay()
            return self.logits.clone()
