"""Making a bundled preset, or a stored model, mean the bundled parts even where a plugin has taken their names.

A plugin may take any name that is not reserved (see `registry/reserved.py`). The bundled part is then
`plugformer:NAME`, and settings that meant it are rewritten to say so.
"""

from collections.abc import Callable, Container
from typing import Any

from plugformer.composition.keys import MODEL_KEYS
from plugformer.composition.spec import Tree, kind_of
from plugformer.registry.catalog import Registry
from plugformer.registry.kinds import KINDS, LISTS


def with_bundled_names(tree: Tree, registry: Registry, but: Container[tuple[str, str]] = ()) -> Tree:
    """`tree` with `plugformer:` before each name that a plugin has taken. `but` holds kinds and names to leave."""

    def qualified(kind: str, choice: Any) -> Any:
        name = choice.get("name") if isinstance(choice, dict) else choice
        if not isinstance(name, str) or (kind, name) in but or not (bundled := registry[kind].displaced(name)):
            return choice
        return choice | {"name": bundled} if isinstance(choice, dict) else bundled

    if isinstance(processors := tree.get("processors"), dict):
        tree = tree | {"processors": {qualified("processor", name): its for name, its in processors.items()}}
    return each_choice(tree, qualified)


def each_choice(tree: Tree, change: Callable[[str, Any], Any]) -> Tree:
    """A model's settings, with `change(kind, choice)` in place of the choice in each slot, at every scope."""

    def changed(key: Any, value: Any) -> Any:
        if key in MODEL_KEYS and kind_of(key) in KINDS:
            return change(kind_of(key), value)
        return each_choice(value, change) if isinstance(value, dict) and key not in LISTS else value

    return {key: changed(key, value) for key, value in tree.items()}
