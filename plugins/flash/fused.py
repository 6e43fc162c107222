"""PyTorch's fused attention kernels, for the requests that they serve in linear memory."""

from dataclasses import dataclass
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from plugformer.components.kernels.tile_bias import altered_bias
from plugformer.components.kernels.tiling import FEW_QUERIES, fits_one_tile
from plugformer.components.kernels.torch_internals import forward_mode
from plugformer.registry.contracts.backend import Kernel, Request
from plugformer.registry.contracts.sight import Sight

KERNEL_NAMES = {"CUDNN_ATTENTION": "cuDNN", "FLASH_ATTENTION": "FlashAttention", "EFFICIENT_ATTENTION": "efficient"}

Form = Literal["open", "causal", "masked"]


def form_of(sight: Sight) -> Form:
    """`open` needs at most a mask over the keys, `causal` the kernels' own triangle, and `masked` one per pair."""
    packed = sight.queries.documents is not None and sight.keys.documents is not None
    if sight.pattern is not None or sight.positional is not None or packed:
        return "masked"
    if not sight.causal or (sight.queries.length == 1 and sight.offset == sight.keys.length - 1):
        return "open"
    # The kernels' triangle starts at the top left, which is right only when nothing is cached.
    return "causal" if sight.regular and sight.offset == 0 else "masked"


def obstacle(request: Request) -> str | None:
    """Why no fused kernel serves this request, or None."""
    sight, on_cuda = request.sight, request.device.type == "cuda"
    if request.extras:
        return " and ".join(request.extras)
    if request.device.type not in ("cpu", "cuda", "meta"):
        return f"the {request.device.type} device"
    if request.dropout and not on_cuda:
        return "dropout"
    if on_cuda and request.dtype == torch.float64:
        return "float64"
    if request.bias_parameters or (request.gradients and altered_bias(request)):
        return "a learned bias"
    if not torch.compiler.is_compiling() and forward_mode():
        return "forward-mode derivatives"
    if form_of(sight) == "masked" and not fits_one_tile(request):
        return "a bias" if sight.positional is not None else "a mask"
    return None


def cuda_kernels(request: Request, generation: int) -> list[SDPBackend]:
    """The kernels to try on a GPU of this compute capability, fastest first. The quadratic one is never there."""
    masked = form_of(request.sight) == "masked" or request.sight.keys.mask is not None
    # Past 192 channels FlashAttention has no backward pass on some cards, and past 128 cuDNN has none.
    if request.dtype == torch.float32 or generation < 8 or masked or _width(request) > 192:
        return [SDPBackend.EFFICIENT_ATTENTION]
    # cuDNN leads from Hopper on, but builds a plan for each new shape, which decoding would pay at every step.
    if generation >= 9 and _width(request) <= 128 and request.sight.queries.length > FEW_QUERIES:
        return [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION]
    return [SDPBackend.FLASH_ATTENTION]


def _kernels(request: Request) -> list[SDPBackend]:
    if request.device.type != "cuda":
        return []
    return cuda_kernels(request, torch.cuda.get_device_capability(request.device)[0])


def _width(request: Request) -> int:
    width = max(request.heads.key_width, request.heads.value_width)
    return -(-width // 8) * 8 if request.device.type == "cuda" else width


def name(request: Request) -> str:
    kernels = " or ".join([KERNEL_NAMES[kernel.name] for kernel in _kernels(request)]) or "CPU"
    return f"fused {kernels} kernel" + (" with a one-tile mask" if form_of(request.sight) == "masked" else "")


def plan(request: Request) -> Kernel:
    sight, form = request.sight, form_of(request.sight)
    visible = sight.mask() if form == "masked" else None if sight.keys.mask is None else sight.keys.mask[:, None, None]
    mask, seeing = sight.bias(request.heads.query), None
    if visible is not None:
        # Kernels disagree about a query that sees no key, so it is left open here and zeroed after.
        seeing = visible.any(-1, keepdim=True)
        mask = torch.where(visible | ~seeing, 0.0 if mask is None else mask, -torch.inf)
    if form == "open" and sight.queries.mask is not None:
        real = sight.queries.mask[:, None, :, None]
        seeing = real if seeing is None else seeing & real
    if mask is not None:
        dtype = request.dtype if request.device.type == "cuda" else torch.promote_types(request.dtype, torch.float32)
        mask = mask[(None,) * (4 - mask.ndim)].expand(-1, -1, -1, sight.keys.length).to(dtype).contiguous()
    return Call(request, _kernels(request), _width(request), form == "causal", mask, seeing).attend


@dataclass(frozen=True)
class Call:
    request: Request
    kernels: list[SDPBackend]
    """Empty on a CPU, where `obstacle` has already ruled out all that its fused kernel declines."""
    width: int
    causal: bool
    mask: Tensor | None
    seeing: Tensor | None

    def attend(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        query, key, padded_value = self._fit(query), self._fit(key), self._fit(value)
        if self.kernels:
            with sdpa_kernel(self.kernels, set_priority=True):
                out = self._grouped(query, key, padded_value)
        else:
            out = self._grouped(query, key, padded_value)
        if value.shape[-1] < self.width:
            out = out[..., : value.shape[-1]]
        return out if self.seeing is None else out * self.seeing

    def _fit(self, x: Tensor) -> Tensor:
        """The kernels want one width with unit stride. Zero channels change no score."""
        if x.shape[-1] < self.width:
            return F.pad(x, (0, self.width - x.shape[-1]))
        return x if x.stride(-1) == 1 else x.clone(memory_format=torch.contiguous_format)

    def _grouped(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Serve grouped heads without repeating keys and values."""
        (batch, heads, length, _), groups, mask = query.shape, key.shape[1], self.mask
        if heads == groups:
            return self._call(query, key, value, mask)
        if length == 1 and not self.causal:
            # The queries of a group become rows of one head, so each cached key is read once.
            if mask is not None and mask.shape[1] > 1:
                mask = mask.reshape(len(mask), groups, heads // groups, -1)
            rows = self._call(query.reshape(batch, groups, -1, self.width), key, value, mask)
            return rows.reshape(batch, heads, 1, -1)
        if SDPBackend.EFFICIENT_ATTENTION not in self.kernels:
            return self._call(query, key, value, mask)
        # The efficient kernel knows nothing of groups. Each becomes a batch row whose heads share keys by stride 0.
        key, value = (t.flatten(0, 1)[:, None].expand(-1, heads // groups, -1, -1) for t in (key, value))
        if mask is not None:
            mask = mask.expand(batch, max(groups, mask.shape[1]), -1, -1).reshape(batch * groups, -1, *mask.shape[2:])
        out = self._call(query.reshape(batch * groups, -1, length, self.width), key, value, mask)
        return out.reshape(batch, heads, length, -1)

    def _call(self, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
        request, grouped = self.request, query.shape[1] != key.shape[1]
        return F.scaled_dot_product_attention(
            query, key, value, mask, request.dropout, self.causal, scale=request.scale, enable_gqa=grouped
        )
