"""Handing a recurrence to flash-linear-attention."""

import re
import warnings
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor

from plugformer.registry.contracts.scan import Recurrence, Scan
from plugformer.registry.errors import PluginWarning

WIDTHS = (32, 64, 128, 256)
"""The key and value widths that are accepted. The library's kernels work in tiles, and its own models use these."""
MIN_LOG_DECAY = -40.0
"""Stands for minus infinity, which the kernels' running sums cannot hold. exp(-40) is far under any rounding."""


class FlashLinearAttention(Scan):
    """The Triton kernels of flash-linear-attention (FLA), on CUDA in bfloat16.

    It gives the results of `recurrent`, and needs `pip install "plugformer[fla]"`.
    """

    def declines(self, recurrence: Recurrence) -> str | None:
        if torch.compiler.is_compiling():
            return "its kernels would break the graph of torch.compile."
        if not suits_device(recurrence.value):
            return "it needs a CUDA card from Ampere on."
        if matmul_dtype(recurrence) != torch.bfloat16:
            return "it needs precision=bfloat16."
        if recurrence.key.shape[3] not in WIDTHS or recurrence.value.shape[3] not in WIDTHS:
            return f"it needs keys and values of a width from {WIDTHS}."
        if library() is None:
            return 'it needs `pip install "plugformer[fla]"`.'
        if torch.is_grad_enabled() and miscompiles(recurrence.value.device):
            return "on Hopper cards, Triton from 3.4 to 3.7.0 gets its gradients wrong. Upgrade Triton."
        return None

    def preference(self, recurrence: Recurrence) -> float:
        return 20

    def __call__(self, recurrence: Recurrence) -> tuple[Tensor, Tensor]:
        """The library wants tokens before heads, and its older releases a key head for each value head."""
        r = recurrence
        group_size = recurrence.value.shape[1] // recurrence.key.shape[1]
        tensors = {
            "q": r.query.repeat_interleave(group_size, 1),
            "k": r.key.repeat_interleave(group_size, 1),
            "v": r.value,
        }
        tensors = {name: tensor.to(matmul_dtype(r)) for name, tensor in tensors.items()}
        tensors["g"] = r.log_decay.clamp(min=MIN_LOG_DECAY)
        if r.beta is not None:
            tensors["beta"] = r.beta
        kernel = library().chunk_simple_gla if r.beta is None else library().chunk_gated_delta_rule
        arguments = {name: tensor.transpose(1, 2).contiguous() for name, tensor in tensors.items()}
        out, state = kernel(**arguments, scale=1.0, initial_state=r.state, output_final_state=True)
        return out.transpose(1, 2), state


def suits_device(tensor: Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.get_device_capability(tensor.device)[0] >= 8


def miscompiles(device: torch.device) -> bool:
    """Whether Triton gets the gradients wrong on this card. The library's own check waits for the backward pass."""
    if device.type != "cuda" or torch.cuda.get_device_capability(device)[0] != 9:
        return False
    return (3, 4) <= tuple(map(int, re.findall(r"\d+", import_module("triton").__version__)[:3])) < (3, 7, 1)


def matmul_dtype(recurrence: Recurrence) -> torch.dtype:
    """The narrowest type of query, key and value. A mixer may keep some in float32, for the kernels that use that."""
    return min(
        (x.dtype for x in (recurrence.query, recurrence.key, recurrence.value)), key=lambda dtype: dtype.itemsize
    )


@cache
def library() -> Any:
    """`fla.ops`, or None. It is imported when a GPU first needs it, since that takes seconds."""
    if find_spec("fla") is None:
        return None
    try:
        return import_module("fla.ops")
    except Exception as error:  # Triton raises all sorts
        warnings.warn(f"flash-linear-attention is left unused, since it failed to load: {error!r}", PluginWarning, 2)
        return None
