"""What the hybrids of Gated DeltaNet and softmax attention have in common."""

from collections.abc import Mapping
from typing import ClassVar

from plugformer.components.attention.gated_delta import GatedDelta
from plugformer.plugins.huggingface.families.decoder import FULL, Decoder, in_layers
from plugformer.plugins.huggingface.family import Facts, Tree
from plugformer.plugins.huggingface.layouts import Split

LINEAR = "linear_attention"
CONVS = ("attention.convs.query", "attention.convs.key", "attention.convs.value")
DECAY = {"attention.decay.step_bias": "linear_attn.dt_bias", "attention.decay.log_rate": "linear_attn.A_log"}


class WithDelta(Decoder):
    """`layer_types` says which layers have Gated DeltaNet."""

    delta_names: ClassVar[dict[str, str]]
    """The names that differ inside such a layer."""
    fixed = {"hidden_act": "silu"}  # the convolutions use it too

    def is_linear(self, layer: int | None) -> bool:
        kind = FULL if layer is None else self.config["layer_types"][layer]
        return bool(self.choose("layer_types", kind, {LINEAR: True, FULL: False}))

    def names_at(self, layer: int | None) -> Mapping[str, str]:
        return {**self.names, **in_layers(self.delta_names if self.is_linear(layer) else {})}

    @property
    def joined_qkv(self) -> Split:
        """The mixer's queries, keys and values in one tensor, one after another."""
        keys, values = (
            self.config[f"linear_num_{kind}_heads"] * self.config[f"linear_{kind}_head_dim"]
            for kind in ("key", "value")
        )
        return Split((keys, keys, values))

    def layer(self, index: int) -> Tree:
        if not self.is_linear(index):
            return super().layer(index)
        return super().layer(index) | {"heads": self.config["linear_num_key_heads"], "attention": self.mixer()}

    def mixer(self) -> Tree:
        config = self.config
        group_size, rest = divmod(config["linear_num_value_heads"], config["linear_num_key_heads"])
        if rest:
            self.refuse("linear_num_value_heads", config["linear_num_value_heads"])
        return {
            "name": "gated_delta",
            "head_dim": config["linear_key_head_dim"],
            "value_dim": config["linear_value_head_dim"],
            "group_size": group_size,
            "conv_size": config["linear_conv_kernel_dim"],
        }

    @classmethod
    def describe(cls, facts: Facts) -> Tree:
        linear = [isinstance(layer.attention, GatedDelta) for layer in facts.layers]
        config = super().describe(facts) | {"layer_types": [LINEAR if each else FULL for each in linear]}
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
