"""Choosing how a generation takes its steps: from CUDA graphs, from a tape, or by calling the model."""

from plugformer.components.cache.kv_cache import Cache
from plugformer.components.cache.reusable_cache import ReusableCache
from plugformer.components.generation import graphed_steps, steps
from plugformer.components.model.network import Network
from plugformer.components.precision import autocast_dtype


def cache_for(model: Network, rows: int, length: int, count: int, user: object) -> Cache:
    """An empty cache for `count` steps, which is `user`'s for as long as that lives."""
    if count >= steps.REPLAY_FROM and graphed_steps.can_graph(model):
        return graphed_steps.kept_cache(model, rows, length, user)
    return model.new_cache(rows, length)


def steps_for(model: Network, cache: Cache, count: int) -> steps.Steps:
    if count < steps.REPLAY_FROM:
        return steps.Steps(model, cache)
    if isinstance(cache, ReusableCache) and graphed_steps.can_graph(model):
        return graphed_steps.GraphedSteps(model, cache)
    on_cpu = model.device.type == "cpu" and autocast_dtype(model.device) is None  # a tape does not replay autocast
    return (steps.TapedSteps if on_cpu and steps.replayable(model) else steps.Steps)(model, cache)
