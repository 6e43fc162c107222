"""Watching a model's modules while it runs."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from plugformer.components.architectures import Model


@contextmanager
def forward_hooks(
    modules: Mapping[str, nn.Module], hear: Callable[[str, tuple[Any, ...], Tensor], None]
) -> Iterator[None]:
    """Meanwhile, `hear` gets each module's path, inputs and output whenever it has run."""

    def hook(path: str, module: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        if isinstance(output, Tensor) and output.is_floating_point() and output.numel():
            hear(path, inputs, output)

    with ExitStack() as stack:
        for path, module in modules.items():
            stack.enter_context(module.register_forward_hook(partial(hook, path)))
        yield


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
