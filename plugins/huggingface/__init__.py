"""The `huggingface` importer: each transformers family as a mapping onto the ordinary components."""

from plugformer.plugins.huggingface.importer import HuggingFace
from plugformer.plugins.huggingface.tokenizer import HubTokenizer
from plugformer.registry.catalog import Registrar
from plugformer.registry.hooks import hookimpl


@hookimpl
def plugformer_register(registry: Registrar) -> None:
    registry.add("importer", "huggingface", HuggingFace)
    registry.add("tokenizer", "huggingface", HubTokenizer)
