"""Phi-3."""

from collections.abc import Mapping

from plugformer.plugins.huggingface.families.decoder import GATE_UP, QKV, Decoder, forms_of, in_layers
from plugformer.plugins.huggingface.family import Documents, Facts, Tree, parts_of
from plugformer.plugins.huggingface.layouts import Fused, Layout, Split


class Phi3(Decoder):
    """Phi-3: Llama with fused QKV and gate-up weights (Abdin et al. 2024)."""

    model_type = "phi3"
    forms = forms_of("Phi3")
    windows = "all"
    partial_rope = longrope = True
    names = {
        **Decoder.names,
        **in_layers(dict.fromkeys(QKV, "self_attn.qkv_proj") | dict.fromkeys(GATE_UP, "mlp.gate_up_proj")),
    }
    constants = {"attention_bias": False, "mlp_bias": False}
    refuses_remote_code = False

    def layouts_at(self, layer: int | None) -> Mapping[str, tuple[Layout, int]]:
        queries, keys = (self.config[f"num_{kind}_heads"] * self.head_dim for kind in ("attention", "key_value"))
        return parts_of(Split((queries, keys, keys)), "decoder", *QKV) | parts_of(Fused(2), "decoder", *GATE_UP)

    def body(self, documents: Documents) -> Tree:
        dropout = self.config["resid_pdrop"]
        return super().body(documents) | ({"layers": {"every1": {"dropout": dropout}}} if dropout else {})

    @classmethod
    def describe(cls, facts: Facts) -> Tree:
        trained_at = {"original_max_position_embeddings": facts.spec.max_length}
        return trained_at | super().describe(facts) | {"resid_pdrop": facts.layer.dropout}
