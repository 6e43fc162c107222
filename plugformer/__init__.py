"""Compose Transformers from registered parts, and find out whether a change helps.

Names are imported on first use, so that `plugformer --help` does not wait for PyTorch.
"""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

# In a checkout, registry/, components/, plugins/ and conf/ lie beside this folder and not inside it.
_here = Path(__file__).resolve().parent
if not (_here / "registry").is_dir():
    __path__.append(str(_here.parent))

# From here on, it is known which source each of the user's modules ran, and what it read as it loaded.
import_module("plugformer.registry.watching").start()

if TYPE_CHECKING:
    from plugformer.api import *  # noqa: F403
else:

    def __getattr__(name: str) -> Any:
        if name == "__version__":
            return import_module("importlib.metadata").version("plugformer")
        submodule = (_here / name).is_dir() or (_here / f"{name}.py").is_file()
        if submodule and not name.startswith("_"):
            return import_module(f"plugformer.{name}")
        if name == "__all__" or not name.startswith("_"):
            api = import_module("plugformer.api")
            if name == "__all__" or name in api.__all__:
                return getattr(api, name)
        raise AttributeError(f"module 'plugformer' has no attribute '{name}'")

    def __dir__() -> list[str]:
        return list(import_module("plugformer.api").__all__)
