"""Watching a model's modules while it runs."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from plugformer.components.architectures import Model


class Call(NamedTuple):
    """One call of a module."""

    path: str
    inputs: tuple[Any, ...]
    output: Any


@contextmanager
def forward_hooks(
    modules: Mapping[str, nn.Module], hook: Callable[[str, tuple[Any, ...], Tensor], None], any_output: bool = False
) -> Iterator[None]:
    """Under this, `hook` gets a module's path, inputs and output each time that the module has run.

    Without `any_output` it gets only activations: floating-point tensors that are not empty.
    """

    def on_forward(path: str, module: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        if any_output or (isinstance(output, Tensor) and output.is_floating_point() and output.numel()):
            hook(path, inputs, output)

    with ExitStack() as stack:
        for path, module in modules.items():
            stack.enter_context(module.register_forward_hook(partial(on_forward, path)))
        yield


@contextmanager
def recorded_calls(modules: Mapping[str, nn.Module]) -> Iterator[list[Call]]:
    """A list that fills with the calls of these modules, in the order that they finish."""
    calls: list[Call] = []
    with forward_hooks(modules, lambda *call: calls.append(Call(*call)), any_output=True):
        yield calls


def layers_of(model: Model) -> dict[str, nn.Module]:
    """By the path that their parameters' names start with, such as `decoder.layers.0`."""
    return {
        f"{role.name}.layers.{index}": layer
        for role, stack in zip(model.roles, model.stacks, strict=True)
        for index, layer in enumerate(stack.layers)
    }


def stages_of(model: Model) -> dict[str, nn.Module]:
    """The layers with what lies around them, from input to output."""
    stages: dict[str, nn.Module] = {"embedding": model.embedding}
    for role, stack in zip(model.roles, model.stacks, strict=True):
        stages[f"{role.name}.input_norm"] = stack.input_norm
        stages |= {path: layer for path, layer in layers_of(model).items() if path.startswith(f"{role.name}.")}
        stages[f"{role.name}.final_norm"] = stack.final_norm
    return {path: stage for path, stage in stages.items() if not isinstance(stage, nn.Identity)} | {"head": model.head}
