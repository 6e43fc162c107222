"""The `fla` scan: flash-linear-attention's Triton kernels, where that package is installed."""

from plugformer.plugins.fla.scan import FlashLinearAttention
from plugformer.registry.catalog import Registrar
from plugformer.registry.hooks import hookimpl


@hookimpl
def plugformer_register(registry: Registrar) -> None:
    registry.add("scan", "fla", FlashLinearAttention)
