"""Optimizers. Weight decay goes by a parameter's shape, never by its module's class."""

from typing import Any

import torch
from torch import nn

from plugformer.components.architectures import Model
from plugformer.registry.contracts.training import Optimizer, Parameters
from plugformer.registry.options import NonNegative, Positive, Rate
from plugformer.training.muon import BatchedMuon


def sort_parameters(model: Model) -> Parameters:
    """A parameter with at most one axis longer than 1 is a vector, so a gain of shape [1, 1, dim] is one too."""
    layers = [layer for stack in model.stacks for layer in stack.layers]
    modules = [module for layer in layers for module in layer.modules() if not isinstance(module, nn.Embedding)]
    inside = {id(parameter) for module in modules for parameter in module.parameters(recurse=False)}
    groups = Parameters([], [], [])
    for parameter in model.parameters():
        if not parameter.requires_grad:
            continue
        if sum(size > 1 for size in parameter.shape) < 2:
            groups.vectors.append(parameter)
        else:
            (groups.hidden if id(parameter) in inside and parameter.ndim == 2 else groups.outer).append(parameter)
    return groups


class AdamW(Optimizer):
    """Adam with decoupled weight decay on matrices and tables (Loshchilov and Hutter 2019)."""

    default_lr = 3e-3
    state_copies = 2

    def __init__(
        self, *, betas: tuple[Rate, Rate] = (0.9, 0.95), eps: Positive = 1e-8, weight_decay: NonNegative = 0.1
    ) -> None:
        self.betas, self.eps, self.weight_decay = betas, eps, weight_decay

    def create(self, parameters: Parameters, lr: float) -> list[torch.optim.Optimizer]:
        groups = [
            {"params": parameters.hidden + parameters.outer, "weight_decay": self.weight_decay},
            {"params": parameters.vectors, "weight_decay": 0.0},
        ]
        return [torch.optim.AdamW(groups, lr=lr, betas=self.betas, eps=self.eps, fused=True)]


class Muon(AdamW):
    """Orthogonalised momentum for the blocks' matrices, at `ratio` x the rate, and AdamW for the rest (Jordan 2024)."""

    default_lr = 1e-2
    state_copies = 1

    def __init__(self, *, ratio: Positive = 2.0, momentum: Rate = 0.95, **adamw: Any) -> None:
        super().__init__(**adamw)
        self.ratio, self.momentum = ratio, momentum

    def create(self, parameters: Parameters, lr: float) -> list[torch.optim.Optimizer]:
        rest = super().create(Parameters([], parameters.outer, parameters.vectors), lr)
        if not parameters.hidden:
            return rest
        return [BatchedMuon(parameters.hidden, self.ratio * lr, self.momentum, self.weight_decay), *rest]
