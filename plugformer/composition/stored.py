"""Keeping the meaning of a composition that was written down earlier, as plugins and options come and go."""

import json
from collections.abc import Callable, Container
from typing import Any

from plugformer.composition.keys import MODEL_KEYS
from plugformer.composition.spec import Tree, kind_of
from plugformer.registry.catalog import Registry
from plugformer.registry.kinds import KINDS, LISTS
from plugformer.registry.options import REQUIRED


def with_bundled_names(tree: Tree, registry: Registry, but: Container[tuple[str, str]] = ()) -> Tree:
    """Each name made to mean the bundled part, where a plugin has taken it. `but` holds kinds and names to leave."""

    def qualified(kind: str, choice: Any) -> Any:
        name = choice.get("name") if isinstance(choice, dict) else choice
        if not isinstance(name, str) or (kind, name) in but or not (bundled := registry[kind].displaced(name)):
            return choice
        return choice | {"name": bundled} if isinstance(choice, dict) else bundled

    return _each_choice(tree, qualified)


def with_added_options(model: Tree, registry: Registry) -> Tree:
    """A stored spec with the defaults of the options that bundled parts have gained since."""

    def completed(kind: str, choice: Any) -> Any:
        entry = registry[kind].get(str(choice.get("name"))) if isinstance(choice, dict) else None
        if entry is None or not entry.origin.bundled:
            return choice
        added = {k: o.default for k, o in entry.options.items() if k not in choice and o.default is not REQUIRED}
        return choice | json.loads(json.dumps(added))

    return _each_choice(model, completed)


def _each_choice(tree: Tree, change: Callable[[str, Any], Any]) -> Tree:
    def changed(key: Any, value: Any) -> Any:
        if key in MODEL_KEYS and kind_of(key) in KINDS:
            return change(kind_of(key), value)
        return _each_choice(value, change) if isinstance(value, dict) and key not in LISTS else value

    return {key: changed(key, value) for key, value in tree.items()}
