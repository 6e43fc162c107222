"""Running a model that is too large for the host, by reading each layer's matrices for the time of its call."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from plugformer.components.architectures import Model
from plugformer.components.weights import tensors_of
from plugformer.composition.builder import assemble
from plugformer.composition.holding import Holder, layer_matrices, release
from plugformer.composition.spec import ModelSpec
from plugformer.registry.catalog import Registry


def streamed(spec: ModelSpec, registry: Registry, read: Callable[[str], Tensor]) -> Model:
    """A model on the CPU, for passes without gradients. `read` gives a tensor by its name in `tensors_of`."""
    with torch.device("cpu"):
        model = assemble(spec, registry, holder=_Releasing())
    layers, tensors = layer_matrices(model), tensors_of(model)
    names, in_layers = {tensor: name for name, tensor in tensors.items()}, set().union(*layers.values())
    for name, tensor in tensors.items():
        if tensor not in in_layers:
            tensor.data = read(name)

    def load(released: dict[str, nn.Parameter], layer: nn.Module, *_: object) -> None:
        _assign(layer, {name: nn.Parameter(read(names[matrix]), False) for name, matrix in released.items()})

    def unload(released: dict[str, nn.Parameter], layer: nn.Module, *_: object) -> None:
        _assign(layer, released)

    for layer, matrices in layers.items():
        released = {name: p for name, p in layer.named_parameters(remove_duplicate=False) if p in matrices}
        layer.register_forward_pre_hook(partial(load, released), prepend=True)
        layer.register_forward_hook(partial(unload, released))
    return model.eval()


def _assign(layer: nn.Module, matrices: dict[str, nn.Parameter]) -> None:
    """The parameters are replaced, and not their values, since the layer may have published one to a later layer."""
    layer.load_state_dict(matrices, strict=False, assign=True)


class _Releasing(Holder):
    def take(self, layer: nn.Module, matrices: set[nn.Parameter]) -> None:
        for matrix in matrices:
            release(matrix)
