"""LFM2."""

from collections.abc import Mapping

from plugformer.components.attention.short_conv import ShortConv
from plugformer.plugins.huggingface.families.decoder import FULL, Decoder, forms_of, in_layers
from plugformer.plugins.huggingface.family import Facts, Tree, parts_of, projections
from plugformer.plugins.huggingface.layouts import Fused, Layout

BCX = ("attention.input_gate", "attention.output_gate", "attention.value")
CONV = {**dict.fromkeys(BCX, "conv.in_proj"), "attention.conv": "conv.conv", "attention.out": "conv.out_proj"}
LAYER = {
    **projections("attention", "self_attn", "q_proj", "k_proj", "v_proj", "out_proj"),
    "attention.query_norm": "self_attn.q_layernorm",
    "attention.key_norm": "self_attn.k_layernorm",
    **{f"feedforward.{ours}": f"feed_forward.w{n}" for ours, n in (("gate", 1), ("up", 3), ("down", 2))},
    "norms.attention": "operator_norm",
    "norms.feedforward": "ffn_norm",
}


class Lfm2(Decoder):
    """LFM2: gated short convolutions in most layers, and attention with QK-norm in the others."""

    model_type = "lfm2"
    forms = forms_of("Lfm2", classifier=False)
    names = {"embedding.tokens": "embed_tokens", "decoder.final_norm": "embedding_norm", **in_layers(LAYER)}
    keys = {"rms_norm_eps": "norm_eps"}
    constants = {"attention_bias": False, "mlp_bias": False, "attention_dropout": 0.0, "hidden_act": "silu"}

    def is_conv(self, layer: int | None) -> bool:
        kind = FULL if layer is None else self.config["layer_types"][layer]
        return bool(self.choose("layer_types", kind, {"conv": True, FULL: False}))

    def names_at(self, layer: int | None) -> Mapping[str, str]:
        return {**self.names, **in_layers(CONV if self.is_conv(layer) else {})}

    def layouts_at(self, layer: int | None) -> Mapping[str, tuple[Layout, int]]:
        return parts_of(Fused(3), "decoder", *BCX) if self.is_conv(layer) else {}

    def attention(self, index: int) -> Tree:
        if self.is_conv(index):
            return {"name": "short_conv", "conv_size": self.config["conv_L_cache"], "bias": self.config["conv_bias"]}
        return super().attention(index) | {"qk_norm": True}

    def feedforward(self, index: int) -> Tree:
        config = self.config
        hidden = self.config["intermediate_size"]
        if config["block_auto_adjust_ff_dim"]:
            hidden = 2 * hidden // 3
            multiple = config["block_multiple_of"]
            if (factor := config["block_ffn_dim_multiplier"]) is not None:
                hidden = (int(factor * hidden) + multiple - 1) // multiple * multiple
        return {"name": "mlp", "hidden": hidden}

    @classmethod
    def describe(cls, facts: Facts) -> Tree:
        conv = facts.first(lambda layer: isinstance(layer.attention, ShortConv))
        return super().describe(facts) | {
            "layer_types": ["conv" if isinstance(layer.attention, ShortConv) else FULL for layer in facts.layers],
            "conv_L_cache": conv.option("attention", "conv_size", 3),
            "conv_bias": conv.option("attention", "bias", False),
            "block_auto_adjust_ff_dim": False,
        }
