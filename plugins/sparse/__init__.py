"""The `sparse` backend: block-sparse attention, which skips the tiles that a mask leaves empty."""

from plugformer.plugins.sparse.backend import Sparse
from plugformer.registry.catalog import Registrar
from plugformer.registry.hooks import hookimpl


@hookimpl
def plugformer_register(registry: Registrar) -> None:
    registry.add("backend", "sparse", Sparse)
