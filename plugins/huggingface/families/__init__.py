"""The supported families, by their `model_type`."""

from plugformer.plugins.huggingface.families import bart, bert, gpt2, llama, neox, t5, vit
from plugformer.plugins.huggingface.family import Family

_ALL: tuple[type[Family], ...] = (
    *(gpt2.GPT2, llama.Llama, llama.Mistral, neox.NeoX),
    *(bert.Bert, bert.Roberta, bert.DistilBert, vit.ViT),
    *(t5.T5, bart.Bart),
)
FAMILIES = {family.model_type: family for family in _ALL}
