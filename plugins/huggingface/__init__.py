"""The `huggingface` importer: each transformers family as a mapping onto the ordinary components.

A package that adds a family of its own imports what it needs from here.
"""

from plugformer.plugins.huggingface.families import FAMILIES
from plugformer.plugins.huggingface.families.decoder import Decoder, forms_of, in_layers
from plugformer.plugins.huggingface.families.delta import WithDelta
from plugformer.plugins.huggingface.families.experts import WithExperts, WithSigmoidRouting
from plugformer.plugins.huggingface.family import Facts, Family, Form
from plugformer.plugins.huggingface.importer import HuggingFace
from plugformer.plugins.huggingface.tokenizer import HubTokenizer
from plugformer.registry.catalog import Registrar
from plugformer.registry.hooks import hookimpl

__all__ = [
    "Decoder",
    "Facts",
    "Family",
    "Form",
    "WithDelta",
    "WithExperts",
    "WithSigmoidRouting",
    "forms_of",
    "in_layers",
]


@hookimpl
def plugformer_register(registry: Registrar) -> None:
    registry.add("importer", "huggingface", HuggingFace)
    registry.add("tokenizer", "huggingface", HubTokenizer)
    for model_type, family in FAMILIES.items():
        registry.add("family", model_type, family)
