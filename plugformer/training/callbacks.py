"""Telling a run's callbacks what happens."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from plugformer.composition.run import RunSpec
from plugformer.registry.catalog import Registry
from plugformer.registry.contracts.callback import Callback, RunContext
from plugformer.training.loggers import TensorBoard


def create_callbacks(run: RunSpec, registry: Registry) -> list[Callback]:
    chosen = [registry["callback"].find(choice.name).create(choice.options) for choice in run.callbacks]
    if run.train.tensorboard and not any(isinstance(callback, TensorBoard) for callback in chosen):
        chosen.append(TensorBoard())
    return chosen


class Callbacks:
    def __init__(self, callbacks: Sequence[Callback], context: RunContext) -> None:
        self.context = context
        self.active = [callback for callback in callbacks if context.leads or not callback.logs_only]
        self.hear_steps = any(_hears(callback, "on_step") for callback in callbacks)
        """The same on every rank, since fetching a step's figures is something that they do together."""

    def tell(self, event: str, *news: Any) -> None:
        """A callback may have run the model, so its modes and its empty gradients are put back."""
        if not (hearers := [callback for callback in self.active if _hears(callback, event)]):
            return
        modes = {module: module.training for module in self.context.model.modules()}
        try:
            for callback in hearers:
                getattr(callback, event)(self.context, *map(dict, news))
        finally:
            for module in (module for module, mode in modes.items() if module.training != mode):
                module.training = modes[module]
            self.context.model.zero_grad()

    def close(self) -> None:
        with ExitStack() as stack:
            for callback in self.active:
                stack.callback(callback.close)


def _hears(callback: Callback, event: str) -> bool:
    return getattr(getattr(callback, event), "__func__", None) is not getattr(Callback, event)
