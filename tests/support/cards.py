"""CPU tensors that stand for those of a CUDA card, so that a CPU can test the choice of attention kernels."""

from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch.overrides import TorchFunctionMode

from . import cards_rules as rules
from .cards_kernels import Fault, run
from .cards_rules import CARDS, Card

__all__ = ["CARDS", "Call", "Card", "Fault", "on_card"]


@dataclass(frozen=True)
class Call:
    kernel: str  # flash, efficient, cudnn or math
    shapes: tuple  # of the query, the key and the value
    strides: tuple
    dtype: torch.dtype
    mask_shape: tuple | None
    causal: bool
    dropout: float


@contextmanager
def on_card(card, fresh=False):
    """Yields the list of calls to scaled_dot_product_attention. Takes a Card or its name.

    Enter `sdpa_kernel(..., set_priority=True)` inside this, since entering sets the card's default priority.
    `fresh` stands for a process that has made no call yet. Where cuDNN is preferred, its first call puts cuDNN first,
    over whatever priority the caller has set (priority_order in sdp_utils.cpp).
    Under CPU autocast the inputs are cast as CUDA autocast would cast them.
    """
    card, calls = CARDS.get(card, card), []

    def attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False):
        query, key, value, attn_mask = map(_autocast, (query, key, value, attn_mask))
        if not query.dtype == key.dtype == value.dtype:
            raise RuntimeError("query, key and value must have the same dtype")
        if attn_mask is not None and attn_mask.dtype not in (torch.bool, torch.float32, query.dtype):
            raise RuntimeError("attn_mask must be bool, float32 or of the query's dtype")
        if not all(t.numel() for t in (query, key, value)):
            return query.new_zeros(*query.shape[:-1], value.shape[-1]) + 0 * (query.sum() + key.sum() + value.sum())
        call = torch.backends.cuda.SDPAParams(query, key, value, attn_mask, dropout_p, is_causal, enable_gqa)
        if fresh and not calls and rules.prefers_cudnn(card):
            torch._C._set_sdp_priority_order(rules.CUDNN_FIRST)
        kernel = rules.KERNELS[rules.choose(card, call)][0]
        shapes, strides = zip(*((tuple(t.shape), t.stride()) for t in (query, key, value)), strict=True)
        mask_shape = None if attn_mask is None else tuple(attn_mask.shape)
        calls.append(Call(kernel, shapes, strides, query.dtype, mask_shape, is_causal, dropout_p))
        with torch.autocast("cpu", enabled=False):
            return run(kernel, card, call, scale)

    def backward(*args, engine=torch.autograd._engine_run_backward, **kwargs):
        # A mode is off while it handles `backward`, but checkpointing runs forward code in there.
        with _CudaAsCpu():
            return engine(*args, **kwargs)

    major, minor = card.capability
    facts = SimpleNamespace(name=card.name, major=major, minor=minor, shared_memory_per_block_optin=card.shared_memory)
    stand_ins = {
        "backends.cuda.can_use_flash_attention": lambda params, debug=False: rules.can_use_flash(card, params),
        "backends.cuda.can_use_efficient_attention": lambda params, debug=False: rules.can_use_efficient(card, params),
        "backends.cuda.can_use_cudnn_attention": lambda params, debug=False: rules.can_use_cudnn(card, params),
        "backends.cuda.is_flash_attention_available": lambda: card.flash,
        "backends.cudnn.version": lambda: card.cudnn,
        "cuda.get_device_capability": lambda device=None: card.capability,
        "cuda.get_device_properties": lambda device=None: facts,
        "nn.functional.scaled_dot_product_attention": attention,
        "autograd._engine_run_backward": backward,
    }
    with ExitStack() as stack:
        for name, stand_in in stand_ins.items():
            stack.enter_context(patch(f"torch.{name}", stand_in))
        # The card decides whether there is Triton, not the build of PyTorch that runs the tests.
        stack.enter_context(patch("plugformer.plugins.sparse.flex_support.find_spec", lambda name: card.triton or None))
        stack.callback(torch._C._set_sdp_priority_order, torch._C._get_sdp_priority_order())
        torch._C._set_sdp_priority_order(
            rules.CUDNN_FIRST if rules.prefers_cudnn(card) and not fresh else rules.FLASH_FIRST
        )
        stack.enter_context(_CudaAsCpu())
        yield calls


class _CudaAsCpu(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is torch.Tensor.to:
            args = [_on_cpu(arg) for arg in args]
        kwargs = {name: _on_cpu(value) if name == "device" else value for name, value in (kwargs or {}).items()}
        return func(*args, **kwargs)


def _on_cpu(device):
    return "cpu" if isinstance(device, str | torch.device) and str(device).startswith("cuda") else device


def _autocast(tensor):
    if tensor is None or not tensor.is_floating_point() or tensor.dtype == torch.float64:
        return tensor
    return tensor.to(torch.get_autocast_dtype("cpu")) if torch.is_autocast_enabled("cpu") else tensor
