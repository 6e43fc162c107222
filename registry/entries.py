"""What the registry holds: components and YAML files, each with the package that it came from."""

import inspect
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any

from torch import nn

from plugformer.registry.contracts.attention import STAGES
from plugformer.registry.contracts.connection import METHODS, Connection
from plugformer.registry.contracts.modifier import Modifier
from plugformer.registry.contracts.optional import Declarations
from plugformer.registry.contracts.positional import Positional
from plugformer.registry.errors import PluginError, suggest
from plugformer.registry.kinds import Kind
from plugformer.registry.mentions import paths_in
from plugformer.registry.options import REQUIRED, Option, check_options, options_of, parameters_of
from plugformer.registry.sources import Code
from plugformer.registry.watching import given_paths, include_safetensors, watched


@dataclass(frozen=True)
class Origin:
    package: str
    version: str = ""
    file: str | None = None
    """Set when the plugin is a loose file and not an installed package."""
    component: type | None = None
    """Set when it is one class that was given to `plugformer.register`."""
    code: Code | None = field(default=None, compare=False, repr=False)
    """Its files, as they were when it was loaded. A bundled part has none, since `RESULTS_VERSION` stands for them."""

    @property
    def bundled(self) -> bool:
        return self.package == "plugformer"


@dataclass(frozen=True)
class ConfigFile:
    """A model preset or an experiment."""

    name: str
    path: Path
    origin: Origin

    @property
    def summary(self) -> str:
        """The first sentence of the comment that opens the file."""
        lines = takewhile(lambda line: line.startswith("#"), self.path.read_text("utf-8-sig").splitlines())
        comment = " ".join(line.lstrip("# ") for line in lines if "@package" not in line)
        return re.split(r"(?<=\.) (?=[A-Z])", comment)[0]


@dataclass(frozen=True)
class Entry:
    """A registered component."""

    kind: Kind
    name: str
    cls: Any
    origin: Origin
    needs: tuple[str, ...]
    """The arguments that its constructor takes from those the kind provides."""
    options: Mapping[str, Option]
    declares: Declarations

    @classmethod
    def of(cls, kind: Kind, name: str, component: Any, origin: Origin) -> "Entry":
        """Read a class's constructor, refusing one that could never be built."""
        label = f"{kind.name} '{name}'"
        if not re.fullmatch(r"[A-Za-z_][\w-]*", name) or name.lower() in ("null", "true", "false", "inf", "nan"):
            raise PluginError(f"{label}: a name is a word of letters, digits, '_' and '-' that is not a YAML value.")
        if not (inspect.isclass(component) and issubclass(component, kind.contract)):
            raise PluginError(f"{label} must be a subclass of {kind.contract.__name__}, but it is {component!r}.")
        if inspect.isabstract(component):
            raise PluginError(f"{label} does not define {', '.join(sorted(vars(component)['__abstractmethods__']))}.")
        if issubclass(component, Positional) and not component.provides():
            methods = [key for key, value in vars(component).items() if inspect.isfunction(value) and key[0] != "_"]
            if methods:
                raise PluginError(
                    f"{label} would do nothing: {methods[0]} is never called. Define embed, rotate or bias."
                )
        if issubclass(component, Modifier):
            _check_modifier(component, label)
        if issubclass(component, Connection) and not component.changes:
            raise PluginError(f"{label} would do nothing. Define one of {', '.join(METHODS)}.")
        if hasattr(component, "after_update") and kind.part_of == "model" and not issubclass(kind.contract, nn.Module):
            raise PluginError(f"{label}: after_update is never called, since a {kind.name} is no module of the model.")
        options = options_of(component)
        if "name" in options:
            raise PluginError(f"{label} has an option called 'name', which is the key that chooses the component.")
        return cls(kind, name, component, origin, _needs(kind, component, label), options, Declarations.of(component))

    @property
    def required(self) -> list[str]:
        """The options that have no default."""
        return [name for name, option in self.options.items() if option.default is REQUIRED]

    @property
    def summary(self) -> str:
        """The first line of the class's own docstring."""
        return (self.cls.__doc__ or "").strip().partition("\n")[0]

    def check(self, given: Mapping[str, Any], key: str) -> dict[str, Any]:
        """Every option's value, given or default; `key` is how the user addressed this component."""
        return check_options(self.options, given, f"{key}.", f"{self.kind.name} '{self.name}'")

    def create(self, options: Mapping[str, Any], **provided: Any) -> Any:
        """Construct the component. It is passed those of the `provided` arguments that it asks for."""
        construct = partial(self.cls, **{name: provided[name] for name in self.needs}, **options)
        if (code := self.origin.code) is None:
            return construct()
        include_safetensors()
        for path in paths_in(dict(options)):
            code.named.add(path)
            given_paths.setdefault(path, set()).add(self.cls)
        return watched(code.constructors, construct)

    def create_with_defaults(self) -> Any:
        return self.create(self.check({}, self.kind.name))


def _check_modifier(component: type[Modifier], label: str) -> None:
    known = [f"modify_{stage}" for stage in STAGES]
    for name in dir(component):
        if name.startswith("modify") and name not in known:
            raise PluginError(f"{label}: {name} is never called. {suggest(name, known)}")
    if not component.changes():
        raise PluginError(f"{label} would do nothing. Define one of {', '.join(known)}.")


def _needs(kind: Kind, component: type, label: str) -> tuple[str, ...]:
    """The parameters before the `*` that the framework fills. One after the `*` is an option, whatever its name."""
    needs = []
    for parameter in parameters_of(component):
        if parameter.kind is parameter.KEYWORD_ONLY:
            continue
        if parameter.name in kind.provides:
            needs.append(parameter.name)
        elif parameter.default is REQUIRED:
            raise PluginError(
                f"{label} asks for '{parameter.name}', but a {kind.name} is given "
                f"{', '.join(kind.provides) or 'nothing'}. Options go after a '*' in the constructor."
            )
    return tuple(needs)
