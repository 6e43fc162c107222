"""Published changes to the Transformer, as plugins for plugformer."""

from pathlib import Path

import plugformer
from plugformer_ideas.canon import Canon
from plugformer_ideas.cope import ContextualPositions
from plugformer_ideas.deepnorm import DeepNorm
from plugformer_ideas.forgetting import ForgetGate
from plugformer_ideas.hyper_connections import HyperConnections
from plugformer_ideas.kv_sharing import CrossLayerAttention
from plugformer_ideas.multi_token import MultiToken
from plugformer_ideas.sigmoid_attention import SigmoidAttention
from plugformer_ideas.value_residual import ValueResidual

PLUGFORMER_CONTRACT = 2


@plugformer.hookimpl
def plugformer_register(registry: plugformer.Registrar) -> None:
    registry.add("modifier", "forgetting", ForgetGate)
    registry.add("modifier", "value_residual", ValueResidual)
    registry.add("attention", "kv_sharing", CrossLayerAttention)
    registry.add("attention", "sigmoid", SigmoidAttention)
    registry.add("attention", "cope", ContextualPositions)
    registry.add("block", "canon", Canon)
    registry.add("block", "hyper_connections", HyperConnections)
    registry.add("block", "deepnorm", DeepNorm)
    registry.add("head", "multi_token", MultiToken)
    registry.add_configs(Path(__file__).parent / "conf")
