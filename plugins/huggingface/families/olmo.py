"""OLMo 2, with norms after each sublayer and across heads; and OLMo 3, which adds windows."""

from plugformer.plugins.huggingface.families.decoder import Decoder, forms_of, in_layers
from plugformer.plugins.huggingface.family import Documents, Tree

NORMS = {
    "output_norms.attention": "post_attention_layernorm",
    "output_norms.feedforward": "post_feedforward_layernorm",
    "attention.modifiers.qk_norm_across_heads.query_norm": "self_attn.q_norm",
    "attention.modifiers.qk_norm_across_heads.key_norm": "self_attn.k_norm",
}


class Olmo2(Decoder):
    model_type, forms = "olmo2", forms_of("Olmo2")
    names = {**Decoder.names, **in_layers(NORMS)}
    constants = {"mlp_bias": False}

    def body(self, documents: Documents) -> Tree:
        return super().body(documents) | {"block": "output_norm", "modifiers": {"qk_norm_across_heads": True}}


class Olmo3(Olmo2):
    model_type, forms, windows, rope_by_type = "olmo3", forms_of("Olmo3"), "by_type", True
