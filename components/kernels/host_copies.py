"""The host's copy of a batch that has gone to a GPU. Reading that costs nothing, and reading the GPU's stalls it."""

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from plugformer.components.kernels.torch_internals import version

_originals = WeakIdKeyDictionary()


def moved(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor` on the device. The caller must not change the original afterwards."""
    copy = tensor.to(device, non_blocking=True)
    if tensor.is_cpu and not copy.is_cpu and version(copy) is not None:
        _originals[copy] = tensor, version(copy)
    return copy


def on_host(tensor: Tensor) -> Tensor:
    """The same values on the host, if it came through `moved` and has not changed since. Otherwise, itself."""
    if torch.compiler.is_compiling() or tensor.is_cpu or tensor not in _originals:
        return tensor
    original: Tensor
    original, as_moved = _originals[tensor]
    return original if version(tensor) == as_moved else tensor
