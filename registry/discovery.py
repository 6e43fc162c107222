"""Finding plugins, and keeping a broken one from taking the others down."""

import importlib.util
import sys
import warnings
from collections.abc import Iterable
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from pathlib import Path

import pluggy

from plugformer.registry import hooks
from plugformer.registry.catalog import Registrar, Registry
from plugformer.registry.entries import Origin
from plugformer.registry.errors import PlugformerError, PluginError, PluginWarning


@cache
def installed() -> Registry:
    """This process's registry: every installed plugin, and whatever has been added to it since."""
    return discover(entry_points(group=hooks.ENTRY_POINT_GROUP))


def discover(points: Iterable[EntryPoint]) -> Registry:
    """Walk entry points. pluggy's own loader would stop at the first broken one and skip a repeated name."""
    registry = Registry()
    plugins = [(Origin(p.dist.name, p.dist.version) if p.dist else Origin(p.module), p) for p in points]
    taken: set[tuple[str, str, str]] = set()
    for origin, point in sorted(plugins, key=lambda item: (not item[0].bundled, item[0].package, item[1].name)):
        try:
            registrar = collect(point.load(), origin)
            names = {(origin.package, kind, name) for kind, name in registrar.entries}
            if repeated := names & taken:
                raise PluginError("the {1} '{2}' is registered twice.".format(*min(repeated)))
        except (Exception, SystemExit) as error:
            registry.failures[origin.package] = reason = _reason(error)
            message = f"The plugin {origin.package} ({point.value}) was left out: {reason}"
            warnings.warn(message, PluginWarning, stacklevel=2)
        else:
            taken |= names
            registry.accept(registrar)
    return registry


def collect(plugin: object, origin: Origin) -> Registrar:
    """Call one plugin's hook, and return what it offers."""
    if (wanted := getattr(plugin, "PLUGFORMER_CONTRACT", hooks.CONTRACT_VERSION)) > hooks.CONTRACT_VERSION:
        raise PluginError(
            f"it was written for contract version {wanted}, and this plugformer has version "
            f"{hooks.CONTRACT_VERSION}. Upgrade plugformer."
        )
    manager = pluggy.PluginManager(hooks.ENTRY_POINT_GROUP)
    manager.add_hookspecs(hooks)
    manager.register(plugin, origin.package)
    called = {hook.name for hook in manager.get_hookcallers(plugin) or []}
    if misspelt := called - {"plugformer_register"}:
        raise PluginError(f"'{min(misspelt)}' is not a hook. Name the function plugformer_register.")
    if not called:
        raise PluginError("it has no function plugformer_register(registry) marked with @plugformer.hookimpl.")
    registrar = Registrar(origin)
    manager.hook.plugformer_register(registry=registrar)
    return registrar


@cache
def load_file(path: Path) -> Origin:
    """Add a loose plugin file to this process's registry. It was asked for by name, so a fault is an error."""
    spec = importlib.util.spec_from_file_location(f"plugformer_file_{path.stem}", path)
    if spec is None or spec.loader is None or not path.is_file():
        raise PluginError(f"--plugin {path}: there is no such Python file.")
    origin = Origin(path.stem, file=str(path))
    registry = installed()
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
        registry.accept(collect(module, origin))
    except Exception as error:
        raise PluginError(f"--plugin {path}: {_reason(error)}") from error
    return origin


def _reason(error: BaseException) -> str:
    text = " ".join(str(error).split())
    return text if isinstance(error, PlugformerError) else f"{type(error).__name__}: {text}"
