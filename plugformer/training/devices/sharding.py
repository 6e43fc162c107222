"""A model's weights on the ranks: a copy on each under DDP, or a slice on each under FSDP."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from plugformer.components.architectures import Model
from plugformer.components.weights import is_plain
from plugformer.training.devices.hardware import Hardware
from plugformer.training.devices.parallel import Ranks


def shard(model: Model, ranks: Ranks, hardware: Hardware) -> None:
    """Move the weights to the device. Under FSDP each rank keeps a slice, and gathers one layer at a time.

    A layer's matrices are gathered in the type that autocast would cast them to. FSDP has one type for all that
    it gathers together, so the layers' vectors (norm weights, biases, decay rates) go in float32 with the
    embeddings and the head. Inputs keep their types, and gradients are reduced in float32.
    """
    if ranks.sharded:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        mesh = init_device_mesh(hardware.device.type, (ranks.size,))
        layers = {layer: _matrices(layer) for stack in model.stacks for layer in stack.layers}
        fully_shard(model, mesh=mesh, reshard_after_forward=True, ignored_params=set().union(*layers.values()))
        for layer, matrices in layers.items():
            dtype = hardware.dtype if matrices <= _autocast_weights(layer) else torch.float32
            policy = MixedPrecisionPolicy(dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
            layer.register_forward_hook(torch.compiler.disable(_outlive_weights))  # before FSDP's own hook
            fully_shard(layer, mesh=mesh, mp_policy=policy, ignored_params=set(layer.parameters()) - matrices)
    model.to(hardware.device)


def replicate(forward: Any, ranks: Ranks) -> Any:
    if ranks.parallel != "ddp":
        return forward
    # A plugin may leave parameters idle in a step, as a mixture of experts does.
    return nn.parallel.DistributedDataParallel(forward, find_unused_parameters=True)


def accumulating(forward: Any, ranks: Ranks, *, last: bool) -> AbstractContextManager[Any]:
    """Around one micro-batch's passes, so that the ranks' gradients are reduced after the `last` alone."""
    return forward.no_sync() if ranks.parallel == "ddp" and not last else nullcontext()


def _matrices(layer: nn.Module) -> set[nn.Parameter]:
    return {parameter for parameter in layer.parameters() if sum(size > 1 for size in parameter.shape) > 1}


def _autocast_weights(layer: nn.Module) -> set[Tensor]:
    """The weights that are sure to be used only through autocast: those of the built-in parts' linear layers.

    A plugin may need its own in float32, as a router or a matrix of decay rates does.
    """
    parts = (part for part in layer.modules() if type(part).__module__.startswith("plugformer.components."))
    children = (child for part in parts for child in part.children())
    return {child.weight for child in children if isinstance(child, nn.Linear) and is_plain(child)}


def _outlive_weights(layer: nn.Module, inputs: tuple[Any, ...], out: Tensor) -> Tensor | None:
    """Let published tensors outlive a layer's gathered weights.

    FSDP frees those after the layer, so a published weight is copied. It gathers them again when the gradient reaches
    the layer's output. Autograd goes from the newest operation to the oldest, so a copy of the output comes first.
    """
    entries = inputs[1].shared.exchange.entries
    weights = {parameter.untyped_storage().data_ptr() for parameter in layer.parameters()} if entries else set()
    for key, value in entries.items():
        if isinstance(value, Tensor) and value.untyped_storage().data_ptr() in weights:
            entries[key] = value.clone()
    return out.clone() if entries else None


def whole(tensor: Tensor) -> Tensor:
    """A tensor that may be sharded, in full. Every rank must ask."""
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def shard_like(like: Any, tensor: Tensor) -> Tensor:
    """This rank's part of a tensor that every rank holds in full."""
    if not hasattr(like, "placements"):
        return tensor
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(tensor.contiguous(), like.device_mesh, like.placements, src_data_rank=None)
