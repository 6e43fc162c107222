"""The `flash` backend: FlashAttention, which is exact attention in linear memory, for every request."""

from plugformer.plugins.flash.backend import Flash
from plugformer.registry.catalog import Registrar
from plugformer.registry.hooks import hookimpl


@hookimpl
def plugformer_register(registry: Registrar) -> None:
    registry.add("backend", "flash", Flash)
