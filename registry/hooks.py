"""The one pluggy hook, through which built-in and third-party parts register alike."""

from typing import TYPE_CHECKING

import pluggy

if TYPE_CHECKING:
    from plugformer.registry.catalog import Registrar

ENTRY_POINT_GROUP = "plugformer"
CONTRACT_VERSION = 2
"""A plugin module may set `PLUGFORMER_CONTRACT`; a release with a lower version refuses it."""

hookspec = pluggy.HookspecMarker(ENTRY_POINT_GROUP)
hookimpl = pluggy.HookimplMarker(ENTRY_POINT_GROUP)


@hookspec
def plugformer_register(registry: "Registrar") -> None:
    """Add components with `registry.add(kind, name, cls)` and YAML with `registry.add_configs(folder)`."""
