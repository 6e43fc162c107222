"""`train.freeze`: leaving parameters as they are, by patterns of their names."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from itertools import accumulate

from torch import nn

from plugformer.registry.errors import ConfigError, suggest


def freeze(model: nn.Module, patterns: Sequence[str]) -> set[nn.Module]:
    """Apply shell patterns in order, where one that starts with `!` takes its matches back.

    A pattern matches a parameter by its own name, or by that of a module around it. Returns the modules in which
    nothing is left to train.
    """
    if not patterns:
        return set()
    parameters = dict(model.named_parameters())
    paths = {name: list(accumulate(name.split("."), "{}.{}".format)) for name in parameters}
    frozen: set[str] = set()
    for pattern in patterns:
        bare = pattern.removeprefix("!")
        matches = {name for name in parameters if any(fnmatchcase(path, bare) for path in paths[name])}
        if not matches:
            known = list(dict.fromkeys(path for each in paths.values() for path in each))
            raise ConfigError(f"train.freeze holds {pattern}, which matches no parameter. {_hint(bare, known)}")
        if bare != pattern and not frozen & matches:
            raise ConfigError(f"train.freeze holds {pattern}, which takes nothing back. Put '*' before it.")
        frozen = frozen | matches if bare == pattern else frozen - matches
    for name in frozen:
        parameters[name].requires_grad_(False)
    if not any(parameter.requires_grad for parameter in parameters.values()):
        raise ConfigError(f"train.freeze={list(patterns)} leaves nothing to train. Take some back, as with '!head'.")
    flags = {module: {parameter.requires_grad for parameter in module.parameters()} for module in model.modules()}
    return {module for module, trained in flags.items() if trained == {False}}


def _hint(pattern: str, known: list[str]) -> str:
    if pattern == "head":
        return "A tied head has none of its own: its weights are the embedding's."
    if any(fnmatchcase(path, f"*.{pattern}") for path in known):
        return f"Did you mean '*.{pattern}'?"
    return suggest(pattern, known)
