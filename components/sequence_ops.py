"""Operations along a sequence that any module of a layer can use. They see to padding, documents and the cache."""

from abc import abstractmethod
from collections.abc import Callable

import torch
from torch import Tensor, nn

from plugformer.components.modes import has_shape
from plugformer.components.precision import at_least_float32
from plugformer.registry.contracts.attention import Context
from plugformer.registry.contracts.optional import Float32, Shapes, Stateful
from plugformer.registry.errors import ConfigError, PluginError


class Window(nn.Module, Stateful):
    """A function of each token and the `size` - 1 real tokens before it in its document."""

    def __init__(self, width: int, size: int) -> None:
        super().__init__()
        if width < 1 or size < 1:
            raise ConfigError(f"{type(self).__name__} needs a width and a size of at least 1, not {width} and {size}.")
        self.width, self.size = width, size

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

        def earlier(back: int) -> Tensor:
            inputs = joined.narrow(1, self.size - 1 - back, length)
            return inputs if context.starts is None or not back else inputs.masked_fill((order < back)[..., None], 0)

        out = self.combine(earlier).to(x.dtype)
        if mask is None:
            context.store(self, inputs=joined[:, length:])
            return out
        rank = mask.cumsum(1)
        context.store(self, inputs=_take(joined, rank[:, -1:] + torch.arange(self.size - 1, device=x.device)))
        return _take(out, (rank - 1).clamp(min=0)).masked_fill(~mask[..., None], 0)

    @abstractmethod
    def combine(self, earlier: Callable[[int], Tensor]) -> Tensor:
        """`earlier(n)` gives the inputs n tokens back, with zeros before a document's start."""


class CausalConv(Window):
    """Causal depthwise convolution, over each token and the `size` - 1 real tokens before it in its document.

    It is called as `conv(x, context)`, with [batch, length, width], and gives the same shape with zeros at the padding.
    `weight` is [width, 1, size] and is initialised as `nn.Conv1d`'s is. Its last tap multiplies the token itself.
    """

    graph_safe = True

    def __init__(self, width: int, size: int = 4, bias: bool = False) -> None:
        super().__init__(width, size)
        self.weight = nn.Parameter(torch.empty(width, 1, size).uniform_(-(size**-0.5), size**-0.5))
        self.bias = nn.Parameter(torch.zeros(width)) if bias else None

    def combine(self, earlier: Callable[[int], Tensor]) -> Tensor:
        taps = self.weight[:, 0].T.contiguous()
        out = earlier(0) * taps[-1]
        for back in range(1, self.size):
            out = torch.addcmul(out, earlier(back), taps[-1 - back])
        return out if self.bias is None else out + self.bias


class TokenShift(Window):
    """RWKV's token shift: the input at the real token before, or zeros at a document's start and at the padding.

    It is called as `shift(x, context)`, with [batch, length, width], and gives the same shape.
    """

    graph_safe = True

    def __init__(self, width: int) -> None:
        super().__init__(width, 2)

    def combine(self, earlier: Callable[[int], Tensor]) -> Tensor:
        return earlier(1)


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


class PreviousTokens(nn.Module, Stateful):
    """The ids of the `count` real tokens before each token in its document, as n-gram embeddings need."""

    graph_safe = True

    def __init__(self, count: int) -> None:
        super().__init__()
        if count < 1:
            raise ConfigError(f"PreviousTokens needs a count of at least 1, not {count}.")
        self.count = count

    def state(self) -> Shapes:
        return {"ids": (self.count,)}  # `store` gives it the ids' own type

    def forward(self, context: Context) -> Tensor:
        """[batch, length, count], the nearest first. It is -1 before a document's start, and at padding."""
        if (tokens := context.tokens) is None:
            raise ConfigError("A part reads the previous tokens' ids, but this model's inputs are not tokens.")
        mask = torch.ones_like(tokens, dtype=torch.bool) if context.mask is None else context.mask
        real_first = tokens.gather(1, (~mask).argsort(dim=1, stable=True))
        joined = torch.cat([context.load(self)["ids"].long(), real_first], 1)
        rank, steps = mask.cumsum(1), torch.arange(self.count, device=tokens.device)
        context.store(self, ids=joined.gather(1, rank[:, -1:] + steps))
        columns = (rank[..., None] + self.count - 2 - steps).clamp(min=0)
        previous = joined.gather(1, columns.flatten(1)).view_as(columns)
        return torch.where(mask[..., None] & (context.order[..., None] > steps), previous, -1)


class ForwardFill(nn.Module, Stateful):
    """Sample and hold: each token gets the `x` of the latest chosen token up to it in its document, or zeros."""

    graph_safe = True

    def __init__(self, width: int) -> None:
        super().__init__()
        self.width = width

    def state(self) -> Shapes:
        return {"held": Float32([1, self.width])}

    def forward(self, x: Tensor, chosen: Tensor, context: Context) -> Tensor:
        """[batch, length, width] to the same shape. `chosen` is boolean, [batch, length]. Padding is never chosen."""
        _check_shape(self, x, self.width, context)
        if chosen.dtype != torch.bool or not has_shape(chosen, x.shape[:2], (1, x.shape[1])):
            found = f"{chosen.dtype} {list(chosen.shape)}"
            raise PluginError(f"ForwardFill's `chosen` must be booleans of shape {list(x.shape[:2])}, not {found}.")
        chosen = chosen.expand(x.shape[:2]) if context.mask is None else chosen & context.mask
        if context.starts is not None:  # a document begins with zeros, unless its first token is chosen
            x, chosen = x.masked_fill(~chosen[..., None], 0), chosen | context.starts
        latest = torch.where(chosen, torch.arange(1, x.shape[1] + 1, device=x.device), 0).cummax(1).values
        out = _take(torch.cat([context.load(self)["held"].to(x.dtype), x], 1), latest)
        context.store(self, held=out[:, -1:])
        return out


def _check_shape(module: nn.Module, x: Tensor, width: int, context: Context) -> None:
    if x.shape[1:] != (length := context.order.shape[1], width):
        raise PluginError(
            f"This {type(module).__name__} takes [batch, {length}, {width}], not {list(x.shape)}. "
            "For heads, go through plugformer.merge_heads and split_heads."
        )


def _take(x: Tensor, columns: Tensor) -> Tensor:
    return x.gather(1, columns[..., None].expand(-1, -1, x.shape[2]))
