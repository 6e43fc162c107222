"""Kimi Linear."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from plugformer.components.attention.kimi_delta import KimiDelta
from plugformer.plugins.huggingface.families.decoder import FULL, forms_of, in_layers, mlp_names
from plugformer.plugins.huggingface.families.deepseek import DeepSeekV3
from plugformer.plugins.huggingface.families.delta import LINEAR, WithDelta
from plugformer.plugins.huggingface.families.experts import expert_names, has_experts
from plugformer.plugins.huggingface.family import Facts, Tree, parts_of
from plugformer.plugins.huggingface.layouts import Fused, Layout, Place

CONVS = ("q_conv1d", "k_conv1d", "v_conv1d")
DELTA = {
    "attention.query": "self_attn.q_proj",
    "attention.convs.query": "self_attn.q_conv1d",
    "attention.convs.key": "self_attn.k_conv1d",
    "attention.convs.value": "self_attn.v_conv1d",
    "attention.decay.compress": "self_attn.f_a_proj",
    "attention.decay.step": "self_attn.f_b_proj",
    "attention.decay.step_bias": "self_attn.dt_bias",
    "attention.decay.log_rate": "self_attn.A_log",
    "attention.beta": "self_attn.b_proj",
    "attention.compress_gate": "self_attn.g_a_proj",
    "attention.gate": "self_attn.g_b_proj",
    "attention.norm": "self_attn.o_norm",
}


@dataclass(frozen=True)
class ByHead(Layout):
    """A number for each head, stored as [1, 1, heads, 1]."""

    def read(self, stored: Tensor, part: int) -> Tensor:
        return stored.flatten()

    def write(self, parts: Sequence[Tensor]) -> Tensor:
        return parts[0].view(1, 1, -1, 1)


class KimiLinear(DeepSeekV3, WithDelta):
    """Kimi Linear: Kimi delta attention in most layers, MLA without positions in the others, and DeepSeek's MoE."""

    model_type = "kimi_linear"
    forms = forms_of("KimiLinear", classifier=False)
    names = {
        **DeepSeekV3.names,
        **expert_names("block_sparse_moe", ("w1", "w3", "w2")),
        **in_layers({"feedforward.choice_bias": "block_sparse_moe.gate.e_score_correction_bias"}),
        **mlp_names("feedforward.shared", "block_sparse_moe.shared_experts"),
    }
    renamed = {  # transformers gives dense and sparse layers the same name, which may be either
        r"\.mlp\.": ".block_sparse_moe.",
        r"\.block_sparse_moe\.(?=\w+_proj\.)": ".mlp.",
        r"\.forget_gate\.": ".",
    }
    keys = {
        "max_position_embeddings": "model_max_length",
        "n_routed_experts": "num_experts",
        "num_experts_per_tok": "num_experts_per_token",
        "n_shared_experts": "num_shared_experts",
        "norm_topk_prob": "moe_renormalize",
        "n_group": "num_expert_group",
        "linear_num_key_heads": "linear_num_heads",
    }
    constants = {"mlp_bias": False, "rope_parameters": {"rope_type": "default"}}
    fixed = {
        "hidden_act": "silu",  # the convolutions use it too
        "moe_router_activation_func": "sigmoid",
        "moe_layer_freq": 1,
        "mla_use_nope": True,
        "mla_use_output_gate": False,
    }

    def __init__(self, config: Tree, architecture: str, source: str) -> None:
        super().__init__(config, architecture, source)
        for key in ("gate_lower_bound", "use_full_rank_gate"):  # later Kimi models have these, under the same type
            if value := (config.get("linear_attn_config") or {}).get(key):
                self.refuse(f"linear_attn_config.{key}", value)

    @property
    def tied(self) -> bool:
        return False  # transformers does not tie this family, whatever the config says

    def is_sparse(self, index: int) -> bool:
        kind = self.config["mlp_layer_types"][index]
        return bool(self.choose("mlp_layer_types", kind, {"sparse": True, "dense": False}))

    def names_at(self, layer: int | None) -> Mapping[str, str]:
        return {**super().names_at(layer), **in_layers(DELTA if self.is_linear(layer) else {})}

    def layouts_at(self, layer: int | None) -> Mapping[str, tuple[Layout, int]]:
        return {**super().layouts_at(layer), **parts_of(ByHead(), "decoder", "attention.decay.log_rate")}

    def place(self, ours: str) -> Place:
        """The three convolutions are stored apart, or else joined, as transformers holds them."""
        place = super().place(ours)
        for part, name in enumerate(CONVS):
            if name in place.names[0]:
                return replace(place, otherwise=Place((place.names[0].replace(name, "conv1d"),), Fused(3), part))
        return place

    def mixer(self) -> Tree:
        config = self.config
        return {
            "name": "kimi_delta",
            "head_dim": config["linear_head_dim"],
            "conv_size": config["linear_conv_kernel_dim"],
        }

    def positional(self, index: int) -> Tree:
        return {"name": "none"}

    @classmethod
    def describe(cls, facts: Facts) -> Tree:
        """The layers are listed twice: as transformers reads them, and as the published config has them."""
        config = super().describe(facts.first(lambda layer: layer.attention.heads))
        linear = [isinstance(layer.attention, KimiDelta) for layer in facts.layers]
        config = {key: value for key, value in config.items() if not key.startswith("rope_")} | {
            "mla_use_nope": True,
            "layer_types": [LINEAR if each else FULL for each in linear],
            "mlp_layer_types": ["sparse" if has_experts(layer) else "dense" for layer in facts.layers],
        }
        if any(linear):
            mixer = facts.layers[linear.index(True)].attention
            config["linear_attn_config"] = {
                "num_heads": mixer.key_heads,
                "head_dim": mixer.key_width,
                "short_conv_kernel_size": mixer.convs["key"].size,
                "kda_layers": [number for number, each in enumerate(linear, 1) if each],
                "full_attn_layers": [number for number, each in enumerate(linear, 1) if not each],
            }
        return config
