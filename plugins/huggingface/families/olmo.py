"""OLMo 2, OLMo 3, OLMoE and OLMo Hybrid."""

from dataclasses import replace

from plugformer.plugins.huggingface import rotary
from plugformer.plugins.huggingface.families.decoder import ACROSS_HEADS_NORMS, Decoder, forms_of, in_layers
from plugformer.plugins.huggingface.families.delta import CONVS, DECAY, WithDelta
from plugformer.plugins.huggingface.families.experts import WithExperts, expert_names, routed
from plugformer.plugins.huggingface.family import Documents, Facts, Tree, projections
from plugformer.plugins.huggingface.layouts import Place

OUTPUT_NORMS = {
    "output_norms.attention": "post_attention_layernorm",
    "output_norms.feedforward": "post_feedforward_layernorm",
}
DELTA_EPS = 1e-5
"""transformers gives the norm inside Gated DeltaNet this, whatever `rms_norm_eps` is."""


class Olmo2(Decoder):
    """OLMo 2: a norm after each sublayer, and QK-norm across heads."""

    model_type = "olmo2"
    forms = forms_of("Olmo2")
    names = {**Decoder.names, **ACROSS_HEADS_NORMS, **in_layers(OUTPUT_NORMS)}
    constants = {"mlp_bias": False}

    def body(self, documents: Documents) -> Tree:
        return super().body(documents) | {"modifiers": {"qk_norm_across_heads": True}}

    def layer(self, index: int) -> Tree:
        return super().layer(index) | {"block": "output_norm"}


class Olmo3(Olmo2):
    """OLMo 3: OLMo 2 with a sliding window in some layers."""

    model_type = "olmo3"
    forms = forms_of("Olmo3")
    windows = "by_type"
    rope_by_type = True


class Olmoe(WithExperts):
    """OLMoE: a pre-norm mixture of experts, with QK-norm across heads (Muennighoff et al. 2024)."""

    model_type = "olmoe"
    forms = forms_of("Olmoe", classifier=False)
    names = {**Decoder.names, **ACROSS_HEADS_NORMS, **expert_names("mlp")}
    constants = {"mlp_bias": False}
    fixed = {"sliding_window": None}

    @property
    def experts(self) -> int:
        return int(self.config["num_experts"])

    def body(self, documents: Documents) -> Tree:
        clipping = {} if (limit := self.config["clip_qkv"]) is None else {"clip_qkv": {"limit": limit}}
        return super().body(documents) | {"modifiers": {"qk_norm_across_heads": True, **clipping}}

    def mixture(self) -> Tree:
        return super().mixture() | {"renormalize": self.config["norm_topk_prob"]}

    @classmethod
    def describe(cls, facts: Facts) -> Tree:
        rule, hidden = routed(facts)
        return super().describe(facts) | {
            "num_experts": rule.experts,
            "intermediate_size": hidden,
            "norm_topk_prob": rule.renormalize,
            "clip_qkv": facts.listed_option("modifiers", "clip_qkv", "limit"),
        }


class OlmoHybrid(WithDelta, Olmo2):
    """OLMo Hybrid: pre-norm layers of Gated DeltaNet, and OLMo 2's layers between them, with or without RoPE."""

    model_type = "olmo_hybrid"
    forms = forms_of("OlmoHybrid", classifier=False)
    delta_names = {
        **DECAY,
        **projections("attention", "linear_attn", "q_proj", "k_proj", "v_proj", "o_proj"),
        **{ours: f"linear_attn.{letter}_conv1d" for ours, letter in zip(CONVS, "qkv", strict=True)},
        "attention.gate": "linear_attn.g_proj",
        "attention.beta": "linear_attn.b_proj",
        "attention.decay.step": "linear_attn.a_proj",
        "attention.norm": "linear_attn.o_norm",
    }
    renamed = {"attention_layer_norm": "input_layernorm", "feedforward_layer_norm": "post_attention_layernorm"}

    def place(self, ours: str) -> Place:
        """The three convolutions are published apart. transformers joins them, and saves them whole or in thirds."""
        place = super().place(ours)
        for part, conv in enumerate(CONVS):
            if ours.endswith(f"{conv}.weight"):
                mixer = place.names[0].rsplit(".", 2)[0]
                names = tuple(f"{mixer}.{which}conv1d.weight" for which in ("", "q_", "k_", "v_"))
                return replace(place, otherwise=Place(names, self.joined_qkv, part, joined=True))
        return place

    def layer(self, index: int) -> Tree:
        return super().layer(index) | ({"block": "pre_norm"} if self.is_linear(index) else {})

    def positional(self, index: int) -> Tree:
        return {"name": "none"} if rotary.parameters_of(self)["rope_theta"] is None else super().positional(index)

    def mixer(self) -> Tree:
        return super().mixer() | {
            "negative_eigenvalues": self.config["linear_allow_neg_eigval"],
            "norm_eps": None if self.config["rms_norm_eps"] == DELTA_EPS else DELTA_EPS,
        }

    @classmethod
    def describe(cls, facts: Facts) -> Tree:
        config = super().describe(facts)
        config["linear_allow_neg_eigval"] = any(
            layer.option("attention", "negative_eigenvalues") for layer in facts.layers
        )
        if all(layer.wiring.rotation is None for layer in facts.layers):
            del config["rope_theta"], config["rope_scaling"]
            config["rope_parameters"] = {"rope_theta": None}
        return config
