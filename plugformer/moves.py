"""Released import paths that have moved, and the finder that keeps them working."""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

MOVES = {
    "accounting": "analysis.costs",
    "checkpoint": "checkpoints.format",
    "components.backends.online": "components.kernels.online_softmax",
    "components.backends.tile_bias": "components.kernels.tile_bias",
    "components.backends.tiling": "components.kernels.tiling",
    "components.cpu": "components.kernels",
    "components.cpu.entropy": "components.kernels.cross_entropy",
    "components.cpu.entropy:ChunkedEntropy": "components.kernels.cross_entropy:ChunkedCrossEntropy",
    "components.cpu.entropy:chunked_entropy": "components.kernels.cross_entropy:chunked_cross_entropy",
    "components.cpu.products": "components.kernels.matmul",
    "components.cpu.tape": "components.kernels.tape",
    "components.cpu.witness": "components.kernels.trace_guard",
    "components.cpu.witness:Witness": "components.kernels.trace_guard:TraceGuard",
    "components.inspection": "components.kernels.modes",
    "components.inspection:hooked": "components.kernels.torch_internals:hooked",
    "components.positional.stretch": "components.positional.rope_scaling",
    "components.positional.stretch:Stretch": "components.positional.rope_scaling:RopeScaling",
    "components.skeleton": "components.model",
    "components.skeleton.ancestry": "components.cache.beam_ancestry",
    "components.skeleton.cache": "components.cache.kv_cache",
    "components.skeleton.context": "components.model.context",
    "components.skeleton.context:Source": "components.model.forward_pass:EncoderOutput",
    "components.skeleton.generation": "components.generation.generate",
    "components.skeleton.inputs": "components.inputs",
    "components.skeleton.model": "components.model.network",
    "components.skeleton.model:Model": "components.architectures:Model",
    "components.skeleton.session": "components.generation.session",
    "components.skeleton.slots": "components.cache.layouts",
    "components.skeleton.stack": "components.model.stack",
    "components.skeleton.steps": "components.generation.steps",
    "components.skeleton.wiring": "components.model.wiring",
    "digests": "checkpoints.digests",
    "exporting": "checkpoints.export",
    "extras": "utils.extras",
    "hardware": "training.hardware",
    "images": "data.pixels",
    "kernels": "analysis.kernel_choice",
    "models": "blueprint",
    "models:importers": "checkpoints.opening:importers",
    "pictures": "analysis.drawings",
    "plugins.sparse.memo": "plugins.sparse.mask_cache",
    "plugins.sparse.memo:remembered": "plugins.sparse.mask_cache:cached_mask",
    "plugins.sparse.survey": "plugins.sparse.block_layout",
    "plugins.sparse.survey:survey": "plugins.sparse.block_layout:occupied_strips",
    "provenance": "checkpoints.provenance",
    "storage": "utils.storage",
    "sweeps.board": "sweeps.running.progress_files",
    "sweeps.board:Board": "sweeps.running.progress_files:ProgressFiles",
    "sweeps.causality": "training.causality",
    "sweeps.design": "sweeps.designing.variants",
    "sweeps.factorial": "sweeps.reporting.factorial",
    "sweeps.grid": "sweeps.designing.grid",
    "sweeps.launch": "sweeps.running.launch",
    "sweeps.launcher": "sweeps.running.launcher",
    "sweeps.loose": "sweeps.reporting.run_discovery",
    "sweeps.matching": "sweeps.designing.matching",
    "sweeps.numbering": "sweeps.running.numbering",
    "sweeps.plan": "sweeps.designing.plan",
    "sweeps.progress": "sweeps.running.progress",
    "sweeps.reach": "sweeps.designing.idle_patterns",
    "sweeps.reports": "sweeps.reporting",
    "sweeps.reports.caveats": "sweeps.reporting.caveats",
    "sweeps.reports.files": "sweeps.reporting.files",
    "sweeps.reports.latex": "sweeps.reporting.latex",
    "sweeps.reports.markdown": "sweeps.reporting.markdown",
    "sweeps.reports.page": "sweeps.reporting.page",
    "sweeps.reports.plots": "sweeps.reporting.plots",
    "sweeps.reports.records": "sweeps.reporting.records",
    "sweeps.reports.summary": "sweeps.reporting.summary",
    "sweeps.reports.tables": "sweeps.reporting.tables",
    "sweeps.reports.terminal": "sweeps.reporting.terminal",
    "sweeps.sharing": "sweeps.running.sharing",
    "sweeps.sharing:Share": "sweeps.running.sharing:Resources",
    "sweeps.statistics": "sweeps.reporting.statistics",
    "sweeps.worker": "sweeps.running.worker",
    "training.lineage": "training.inherited_config",
    "transfer": "checkpoints.transfer",
    "workspace": "composition.workspace",
}
"""Old to new, under `plugformer`. `module:name` is for a name that did not go where its module went."""


class Forwarder(ModuleType):
    """Stands at an old path, and reads and sets names where they now are."""

    def __getattr__(self, name: str) -> Any:
        if name == "__all__":
            return dir(self)
        if name.startswith("__"):
            raise AttributeError(name)
        if f"{_short(self.__name__)}.{name}" in MOVES:
            return import_module(f"{self.__name__}.{name}")
        return getattr(*_now(self.__name__, name))

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("__") or isinstance(value, Forwarder):  # the import system's own bookkeeping
            super().__setattr__(name, value)
        else:
            setattr(*_now(self.__name__, name), value)

    def __dir__(self) -> list[str]:
        old = _short(self.__name__)
        apart = [key.partition(":")[2] for key in MOVES if key.startswith(f"{old}:")]
        return [name for name in (*vars(import_module(f"plugformer.{MOVES[old]}")), *apart) if name[0] != "_"]


class Finder:
    """Both the finder and the loader of the old paths, for `sys.meta_path`."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if not name.startswith("plugformer.") or (old := _short(name)) not in MOVES:
            return None
        is_package = any(key.startswith(f"{old}.") for key in MOVES)
        return ModuleSpec(name, self, is_package=is_package)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        return Forwarder(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        """A forwarder has no code to run."""


def install() -> None:
    """First in line, since a checkout may keep an old folder for its `__pycache__`, which would pass for a package."""
    sys.meta_path.insert(0, Finder())


def _short(module: str) -> str:
    return module.removeprefix("plugformer.")


def _now(module: str, name: str) -> tuple[ModuleType, str]:
    old = _short(module)
    new, _, renamed = MOVES.get(f"{old}:{name}", MOVES[old]).partition(":")
    return import_module(f"plugformer.{new}"), renamed or name
