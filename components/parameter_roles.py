"""What a parameter is, by its shape, its module and its place in the model."""

from torch import nn

from plugformer.components.sequence_ops import CausalConv
from plugformer.components.weights import InitialisedLayer
from plugformer.registry.contracts.training import ParameterRole

CONVOLUTIONS = (CausalConv, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)


def role_of(name: str, parameter: nn.Parameter, owner: nn.Module) -> ParameterRole:
    if sum(size > 1 for size in parameter.shape) < 2:
        return "vector"
    if isinstance(owner, InitialisedLayer):
        return owner.role
    if isinstance(owner, CONVOLUTIONS):
        return "filter"
    if isinstance(owner, nn.Embedding) or name.startswith("embedding.") or ".positionals." in name:
        return "embedding"
    return "hidden" if ".layers." in name or not name.startswith("head.") else "head"
