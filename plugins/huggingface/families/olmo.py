"""OLMo 2 and OLMo 3."""

from plugformer.plugins.huggingface.families.decoder import Decoder, forms_of, in_layers
from plugformer.plugins.huggingface.family import Documents, Tree

NORMS = {
    "output_norms.attention": "post_attention_layernorm",
    "output_norms.feedforward": "post_feedforward_layernorm",
    "attention.modifiers.qk_norm_across_heads.query_norm": "self_attn.q_norm",
    "attention.modifiers.qk_norm_across_heads.key_norm": "self_attn.k_norm",
}


class Olmo2(Decoder):
    """OLMo 2: a norm after each sublayer, and QK-norm across heads."""

    model_type = "olmo2"
    forms = forms_of("Olmo2")
    names = {**Decoder.names, **in_layers(NORMS)}
    constants = {"mlp_bias": False}

    def body(self, documents: Documents) -> Tree:
        return super().body(documents) | {"block": "output_norm", "modifiers": {"qk_norm_across_heads": True}}


class Olmo3(Olmo2):
    """OLMo 3: OLMo 2 with a sliding window in some layers."""

    model_type = "olmo3"
    forms = forms_of("Olmo3")
    windows = "by_type"
    rope_by_type = True
