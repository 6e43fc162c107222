"""Mamba-2."""

import math
from collections.abc import Mapping

from plugformer.components.attention import mamba2
from plugformer.plugins.huggingface.families.decoder import forms_of, in_layers
from plugformer.plugins.huggingface.family import Documents, Facts, Family, Tree, parts_of
from plugformer.plugins.huggingface.layouts import Fused, Layout, Split

INPUTS = ("attention.gate", "attention.value", "attention.key", "attention.query", "attention.decay.step")
CONVS = ("attention.convs.value", "attention.convs.key", "attention.convs.query")
OUTER = {"embedding.tokens": "embeddings", "decoder.final_norm": "norm_f"}
LAYER = {
    **dict.fromkeys(INPUTS, "mixer.in_proj"),
    **dict.fromkeys(CONVS, "mixer.conv1d"),
    "attention.decay.step_bias": "mixer.dt_bias",
    "attention.decay.log_rate": "mixer.A_log",
    "attention.skip": "mixer.D",
    "attention.out": "mixer.out_proj",
    "norms.attention": "norm",
}


def mixer_options(config: Tree, head_dim: int, state_dim: int) -> Tree:
    """The settings of `attention=mamba2`. The hybrids that have it spell the two sizes in their own ways."""
    lowest, highest = config["time_step_limit"]
    return {
        "name": "mamba2",
        "head_dim": head_dim,
        "state_dim": state_dim,
        "groups": config["n_groups"],
        "conv_size": config["conv_kernel"],
        "conv_bias": config["use_conv_bias"],
        "bias": config["use_bias"],
        "min_step": lowest,
        "max_step": None if highest == math.inf else highest,
    }


def mixer_config(facts: Facts) -> Tree:
    """The reverse of `mixer_options`, apart from the two sizes."""
    mixer = facts.attention
    limits = [mixer.min_step, mixer.max_step or math.inf]
    return {
        "n_groups": mixer.key_heads,
        "conv_kernel": facts.option("attention", "conv_size", 4),
        "use_conv_bias": facts.option("attention", "conv_bias", True),
        "use_bias": facts.option("attention", "bias", False),
        **({"time_step_limit": limits} if limits != [0, math.inf] else {}),
    }


def mixer_names(options: Tree) -> dict[str, str]:
    return in_layers(LAYER | dict.fromkeys(_norms(options), "mixer.norm"))


def mixer_layouts(options: Tree, heads: int) -> dict[str, tuple[Layout, int]]:
    values, keys = heads * options["head_dim"], options["groups"] * options["state_dim"]
    return {
        **parts_of(Split((values, values, keys, keys, heads)), "decoder", *INPUTS),
        **parts_of(Split((values, keys, keys)), "decoder", *CONVS),
        **parts_of(Fused(options["groups"]), "decoder", *_norms(options)),
    }


def _norms(options: Tree) -> list[str]:
    return [f"attention.norms.{group}" for group in range(options["groups"])]


class Mamba2(Family):
    """Mamba-2: a state-space model, with no attention and no MLP (Dao and Gu 2024)."""

    model_type, topology, prefix = "mamba2", "decoder_only", "backbone"
    names = OUTER
    forms = forms_of("Mamba2", classifier=False)
    renamed = {r"^embedding\.": "embeddings."}
    fixed = {"hidden_act": "silu", "rms_norm": True}

    def mixer(self) -> Tree:
        return mixer_options(self.config, self.config["head_dim"], self.config["state_size"])

    def names_at(self, layer: int | None) -> Mapping[str, str]:
        return {**self.names, **mixer_names(self.mixer())}

    def layouts_at(self, layer: int | None) -> Mapping[str, tuple[Layout, int]]:
        return mixer_layouts(self.mixer(), self.config["num_heads"])

    def body(self, documents: Documents) -> Tree:
        config = self.config
        return {
            "dim": config["hidden_size"],
            "depth": config["num_hidden_layers"],
            "heads": config["num_heads"],
            "vocab_size": config["vocab_size"],
            "positional": "none",
            "block": "pre_norm",
            "norm": {"name": "rms", "eps": config["layer_norm_epsilon"]},
            "attention": self.mixer(),
            "feedforward": "none",
            "init": {"name": "normal", "std": config["initializer_range"]},
        }

    @classmethod
    def describe(cls, facts: Facts) -> Tree:
        config: Tree = {"hidden_size": facts.spec.dim, "num_hidden_layers": facts.depth}
        config |= {"vocab_size": facts.spec.vocab_size, "layer_norm_epsilon": facts.eps}
        if not isinstance(mixer := facts.attention, mamba2.Mamba2):
            return config | {"num_heads": 1, "head_dim": facts.spec.dim, "expand": 1, "n_groups": 1}
        return config | {
            "num_heads": mixer.value_heads,
            "head_dim": mixer.value_width,
            "expand": mixer.value_heads * mixer.value_width // facts.spec.dim,  # transformers refuses a remainder
            "state_size": mixer.key_width,
            **mixer_config(facts),
        }
