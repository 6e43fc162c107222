"""Qwen3-Next."""

from collections.abc import Mapping

from plugformer.components.attention.gated_delta import GatedDelta
from plugformer.plugins.huggingface.families.decoder import FULL, forms_of, in_layers, mlp_names
from plugformer.plugins.huggingface.families.experts import has_experts
from plugformer.plugins.huggingface.families.qwen import Qwen3Moe
from plugformer.plugins.huggingface.family import Documents, Facts, Tree, parts_of
from plugformer.plugins.huggingface.layouts import Fused, Layout, LessOne, Split

LINEAR = "linear_attention"
QUERY_AND_GATE = ("attention.query", "attention.modifiers.output_gate.gate")
QKVZ = ("attention.query", "attention.key", "attention.value", "attention.gate")
BA = ("attention.beta", "attention.decay.step")
CONVS = ("attention.convs.query", "attention.convs.key", "attention.convs.value")
DELTA = {
    **dict.fromkeys(QKVZ, "linear_attn.in_proj_qkvz"),
    **dict.fromkeys(BA, "linear_attn.in_proj_ba"),
    **dict.fromkeys(CONVS, "linear_attn.conv1d"),
    "attention.decay.step_bias": "linear_attn.dt_bias",
    "attention.decay.log_rate": "linear_attn.A_log",
    "attention.norm": "linear_attn.norm",
    "attention.out": "linear_attn.out_proj",
}


class Qwen3Next(Qwen3Moe):
    """Qwen3-Next: Gated DeltaNet in most layers, gated attention in the others, and MoE with a shared expert."""

    model_type = "qwen3_next"
    forms = forms_of("Qwen3Next")
    windows = None
    partial_rope = True
    names = {
        **Qwen3Moe.names,
        **in_layers(dict.fromkeys(QUERY_AND_GATE, "self_attn.q_proj")),
        **mlp_names("feedforward.shared", "mlp.shared_expert"),
        **in_layers({"feedforward.shared_gate": "mlp.shared_expert_gate"}),
    }
    layouts = {ours: (LessOne(), 0) for ours in names if "norm" in ours}
    ignored = (*Qwen3Moe.ignored, r"mtp\..*")  # multi-token prediction, for speculative decoding
    fixed = {"hidden_act": "silu"}  # the convolutions use it too

    def is_linear(self, layer: int | None) -> bool:
        kind = FULL if layer is None else self.config["layer_types"][layer]
        return bool(self.choose("layer_types", kind, {LINEAR: True, FULL: False}))

    def names_at(self, layer: int | None) -> Mapping[str, str]:
        return {**self.names, **in_layers(DELTA if self.is_linear(layer) else {})}

    def layouts_at(self, layer: int | None) -> Mapping[str, tuple[Layout, int]]:
        """The fused projections go key head by key head."""
        config = self.config
        heads = self.config["linear_num_key_heads"]
        if not self.is_linear(layer):
            return {**self.layouts, **parts_of(Fused(2, config["num_attention_heads"]), "decoder", *QUERY_AND_GATE)}
        key = config["linear_key_head_dim"]
        values = config["linear_value_head_dim"] * config["linear_num_value_heads"] // heads
        return {
            **self.layouts,
            **parts_of(Split((key, key, values, values), heads), "decoder", *QKVZ),
            **parts_of(Fused(2, heads), "decoder", *BA),
            **parts_of(Split((heads * key, heads * key, heads * values)), "decoder", *CONVS),
        }

    def body(self, documents: Documents) -> Tree:
        return super().body(documents) | {"modifiers": {"output_gate": {"bias": self.config["attention_bias"]}}}

    def layer(self, index: int) -> Tree:
        if not self.is_linear(index):
            return super().layer(index)
        config = self.config
        heads = self.config["linear_num_key_heads"]
        if config["linear_num_value_heads"] % heads:
            self.refuse("linear_num_value_heads", config["linear_num_value_heads"])
        mixer = {
            "name": "gated_delta",
            "head_dim": config["linear_key_head_dim"],
            "value_dim": config["linear_value_head_dim"],
            "group_size": config["linear_num_value_heads"] // heads,
            "conv_size": config["linear_conv_kernel_dim"],
        }
        return super().layer(index) | {"heads": heads, "attention": mixer}

    def mixture(self) -> Tree:
        shared = {"shared": 1, "shared_hidden": self.config["shared_expert_intermediate_size"], "shared_gate": True}
        return super().mixture() | shared

    @classmethod
    def describe(cls, facts: Facts) -> Tree:
        linear = [isinstance(layer.attention, GatedDelta) for layer in facts.layers]
        config = super().describe(facts) | {"layer_types": [LINEAR if each else FULL for each in linear]}
        if has_experts(sparse := facts.first(has_experts)) and (shared := sparse.feedforward.shared) is not None:
            config["shared_expert_intermediate_size"] = shared.up.out_features
        if not any(linear):
            return config
        mixer = facts.layers[linear.index(True)].attention
        return config | {
            "linear_num_key_heads": mixer.key_heads,
            "linear_num_value_heads": mixer.value_heads,
            "linear_key_head_dim": mixer.key_width,
            "linear_value_head_dim": mixer.value_width,
            "linear_conv_kernel_dim": mixer.convs["key"].size,
        }
