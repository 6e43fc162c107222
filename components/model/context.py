"""The contexts that layers are given, and what they share within one pass."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from plugformer.components.cache.kv_cache import LayerCache
from plugformer.components.cache.layouts import Keys
from plugformer.components.model.wiring import Wiring
from plugformer.components.precision import autocast_dtype, without_autocast
from plugformer.registry.contracts.attention import Context, Heads, Tensors
from plugformer.registry.contracts.backend import Kernel, Request
from plugformer.registry.contracts.positional import Rotation
from plugformer.registry.contracts.sight import Sight, Span
from plugformer.registry.errors import BackendError, PluginError


@dataclass
class Record:
    """What the layers report during a forward pass."""

    weights: list[Tensor] | None = None
    losses: list[Tensor] = field(default_factory=list)
    kernels: dict[str, str] = field(default_factory=dict)
    named_weights: Tensors = field(default_factory=dict)


@dataclass(frozen=True)
class EncoderOutput:
    """What cross-attention reads. `hidden` is None once its keys and values are cached."""

    hidden: Tensor | None
    span: Span


@dataclass
class Pass:
    """One stack's forward pass."""

    x: Tensor
    span: Span
    counted: bool
    record: Record
    plans: dict[tuple[object, ...], tuple[str, Kernel]] = field(default_factory=dict)


class LayerContext(Context):
    slot: str

    def __init__(self, shared: Pass, wiring: Wiring, cache: LayerCache | None) -> None:
        self.shared, self.wiring, self.cache = shared, wiring, cache
        span = shared.span
        self.mask = span.mask
        self.starts = None
        if span.documents is not None:
            self.starts = span.order == 0 if span.mask is None else (span.order == 0) & span.mask

    @abstractmethod
    def sight(self) -> Sight: ...

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, *, scale: float | None = None, dropout: float = 0.0
    ) -> Tensor:
        record, sight, path = self.shared.record, self.sight(), f"{self.wiring.path}.{self.slot}"
        if key.shape[2] != sight.keys.length:
            raise PluginError(
                f"{path} attends over {key.shape[2]} keys where {sight.keys.length} are in view. "
                "Get keys and values from context.recall, which adds the cached ones."
            )
        dtype = value.dtype if value.dtype == torch.float64 else autocast_dtype(value.device) or query.dtype
        scale = query.shape[3] ** -0.5 if scale is None else scale
        shape = (query.shape[1], key.shape[1], key.shape[3], value.shape[3])
        # Layers without a history can share a pattern with layers that have one, so the layout is in the key.
        layout = None if self.cache is None else self.cache.layout
        alike = (self.slot, self.wiring.group, layout, *shape, scale, dropout, dtype, torch.is_grad_enabled())
        if alike not in self.shared.plans:
            heads, gradients = Heads(*shape, 0), torch.is_grad_enabled()
            request = Request(sight, len(query), heads, scale, query.device, dtype, dropout, gradients, record.weights)
            backend = self.wiring.backend
            if (reason := backend.declines(request)) is not None:
                raise BackendError(f"backend={self.wiring.backend_name} cannot serve {path}: {reason}")
            with without_autocast(query.device):
                self.shared.plans[alike] = backend.kernel_name(request), backend.plan(request)
        record.kernels[path], kernel = self.shared.plans[alike]
        with without_autocast(query.device):
            out = kernel(query.to(dtype), key.to(dtype), value.to(dtype))
        if record.weights:
            record.named_weights[path] = record.weights.pop()
        return out

    def load(self) -> Tensors:
        if self.cache is not None:
            return dict(self.cache.state)
        x = self.shared.x
        return {name: x.new_zeros(len(x), *shape) for name, shape in self.wiring.attention.state().items()}

    def store(self, **state: Tensor) -> None:
        if self.cache is not None:
            for name, value in state.items():
                self.cache.store(name, value)

    def add_loss(self, loss: Tensor) -> None:
        self.shared.record.losses.append(loss)


class SelfContext(LayerContext):
    slot = "attention"

    def __init__(
        self, shared: Pass, wiring: Wiring, cache: LayerCache | None, keys: Keys | None, rotation: Rotation | None
    ) -> None:
        super().__init__(shared, wiring, cache)
        self.keys, self.rotation = keys, rotation

    def sight(self) -> Sight:
        span, keys = self.shared.span, self.keys
        if keys is None:
            return self.wiring.sight(span, span, 0, self.shared.counted)
        return self.wiring.sight(span, keys.span, keys.offset, self.shared.counted)

    def rotate(self, x: Tensor) -> Tensor:
        return x if self.rotation is None else self.rotation(x)

    def recall(self, x: Tensor, project: Callable[[Tensor], Tensors]) -> Tensors:
        new = project(x)
        if self.cache is None:
            return new
        if self.keys is None or any(name not in self.cache.history for name in new):
            raise PluginError(
                f"{self.wiring.path}.attention recalls {list(new)}, but its history() declares "
                f"{list(self.cache.history)}. Set its `heads`, or override history()."
            )
        return {name: self.keys.join(self.cache.history, name, tensor) for name, tensor in new.items()}


class CrossContext(LayerContext):
    """Patterns and positionals do not apply here, and the source is projected once."""

    slot = "cross_attention"

    def __init__(
        self, shared: Pass, wiring: Wiring, cache: LayerCache | None, queries: Span, source: EncoderOutput
    ) -> None:
        super().__init__(shared, wiring, cache)
        self.queries, self.source = queries, source

    def sight(self) -> Sight:
        return Sight(self.queries, self.source.span)

    def rotate(self, x: Tensor) -> Tensor:
        return x

    def recall(self, x: Tensor, project: Callable[[Tensor], Tensors]) -> Tensors:
        if self.cache is None:
            assert self.source.hidden is not None
            return project(self.source.hidden)
        if self.source.hidden is not None:
            self.cache.keep_source(project(self.source.hidden))
        return dict(self.cache.source)
