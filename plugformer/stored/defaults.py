"""Filling in the keys and options that were added after a run was stored. Their defaults keep the old behaviour."""

import json
from typing import Any

from plugformer.composition.bundled_names import each_choice
from plugformer.composition.run import RunSpec
from plugformer.composition.spec import Tree
from plugformer.registry.catalog import Registry
from plugformer.registry.kinds import KINDS
from plugformer.registry.options import REQUIRED


def with_added_defaults(record: Tree, registry: Registry) -> Tree:
    """A run's record, with every run key and every option of a bundled part."""
    if "run" not in record or "model" not in record:
        return record

    def completed(kind: str, choice: Any) -> Any:
        entry = registry[kind].get(str(choice.get("name"))) if isinstance(choice, dict) else None
        if entry is None or not entry.origin.bundled:
            return choice
        added = {k: o.default for k, o in entry.options.items() if k not in choice and o.default is not REQUIRED}
        return choice | json.loads(json.dumps(added))

    run = dict(record["run"])
    for key, default in RunSpec().to_data().items():
        if key in KINDS:
            run[key] = completed(key, run.get(key, default))
        elif isinstance(default, dict):
            run[key] = default | run.get(key, {})
        else:
            run.setdefault(key, default)
    return record | {"run": run, "model": each_choice(record["model"], completed)}
