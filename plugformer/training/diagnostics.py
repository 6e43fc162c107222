"""`train.diagnostics`: statistics of each layer that show an instability before the loss does (Wortsman et al. 2023).

They come from a pass of their own, without dropout or gradients, so the training pass stays exactly as it is.
"""

from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from plugformer.components.architectures import Model
from plugformer.components.model.evaluation_mode import evaluating
from plugformer.components.seeds import stream
from plugformer.registry.contracts.training import Batch
from plugformer.training.devices.sharding import whole
from plugformer.training.job import Job
from plugformer.verify.observing import forward_hooks, layers_of

ACTIVATION, LOGIT, UPDATE = "activation_rms", "max_attention_logit", "update_ratio"
QUANTITIES = (ACTIVATION, LOGIT, UPDATE)


class Diagnostics:
    """Made just before an update, and read just after it."""

    def __init__(self, model: Model, job: Job, batch: Batch) -> None:
        self.layers = layers_of(model)
        self.found: dict[str, list[Tensor]] = {}
        """By LAYER/QUANTITY. There are several where a layer is looped, or attends more than once."""
        with ExitStack() as stack:
            for manager in (evaluating(model), stream("diagnostics"), job.hardware.autocast()):
                stack.enter_context(manager)
            stack.enter_context(forward_hooks(self.layers, self._note_activation))
            for path, layer in self.layers.items():
                stack.enter_context(layer.register_forward_pre_hook(partial(self._ask_for_logits, path)))
            job.task.loss(model, job.hardware.move(batch))
        self.before = {
            path: [(weight, weight.detach().clone()) for weight in layer.parameters() if weight.requires_grad]
            for path, layer in self.layers.items()
        }

    @torch.no_grad()
    def statistics(self) -> dict[str, float]:
        statistics = {name: float(torch.stack(values).max()) for name, values in self.found.items()}
        for path, pairs in self.before.items():
            if size := _norm([old for _, old in pairs]):
                statistics[f"{path}/{UPDATE}"] = _norm([new - old for new, old in pairs]) / size
        return statistics

    def _note_activation(self, path: str, inputs: tuple[Any, ...], output: Tensor) -> None:
        mask = inputs[1].mask
        real = output if mask is None or output.shape[:2] != mask.shape else output[mask]
        self._note(f"{path}/{ACTIVATION}", real.float().square().mean().sqrt())

    def _ask_for_logits(self, path: str, layer: nn.Module, inputs: tuple[Any, ...]) -> None:
        inputs[1].shared.record.on_max_logit = partial(self._note, f"{path}/{LOGIT}")

    def _note(self, name: str, value: Tensor) -> None:
        self.found.setdefault(name, []).append(value)


def _norm(tensors: list[Tensor]) -> float:
    return float(whole(torch.nn.utils.get_total_norm(tensors)))
