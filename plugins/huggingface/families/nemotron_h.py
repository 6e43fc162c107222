"""Nemotron-H."""

from collections.abc import Mapping

from plugformer.components.attention.mamba2 import Mamba2
from plugformer.plugins.huggingface.families import mamba2
from plugformer.plugins.huggingface.families.decoder import FULL, forms_of, in_layers, mlp_names
from plugformer.plugins.huggingface.families.delta import LINEAR
from plugformer.plugins.huggingface.families.experts import WithSigmoidRouting, expert_names, has_experts
from plugformer.plugins.huggingface.family import Facts, Tree, projections
from plugformer.plugins.huggingface.layouts import Layout

LETTERS = {LINEAR: "M", FULL: "*", "moe": "E", "mlp": "-"}
"""Each type of layer, with its letter in `hybrid_override_pattern`."""
LAYER = {
    **projections("attention", "mixer", "q_proj", "k_proj", "v_proj", "o_proj"),
    **dict.fromkeys(("norms.attention", "norms.feedforward"), "norm"),
    "feedforward.choice_bias": "mixer.gate.e_score_correction_bias",
    "feedforward.compress": "mixer.fc1_latent_proj",
    "feedforward.expand": "mixer.fc2_latent_proj",
}
NONE = {"name": "none"}


class NemotronH(WithSigmoidRouting):
    """Nemotron-H and Nemotron 3: each layer is one of Mamba-2, attention without positions, an MLP and a MoE."""

    model_type, prefix = "nemotron_h", "backbone"
    forms = forms_of("NemotronH", classifier=False)
    names = {
        **mamba2.OUTER,
        **in_layers(LAYER),
        **mlp_names("feedforward", "mixer"),
        **mlp_names("feedforward.shared", "mixer.shared_experts"),
        **expert_names("mixer"),
    }
    renamed = {
        r"^model\.": "",
        r"^(embedding|embed_tokens)\.": "embeddings.",
        r"^norm\.": "norm_f.",  # this, embed_tokens and the next are NeMo's names
        r"\._fp32_params\.": ".",
    }
    keys = {"rms_norm_eps": "layer_norm_epsilon", "hidden_act": "mlp_hidden_act"}
    constants = {"attention_bias": False, "n_shared_experts": 1, "first_k_dense_replace": 0}
    fixed = {"mamba_hidden_act": "silu"}
    gated = refuses_remote_code = False

    def __init__(self, config: Tree, architecture: str, source: str) -> None:
        config["num_hidden_layers"] = len(config["layers_block_type"])
        super().__init__(config, architecture, source)
        self.ignored = (r"mtp\..*",)  # its multi-token prediction is not stored as one more layer

    @property
    def tied(self) -> bool:
        return False  # transformers does not tie this family, whatever the config says

    def type_of(self, layer: int | None) -> str | None:
        return None if layer is None else str(self.config["layers_block_type"][layer])

    def names_at(self, layer: int | None) -> Mapping[str, str]:
        return {**self.names, **(mamba2.mixer_names(self.mixer()) if self.type_of(layer) == LINEAR else {})}

    def layouts_at(self, layer: int | None) -> Mapping[str, tuple[Layout, int]]:
        if self.type_of(layer) != LINEAR:
            return {}
        return mamba2.mixer_layouts(self.mixer(), self.config["mamba_num_heads"])

    def layer(self, index: int) -> Tree:
        layer = super().layer(index)
        if self.type_of(index) == LINEAR:
            return layer | {"heads": self.config["mamba_num_heads"], "attention": self.mixer(), "feedforward": NONE}
        return layer | {"feedforward" if self.type_of(index) == FULL else "attention": NONE}

    def mixer(self) -> Tree:
        return mamba2.mixer_options(self.config, self.config["mamba_head_dim"], self.config["ssm_state_size"])

    def positional(self, index: int) -> Tree:
        return NONE

    def is_sparse(self, index: int) -> bool:
        return self.type_of(index) == "moe"

    def mixture(self) -> Tree:
        config = self.config
        return super().mixture() | {
            "shared_hidden": config["moe_shared_expert_intermediate_size"] or config["intermediate_size"],
            "latent_dim": config["moe_latent_size"],
            "bias": config["mlp_bias"],
            "expert_bias": False,
        }

    @classmethod
    def describe(cls, facts: Facts) -> Tree:
        config = {key: value for key, value in super().describe(facts).items() if not key.startswith("rope_")}
        config["hybrid_override_pattern"] = "".join(LETTERS[_type_of(layer)] for layer in facts.layers)
        config["mlp_bias"] = any(layer.option("feedforward", "bias") for layer in facts.layers)
        if facts.attention.absent:
            config["use_cache"] = False  # transformers' cache fails if the first layer keeps nothing in it
        if has_experts(sparse := facts.first(has_experts)) and (shared := sparse.feedforward.shared) is not None:
            config["moe_shared_expert_intermediate_size"] = shared.up.out_features
            config["moe_latent_size"] = sparse.option("feedforward", "latent_dim")
        linear = facts.first(lambda layer: _type_of(layer) == LINEAR)
        if not isinstance(mixer := linear.attention, Mamba2):
            return config
        sizes = {"mamba_num_heads": mixer.value_heads, "mamba_head_dim": mixer.value_width}
        return config | sizes | {"ssm_state_size": mixer.key_width} | mamba2.mixer_config(linear)


def _type_of(layer: Facts) -> str:
    if layer.attention.absent:
        return "moe" if has_experts(layer) else "mlp"
    return LINEAR if isinstance(layer.attention, Mamba2) else FULL
