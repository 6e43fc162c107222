"""One-token steps of a cached model: called directly, or replayed from a CUDA graph or a CPU's tape."""

from collections.abc import Callable

import torch
from torch import Tensor

from plugformer.components.cache.kv_cache import Cache
from plugformer.components.kernels.snapshot import WeightSnapshot
from plugformer.components.kernels.tape import Tape
from plugformer.components.kernels.torch_internals import hooked
from plugformer.components.model.network import Network
from plugformer.components.precision import autocast_dtype
from plugformer.registry.contracts.optional import claim

REPLAY_FROM = 16
"""Recording costs a few steps' time, so shorter generations go without."""
TAPE_STEPS, TAPE_TOKENS = 64, 1024
"""A tape attends over every slot that it will fill, so it lasts this many steps, or tokens in all rows, at most."""
SETTLED = 6
"""Once a search starts dropping rows, it is recorded again only after this many steps without a drop."""


def steps_for(model: Network, cache: Cache, count: int) -> "Steps":
    if count < REPLAY_FROM or not replayable(model):
        return Steps(model, cache)
    if model.device.type == "cuda":
        return GraphedSteps(model, cache)
    on_cpu = model.device.type == "cpu" and autocast_dtype(model.device) is None  # a tape would miss its switching
    return (TapedSteps if on_cpu else Steps)(model, cache)


def replayable(model: Network) -> bool:
    """A replay skips all Python, hooks included, so every part but PyTorch's own must claim `graph_safe = True`."""
    parts = [*model.modules(), *(wiring.backend for stack in model.stacks for wiring in stack.wirings)]
    safe = all(claim(part, "graph_safe", False) or _is_pytorchs(part) for part in parts)
    return safe and not any(map(hooked, model.modules()))


def _is_pytorchs(part: object) -> bool:
    return type(part).__module__.startswith("torch.") and getattr(part, "graph_safe", True)


class Steps:
    def __init__(self, model: Network, cache: Cache) -> None:
        self.model, self.cache = model, cache

    def __call__(self, tokens: Tensor) -> Tensor:
        """[rows, 1] tokens to [rows, vocabulary] logits."""
        logits: Tensor = self.model(tokens, cache=self.cache).logits[:, -1]
        return logits


class RecordedSteps(Steps):
    """A recording holds the model as it was, and the caller's code may change the model between any two steps."""

    snapshot: WeightSnapshot | None = None
    possible = True

    def outdated(self) -> bool:
        """True once after each change."""
        if self.snapshot is None or not self.snapshot.changed():
            return False
        self.snapshot = None
        return True

    def may_record(self) -> bool:
        self.possible = self.possible and replayable(self.model)
        return self.possible


class TapedSteps(RecordedSteps):
    """Records a step, and replays it while the rows stay as many and the slots that it sees suffice."""

    def __init__(self, model: Network, cache: Cache) -> None:
        super().__init__(model, cache)
        self.tally: Tensor | None = None
        self.replay: Callable[[Tensor], Tensor] | None = None
        self.horizon = self.wait = 0

    def __call__(self, tokens: Tensor) -> Tensor:
        cache = self.cache
        if self.tally is not cache.tally["count"]:  # the first step, or the cache has new tensors
            self.tally, self.replay, self.wait = cache.tally["count"], None, 0 if self.tally is None else SETTLED
        if self.outdated():
            self.replay, self.wait = None, SETTLED
        if self.replay is not None and cache.length < self.horizon:
            cache.count_replayed_step()
            return self.replay(tokens)
        steps = min(TAPE_STEPS, TAPE_TOKENS // len(tokens))
        if self.wait or steps < REPLAY_FROM or not self.may_record():
            self.wait = max(0, self.wait - 1)
            return super().__call__(tokens)
        self.horizon = cache.length + steps
        with cache.static_up_to(self.horizon):
            tape = Tape(super().__call__, tokens)
        self.replay, self.possible, self.snapshot = tape.program(), tape.faithful, WeightSnapshot(self.model)
        return tape.result


class GraphedSteps(RecordedSteps):
    """Runs one step to warm up, records the next, and replays that for as long as the rows stay as many."""

    def __init__(self, model: Network, cache: Cache) -> None:
        super().__init__(model, cache)
        self.stream = torch.cuda.Stream(model.device)
        self.tally: Tensor | None = None
        self.graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, tokens: Tensor) -> Tensor:
        if self.outdated():
            self.tally = self.graph = None
        if self.graph is None and not self.may_record():
            return super().__call__(tokens)
        self.cache.make_static()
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
                self.snapshot = WeightSnapshot(self.model)
            else:
                self.tokens.copy_(tokens)
                self.cache.count_replayed_step()
            self.graph.replay()
            return self.logits.clone()
