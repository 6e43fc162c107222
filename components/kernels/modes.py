"""What may be done with a tensor in the present mode: reading its values, or passing it to our own CPU kernels."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor, nn

from plugformer.components.kernels.torch_internals import transformed

_recording = ContextVar("recording", default=False)


@contextmanager
def unreadable() -> Iterator[None]:
    """For a step that is being recorded, and will be replayed on other values."""
    token = _recording.set(True)
    try:
        yield
    finally:
        _recording.reset(token)


def readable(tensor: Tensor) -> bool:
    """False while compiling, recording or under `torch.func`, on the meta device, and for one token on an accelerator.

    Reading there would break the graph, fail, or make every decoding step wait for the device.
    """
    if torch.compiler.is_compiling() or tensor.is_meta or _recording.get() or transformed():
        return False
    return tensor.is_cpu or tensor.shape[-1] > 1


def plain_cpu(*tensors: Tensor) -> bool:
    """Whether these are ordinary float32 CPU tensors, with nothing at work that needs PyTorch's own operators."""
    for tensor in tensors:
        if not tensor.is_cpu or tensor.dtype != torch.float32 or type(tensor) not in (Tensor, nn.Parameter):
            return False
    return not (torch.compiler.is_compiling() or transformed())
