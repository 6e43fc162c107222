"""Mamba-2."""

import math
from collections.abc import Mapping

from plugformer.components.attention import mamba2
from plugformer.plugins.huggingface.families.decoder import forms_of, in_layers
from plugformer.plugins.huggingface.family import Documents, Facts, Family, Tree, parts_of
from plugformer.plugins.huggingface.layouts import Fused, Layout, Split

INPUTS = ("attention.gate", "attention.value", "attention.key", "attention.query", "attention.decay.step")
CONVS = ("attention.convs.value", "attention.convs.key", "attention.convs.query")
LAYER = {
    **dict.fromkeys(INPUTS, "mixer.in_proj"),
    **dict.fromkeys(CONVS, "mixer.conv1d"),
    "attention.decay.step_bias": "mixer.dt_bias",
    "attention.decay.log_rate": "mixer.A_log",
    "attention.skip": "mixer.D",
    "attention.out": "mixer.out_proj",
    "norms.attention": "norm",
}


class Mamba2(Family):
    """Mamba-2: a state-space model, with no attention and no MLP (Dao and Gu 2024)."""

    model_type, topology, prefix = "mamba2", "decoder_only", "backbone"
    names = {"embedding.tokens": "embeddings", "decoder.final_norm": "norm_f", **in_layers(LAYER)}
    forms = forms_of("Mamba2", classifier=False)
    renamed = {r"^embedding\.": "embeddings."}
    fixed = {"hidden_act": "silu", "rms_norm": True}

    @property
    def norms(self) -> list[str]:
        return [f"attention.norms.{group}" for group in range(self.config["n_groups"])]

    def names_at(self, layer: int | None) -> Mapping[str, str]:
        return {**self.names, **in_layers(dict.fromkeys(self.norms, "mixer.norm"))}

    def layouts_at(self, layer: int | None) -> Mapping[str, tuple[Layout, int]]:
        config = self.config
        heads = self.config["num_heads"]
        values, keys = heads * config["head_dim"], config["n_groups"] * config["state_size"]
        return {
            **parts_of(Split((values, values, keys, keys, heads)), "decoder", *INPUTS),
            **parts_of(Split((values, keys, keys)), "decoder", *CONVS),
            **parts_of(Fused(config["n_groups"]), "decoder", *self.norms),
        }

    def body(self, documents: Documents) -> Tree:
        config = self.config
        lowest, highest = self.config["time_step_limit"]
        return {
            "dim": config["hidden_size"],
            "depth": config["num_hidden_layers"],
            "heads": config["num_heads"],
            "vocab_size": config["vocab_size"],
            "positional": "none",
            "block": "pre_norm",
            "norm": {"name": "rms", "eps": config["layer_norm_epsilon"]},
            "attention": {
                "name": "mamba2",
                "head_dim": config["head_dim"],
                "state_dim": config["state_size"],
                "groups": config["n_groups"],
                "conv_size": config["conv_kernel"],
                "conv_bias": config["use_conv_bias"],
                "bias": config["use_bias"],
                "min_step": lowest,
                "max_step": None if highest == math.inf else highest,
            },
            "feedforward": "none",
            "init": {"name": "normal", "std": config["initializer_range"]},
        }

    @classmethod
    def describe(cls, facts: Facts) -> Tree:
        config: Tree = {"hidden_size": facts.spec.dim, "num_hidden_layers": facts.depth}
        config |= {"vocab_size": facts.spec.vocab_size, "layer_norm_epsilon": facts.eps}
        if not isinstance(mixer := facts.attention, mamba2.Mamba2):
            return config | {"num_heads": 1, "head_dim": facts.spec.dim, "expand": 1, "n_groups": 1}
        expand, rest = divmod(mixer.value_heads * mixer.value_width, facts.spec.dim)
        limits = [mixer.min_step, mixer.max_step or math.inf]
        return config | {
            "num_heads": mixer.value_heads,
            # transformers needs an integer `expand`. If ours is not, give sizes that it accepts, so that the export
            # gets as far as comparing the models and can name the width as the difference.
            "head_dim": facts.spec.dim if rest else mixer.value_width,
            "expand": mixer.value_heads if rest else expand,
            "state_size": mixer.key_width,
            "n_groups": mixer.key_heads,
            "conv_kernel": facts.option("attention", "conv_size", 4),
            "use_conv_bias": facts.option("attention", "conv_bias", True),
            "use_bias": facts.option("attention", "bias", False),
            **({"time_step_limit": limits} if limits != [0, math.inf] else {}),
        }
