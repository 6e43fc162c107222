"""Example components for plugformer."""

from pathlib import Path

import plugformer
from plugformer_extras.block_local import BlockLocal
from plugformer_extras.dyt import DynamicTanh
from plugformer_extras.experts import MixtureOfExperts
from plugformer_extras.linear_attention import LinearAttention
from plugformer_extras.log_distance import LogDistance
from plugformer_extras.min_p import MinP

PLUGFORMER_CONTRACT = 1


@plugformer.hookimpl
def plugformer_register(registry: plugformer.Registrar) -> None:
    registry.add("norm", "dyt", DynamicTanh)
    registry.add("positional", "log_distance", LogDistance)
    registry.add("attention", "linear", LinearAttention)
    registry.add("pattern", "block_local", BlockLocal)
    registry.add("feedforward", "moe", MixtureOfExperts)
    registry.add("decoding", "min_p", MinP)
    registry.add_configs(Path(__file__).parent / "conf")
