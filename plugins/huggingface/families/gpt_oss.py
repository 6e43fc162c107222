"""gpt-oss."""

from collections.abc import Mapping

from plugformer.plugins.huggingface import rotary
from plugformer.plugins.huggingface.families.decoder import Decoder, forms_of, in_layers
from plugformer.plugins.huggingface.families.experts import WithExperts, routed
from plugformer.plugins.huggingface.family import Documents, Facts, Tree, parts_of
from plugformer.plugins.huggingface.layouts import Interleaved, Layout

FUSED = {"gate_up_proj": ("gate", "up"), "down_proj": ("down",)}
EXPERTS = {
    f"mlp.experts.{theirs}{suffix}": [f"feedforward.experts.{name}.{leaf}" for name in ours]
    for theirs, ours in FUSED.items()
    for leaf, suffix in (("weight", ""), ("bias", "_bias"))
}
"""Each stored tensor, with those of ours that it holds."""


class GptOss(WithExperts):
    """gpt-oss: attention sinks, sliding windows, and MoE with biases and a clamped SwiGLU."""

    model_type = "gpt_oss"
    forms = forms_of("GptOss")
    windows = "by_type"
    names = {
        **Decoder.names,
        **in_layers({"attention.modifiers.sinks.logits": "self_attn.sinks", "feedforward.router": "mlp.router"}),
        **in_layers({name: theirs for theirs, ours in EXPERTS.items() for name in ours}),
    }
    constants = {"mlp_bias": False, "hidden_act": "silu"}

    def layouts_at(self, layer: int | None) -> Mapping[str, tuple[Layout, int]]:
        each = (parts_of(Interleaved(len(ours), self.experts), "decoder", *ours) for ours in EXPERTS.values())
        return {name: layout for layouts in each for name, layout in layouts.items()}

    def body(self, documents: Documents) -> Tree:
        return super().body(documents) | {"modifiers": {"sinks": True}}

    def mixture(self) -> Tree:
        return super().mixture() | {"bias": True, "router_bias": True}

    def choose_activation(self) -> Tree:
        config = self.config
        return {"name": "clamped_swiglu", "alpha": config.get("swiglu_alpha", 1.702), "limit": config["swiglu_limit"]}

    @classmethod
    def describe(cls, facts: Facts) -> Tree:
        config = super().describe(facts)
        rule, hidden = routed(facts)
        return config | {
            "num_local_experts": rule.experts,
            "intermediate_size": hidden,
            "swiglu_alpha": facts.option("activation", "alpha", 1.702),
            "swiglu_limit": facts.option("activation", "limit", 7.0),
            "rope_scaling": rotary.parameters(facts),  # null would mean YaRN
        }
