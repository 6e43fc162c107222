"""Options: a constructor's keyword-only parameters, checked against its annotations."""

import inspect
import math
import sys
import types
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

from plugformer.registry.errors import ConfigError, suggest
from plugformer.registry.limits import LARGEST_COUNT

REQUIRED: Any = inspect.Parameter.empty


@dataclass(frozen=True)
class Bounds:
    """The range of a numeric option, as in `Annotated[int, Bounds(at_least=1)]`.

    A whole number that is given no upper bound may be up to `limits.LARGEST_COUNT`.
    """

    at_least: float = -math.inf
    above: float = -math.inf
    at_most: float = math.inf
    below: float = math.inf

    def __contains__(self, value: float) -> bool:
        return self.at_least <= value <= self.at_most and self.above < value < self.below

    def __str__(self) -> str:
        limits = {">=": self.at_least, ">": self.above, "<=": self.at_most, "<": self.below}
        return " and ".join(f"{sign} {limit:.12g}" for sign, limit in limits.items() if math.isfinite(limit))


MERGED = "merged"
"""Marks an option that holds keys of its own, which a later setting adds to: `Annotated[dict, MERGED]`."""

Count = Annotated[int, Bounds(at_least=1)]
Index = Annotated[int, Bounds(at_least=0)]
Positive = Annotated[float, Bounds(above=0)]
NonNegative = Annotated[float, Bounds(at_least=0)]
Rate = Annotated[float, Bounds(at_least=0, below=1)]
Share = Annotated[float, Bounds(above=0, at_most=1)]


@dataclass(frozen=True)
class Option:
    name: str
    annotation: Any
    default: Any = REQUIRED

    def check(self, value: Any, key: str) -> Any:
        """`value` as this option's type; `key` is what the user typed, for the message."""
        try:
            return _convert(value, self.annotation)
        except OverflowError:
            raise ConfigError(f"{key}={value!r} is past the limit of {LARGEST_COUNT:,}.") from None
        except TypeError:
            hint = " Put it in quotes." if self.is_text and isinstance(value, int | float) else ""
            raise ConfigError(f"{key}={value!r} is not valid: expected {type_name(self.annotation)}.{hint}") from None

    @property
    def is_merged(self) -> bool:
        return MERGED in getattr(self.annotation, "__metadata__", ())

    @property
    def is_text(self) -> bool:
        return self.annotation in (str, str | None)


def parameters_of(cls: type) -> list[inspect.Parameter]:
    """A constructor's named parameters, with the keyword-only ones that it hands to its bases through `**`."""
    found: dict[str, inspect.Parameter] = {}
    constructors = [vars(owner)["__init__"] for owner in cls.__mro__[:-1] if "__init__" in vars(owner)]
    for inherited, constructor in enumerate(constructors):
        parameters = list(inspect.signature(constructor).parameters.values())[1:]
        for parameter in parameters:
            variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
            if not variadic and (not inherited or parameter.kind is parameter.KEYWORD_ONLY):
                found.setdefault(parameter.name, parameter.replace(annotation=_annotation(parameter, constructor)))
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
            break
    return list(found.values())


def options_of(cls: type) -> dict[str, Option]:
    return {p.name: Option(p.name, p.annotation, p.default) for p in parameters_of(cls) if p.kind is p.KEYWORD_ONLY}


def check_options(options: Mapping[str, Option], given: Mapping[str, Any], prefix: str, owner: str) -> dict[str, Any]:
    """Every option's value, given or default. Unknown, missing and ill-typed ones are refused."""
    for name, value in given.items():
        if name not in options:
            raise ConfigError(f"{prefix}{name}={value}: {owner} has no option '{name}'. {suggest(name, options)}")
    values = {}
    for name, option in options.items():
        if name in given:
            values[name] = option.check(given[name], prefix + name)
        elif option.default is REQUIRED:
            raise ConfigError(f"{owner} needs {prefix}{name}=... ({type_name(option.annotation)}).")
        else:
            values[name] = option.default
    return values


def type_name(annotation: Any) -> str:
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return " ".join([type_name(arguments[0]), *(str(a) for a in arguments[1:] if isinstance(a, Bounds))])
    if origin is Literal:
        return " | ".join(map(str, arguments))
    if origin in (Union, types.UnionType):
        return " | ".join(map(type_name, arguments))
    if origin in (list, tuple, Sequence):
        return f"[{', '.join('...' if a is ... else type_name(a) for a in arguments)}]"
    return "null" if annotation is type(None) else getattr(annotation, "__name__", str(annotation))


def _annotation(parameter: inspect.Parameter, constructor: Any) -> Any:
    """The parameter's type; without an annotation, that of its default."""
    if parameter.annotation is parameter.empty:
        return type(parameter.default) if isinstance(parameter.default, bool | int | float | str) else Any
    if parameter.kind is not parameter.KEYWORD_ONLY:
        return Any
    module = sys.modules.get(constructor.__module__)
    names = {**(vars(module) if module else {}), **constructor.__globals__}
    holder = types.SimpleNamespace(__annotations__={"value": parameter.annotation})
    return get_type_hints(holder, names, include_extras=True)["value"]


def _convert(value: Any, annotation: Any) -> Any:
    """`value` as the annotated type, or TypeError. Only int to float and list to tuple are converted."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if annotation is Any:
        return value
    if origin is Annotated:
        value = _convert(value, arguments[0])
        ranges = [bounds for bounds in arguments[1:] if isinstance(bounds, Bounds)]
        if value is None or all(value in bounds for bounds in ranges):
            open_ended = bool(ranges) and all(min(bounds.at_most, bounds.below) == math.inf for bounds in ranges)
            if open_ended and isinstance(value, int) and value > LARGEST_COUNT:
                raise OverflowError
            return value
    elif origin in (Union, types.UnionType):
        for member in arguments:
            try:
                return _convert(value, member)
            except TypeError:
                continue
    elif origin is Literal:
        if any(value == allowed and type(value) is type(allowed) for allowed in arguments):
            return value
    elif (origin or annotation) in (list, tuple, Sequence):
        if isinstance(value, list | tuple):
            fixed = origin is tuple and ... not in arguments
            members = arguments if fixed else (arguments[:1] or (Any,)) * len(value)
            if len(members) == len(value):
                items = map(_convert, value, members)
                return list(items) if (origin or annotation) is list else tuple(items)
    elif annotation is float:
        if isinstance(value, int | float) and not isinstance(value, bool) and not math.isnan(value):
            return float(value)
    elif isinstance(value, origin or annotation) and (annotation is bool or not isinstance(value, bool)):
        return value
    raise TypeError
