"""What parts count during an update, such as the tokens of each expert, summed over micro-batches and ranks."""

from collections.abc import Container, Mapping
from inspect import getattr_static, signature
from typing import cast

import torch
from torch import Tensor, nn

from plugformer.components.model.forward_pass import Counts
from plugformer.registry.contracts.optional import Counting, Tensors
from plugformer.registry.errors import ConfigError, PluginError
from plugformer.training.devices.parallel import Ranks


class Counters:
    def __init__(self, model: nn.Module, device: torch.device, frozen: Container[object] = ()) -> None:
        """A `frozen` module is not told of updates, so that a buffer such as a router's bias stays as it is too."""
        self.device, self.frozen = device, frozen
        owners = (cast(Counting, m) for m in model.modules() if getattr_static(m, "after_update", None) is not None)
        self.sums: dict[Counting, Tensors] = {owner: self._zeros(owner) for owner in owners}
        for owner in self.sums:
            if not signature(owner.after_update).parameters:
                raise ConfigError(
                    f"{type(owner).__name__}.after_update() takes no argument. Define it as after_update(self, "
                    "counts), where `counts` is empty unless the part has counters()."
                )
        self.paths: dict[object, str] = {module: path for path, module in model.named_modules()}
        self.reported: Tensors = {}
        """What the parts returned after the latest update, as PATH/NAME. It stays on the device until it is logged."""

    def add(self, counts: Counts) -> None:
        for owner, tensors in counts:
            for name, tensor in tensors.items():
                total = self.sums.get(owner, {}).get(name)
                if total is None or total.shape != tensor.shape:
                    raise PluginError(
                        f"{type(owner).__name__} counts '{name}' of shape {list(tensor.shape)}. For that, it must be "
                        "a module of the model that defines after_update(), and counters() with that name and shape."
                    )
                total += tensor

    @torch.no_grad()
    def deliver(self, ranks: Ranks, skipped: Tensor | None = None) -> None:
        """Call each `after_update`, unless float16 `skipped` the update, which is read only if a part has one.

        Shapes are declared, so the ranks agree even where one has counted nothing.
        """
        if self.sums and skipped:
            for total in self.totals():
                total.zero_()
            return
        totals = self.totals()
        if totals and ranks.size > 1:
            joined = ranks.sum(torch.cat([total.flatten() for total in totals]))
            for total, summed in zip(totals, joined.split([total.numel() for total in totals]), strict=True):
                total.copy_(summed.view_as(total))
        for owner, sums in self.sums.items():
            copies = {name: total.clone() for name, total in sums.items()}
            reported = None if owner in self.frozen else owner.after_update(copies)
            if isinstance(reported, Mapping):
                self.reported |= {f"{self.paths[owner]}/{name}": value for name, value in reported.items()}
        for total in totals:
            total.zero_()

    def totals(self) -> list[Tensor]:
        """They stay where they are, since a CUDA graph may add to them."""
        return [total for sums in self.sums.values() for total in sums.values()]

    def logged_values(self) -> dict[str, float]:
        return {name: float(value) for name, value in self.reported.items()}

    def _zeros(self, owner: Counting) -> Tensors:
        shapes = owner.counters() if hasattr(owner, "counters") else {}
        return {name: torch.zeros(shape, dtype=torch.float64, device=self.device) for name, shape in shapes.items()}
