"""When it is possible to branch on a tensor's values."""

import torch
from torch import Tensor


def readable(tensor: Tensor) -> bool:
    """False while compiling, on the meta device, and for a one-token step on an accelerator.

    Reading there would break the graph, fail, or make every decoding step wait for the device.
    """
    if torch.compiler.is_compiling() or tensor.is_meta:
        return False
    return tensor.is_cpu or tensor.shape[-1] > 1
