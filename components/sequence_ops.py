"""Operations along a sequence that any module of a layer can use. They see to padding, documents and the cache."""

import torch
from torch import Tensor, nn

from plugformer.components.precision import at_least_float32
from plugformer.registry.contracts.attention import Context
from plugformer.registry.contracts.optional import Float32, Shapes, Stateful
from plugformer.registry.errors import ConfigError, PluginError


class CausalConv(nn.Module, Stateful):
    """Causal depthwise convolution, over each token and the `size` - 1 real tokens before it in its document.

    `weight` is [width, 1, size] and is initialised as `nn.Conv1d`'s is. Its last tap multiplies the token itself.
    """

    graph_safe = True

    def __init__(self, width: int, size: int = 4, bias: bool = False) -> None:
        super().__init__()
        if width < 1 or size < 1:
            raise ConfigError(f"A CausalConv needs a width and a size of at least 1, not {width} and {size}.")
        self.width, self.size = width, size
        self.weight = nn.Parameter(torch.empty(width, 1, size).uniform_(-(size**-0.5), size**-0.5))
        self.bias = nn.Parameter(torch.zeros(width)) if bias else None

    def state(self) -> Shapes:
        return {"inputs": Float32([self.size - 1, self.width])}

    def forward(self, x: Tensor, context: Context) -> Tensor:
        """[batch, length, width] to the same shape, with zeros at the padding."""
        _check_shape(self, x, self.width, context)
        mask = context.mask
        order = context.order
        length = x.shape[1]
        if mask is not None:  # move the real tokens to the front, where they are neighbours
            real_first = (~mask).argsort(dim=1, stable=True)
            x = _take(x, real_first)
            order = order.expand_as(mask).gather(1, real_first)
        joined = torch.cat([context.load(self)["inputs"].to(x.dtype), x], 1)
        out = self._convolve(joined, None if context.starts is None else order)
        out = (out if self.bias is None else out + self.bias).to(x.dtype)
        if mask is None:
            context.store(self, inputs=joined[:, length:])
            return out
        rank = mask.cumsum(1)
        context.store(self, inputs=_take(joined, rank[:, -1:] + torch.arange(self.size - 1, device=x.device)))
        return _take(out, (rank - 1).clamp(min=0)).masked_fill(~mask[..., None], 0)

    def _convolve(self, joined: Tensor, order: Tensor | None) -> Tensor:
        """`joined` has `size` - 1 earlier tokens in front. With `order`, no tap reaches into another document."""
        length = joined.shape[1] - self.size + 1
        taps = self.weight[:, 0].T.contiguous()
        out = joined.narrow(1, self.size - 1, length) * taps[-1]
        for back in range(1, self.size):
            earlier = joined.narrow(1, self.size - 1 - back, length)
            if order is not None:
                earlier = earlier.masked_fill((order < back)[..., None], 0)
            out = torch.addcmul(out, earlier, taps[-1 - back])
        return out


class RunningSum(nn.Module, Stateful):
    """Cumulative sum over the real tokens of each document, in float32 or better."""

    graph_safe = True

    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width

    def state(self) -> Shapes:
        return {"total": Float32([1, self.width])}

    def forward(self, x: Tensor, context: Context) -> Tensor:
        """[batch, length, width] to the same shape."""
        _check_shape(self, x, self.width, context)
        x = at_least_float32(x)
        if context.mask is not None:
            x = x.masked_fill(~context.mask[..., None], 0)
        sums = x.cumsum(1)
        carried = context.load(self)["total"]
        if context.starts is not None:
            columns = torch.arange(x.shape[1], device=x.device)
            start = torch.where(context.starts, columns, -1).cummax(1).values
            carried = torch.where(start[..., None] < 0, carried, -_take(sums - x, start.clamp(min=0)))
        sums = sums + carried
        context.store(self, total=sums[:, -1:])
        return sums


def _check_shape(module: nn.Module, x: Tensor, width: int, context: Context) -> None:
    if x.shape[1:] != (length := context.order.shape[1], width):
        raise PluginError(
            f"This {type(module).__name__} takes [batch, {length}, {width}], not {list(x.shape)}. "
            "For heads, go through plugformer.merge_heads and split_heads."
        )


def _take(x: Tensor, columns: Tensor) -> Tensor:
    return x.gather(1, columns[..., None].expand(-1, -1, x.shape[2]))
