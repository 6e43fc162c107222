"""Refusing a config that nests too deeply, or that is short and yet expands into millions of values."""

import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import accumulate
from typing import Any, TextIO

import yaml

from plugformer.composition.spec import Tree
from plugformer.registry.errors import ConfigError
from plugformer.registry.limits import DEEPEST_NESTING, MOST_CONFIG_VALUES, refuse_above

REFERENCE = re.compile(r"\$\{[^${}]*?(\w+)\]?\s*\}")
"""An interpolation, with the last part of the key that it names."""
DEPTH_CHANGES = {"[": 1, "{": 1, "(": 1, "]": -1, "}": -1, ")": -1}


def check_override(text: str) -> None:
    """Refuse an override whose dotted key and brackets nest too deeply. Brackets in plain quoted text do not count."""
    key, _, value = text.partition("=")
    grammar = value if "${" in value else re.sub(r"""'[^']*'|"[^"]*\"""", "", value)
    depth = key.count(".") + max(accumulate((DEPTH_CHANGES.get(character, 0) for character in grammar), initial=0))
    refuse_above(DEEPEST_NESTING, depth, f"The nesting of {text[:40]}..., {depth:,} deep,")


def check_yaml(file: TextIO) -> None:
    """Refuse YAML that is too deep or too large. Parser events are counted, so no alias is ever expanded."""
    sizes: dict[str | None, int] = {}
    unclosed: list[tuple[str | None, int]] = []
    count, name = 0, getattr(file, "name", "the YAML")
    for event in yaml.parse(file):
        if isinstance(event, yaml.AliasEvent):
            if any(anchor == event.anchor for anchor, _ in unclosed):
                raise ConfigError(f"{name}: the alias *{event.anchor} stands inside what it names.")
            count += sizes.get(event.anchor, 1)
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = unclosed.pop()
            sizes[anchor] = count - before
        elif isinstance(event, yaml.NodeEvent):
            if isinstance(event, yaml.CollectionStartEvent):
                unclosed.append((event.anchor, count))
            count += 1
        refuse_above(DEEPEST_NESTING, len(unclosed), f"The nesting in {name}")
        refuse_above(MOST_CONFIG_VALUES, count, f"The number of values in {name}, with its aliases written out,")


def check_interpolations(tree: Tree) -> None:
    """Refuse `${...}` that expands too far. Each is assumed to mean the largest value under any key of that name."""
    named: dict[str, list[Any]] = defaultdict(list)
    for key, value in _entries(tree):
        named[key].append(value)
    sizes: dict[str, int] = {}

    def size_of(value: Any) -> int:
        if isinstance(value, dict | list):
            return sum(map(size_of, value.values() if isinstance(value, dict) else value))
        names = REFERENCE.findall(str(value))
        for name in names:
            if name not in sizes:
                sizes[name] = 1  # ends a circular reference, which OmegaConf will report
                sizes[name] = max(map(size_of, named[name]), default=1)
        return 1 + sum(sizes[name] for name in names)

    refuse_above(MOST_CONFIG_VALUES, size_of(tree), "The number of values, with each ${...} written out,")


def _entries(value: Any) -> Iterator[tuple[str, Any]]:
    """Every key or index in nested data, with its value."""
    if isinstance(value, list):
        value = dict(enumerate(value))
    if not isinstance(value, dict):
        return
    for key, item in value.items():
        yield str(key), item
        yield from _entries(item)
