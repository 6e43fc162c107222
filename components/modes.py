"""What may be done with a tensor in the present mode: reading its values, or passing it to our own CPU kernels."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from plugformer.components.torch_internals import transformed, version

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
    """False while compiling, recording or under `torch.func`, and on the meta device, where reading would break the
    graph or fail. On a GPU it is false with gradients or for one token, where every step would wait for the device."""
    if _values_unavailable(tensor):
        return False
    return tensor.is_cpu or (tensor.shape[-1] > 1 and not torch.is_grad_enabled())


def left_to_device(tensor: Tensor) -> bool:
    """Whether values that are not `readable` can still be checked, by an assertion that runs on the GPU."""
    return not _values_unavailable(tensor) and not readable(tensor)


def _values_unavailable(tensor: Tensor) -> bool:
    return torch.compiler.is_compiling() or tensor.is_meta or _recording.get() or transformed()


def plain_cpu(*tensors: Tensor) -> bool:
    """Whether these are ordinary float32 CPU tensors, with nothing at work that needs PyTorch's own operators."""
    for tensor in tensors:
        if not tensor.is_cpu or tensor.dtype != torch.float32 or type(tensor) not in (Tensor, nn.Parameter):
            return False
    return not (torch.compiler.is_compiling() or transformed())


_originals = WeakIdKeyDictionary()


def moved(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor` on the device. The caller must not change the original afterwards."""
    copy = tensor.to(device, non_blocking=True)
    if tensor.is_cpu and not copy.is_cpu and version(copy) is not None:
        _originals[copy] = tensor, version(copy)
    return copy


def sent(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor` on the device, with no wait where it goes from the host to a GPU. The original is free to change."""
    if device.type != "cuda" or not tensor.is_cpu or not known_to_host(tensor):
        return tensor.to(device)
    pinned = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
    return pinned.copy_(tensor).to(device, non_blocking=True)


def known_to_host(tensor: Tensor) -> bool:
    """In a pass on a GPU: whether `on_host` has its values. A graph that is being captured will be run on others."""
    return not _values_unavailable(tensor) and on_host(tensor).is_cpu and not torch.cuda.is_current_stream_capturing()


def on_host(tensor: Tensor) -> Tensor:
    """The same values on the host, if it came through `moved` and has not changed since. Otherwise, itself."""
    if torch.compiler.is_compiling() or tensor.is_cpu or tensor not in _originals:
        return tensor
    original: Tensor
    original, as_moved = _originals[tensor]
    return original if version(tensor) == as_moved else tensor


def has_shape(tensor: Tensor, *shapes: Sequence[int]) -> bool:
    """Whether it has one of them. With `in`, torch.compile takes a dynamic size to differ from an equal fixed one."""
    return any(
        tensor.ndim == len(shape) and all(size == wanted for size, wanted in zip(tensor.shape, shape, strict=True))
        for shape in shapes
    )
