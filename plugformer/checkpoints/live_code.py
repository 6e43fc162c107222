"""What a class in memory does, for one that no file defines: a notebook's, or one that a function made."""

import dis
import functools
import inspect
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

CONSTANTS = (bool, int, float, complex, str, bytes, type(None), type(...))


def behaviour_of(component: type) -> list[Any]:
    """Its methods' bytecode, with the constants, functions and classes of its own module that they use.

    Line numbers are left out, so that running a cell again changes nothing. So is anything mutable, such as a list
    or a tensor, since a run may change it.
    """
    return list(_Walk(component.__module__).visit(component))


class _Walk:
    def __init__(self, module: str) -> None:
        self.module = module
        self.seen: set[int] = set()

    def visit(self, thing: Any) -> Iterator[Any]:
        if isinstance(thing, CONSTANTS):
            yield repr(thing)
        elif isinstance(thing, tuple):
            yield [list(self.visit(item)) for item in thing]
        elif isinstance(thing, frozenset):
            yield sorted(map(repr, thing))
        elif isinstance(thing, CodeType):
            yield thing.co_code.hex(), thing.co_names, list(self.visit(thing.co_consts))
        elif isinstance(thing, staticmethod | classmethod):
            yield from self.visit(thing.__func__)
        elif isinstance(thing, property):
            yield from self.visit(thing.fget)
        elif isinstance(thing, functools.partial):
            yield from self.visit((thing.func, thing.args, tuple(thing.keywords.items())))
        elif inspect.isroutine(thing) or isinstance(thing, type):
            yield getattr(thing, "__name__", "")
            if thing.__module__ == self.module and id(thing) not in self.seen:
                self.seen.add(id(thing))
                yield from self.visit(_parts_of(inspect.unwrap(thing)))


def _parts_of(thing: Any) -> tuple[Any, ...]:
    if isinstance(thing, type):
        members = sorted(vars(thing).items())
        return thing.__bases__, *((k, v) for k, v in members if callable(v) or not k.startswith(("__", "_abc")))
    if not isinstance(thing, FunctionType):
        return ()
    code, defaults = thing.__code__, tuple(sorted((thing.__kwdefaults__ or {}).items()))
    used = tuple((name, thing.__globals__[name]) for name in sorted(_names(code)) if name in thing.__globals__)
    return code, thing.__defaults__, defaults, used, tuple(cell.cell_contents for cell in thing.__closure__ or ())


def _names(code: CodeType) -> set[str]:
    """The global names that it reads, also in the functions and comprehensions inside it."""
    own = {step.argval for step in dis.get_instructions(code) if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    return own.union(*(_names(inner) for inner in code.co_consts if isinstance(inner, CodeType)))
