"""Qwen2, Qwen3 and Qwen3-MoE."""

from typing import ClassVar

from plugformer.plugins.huggingface.families.decoder import HEAD_NORMS, Decoder, forms_of
from plugformer.plugins.huggingface.families.experts import WithExperts, expert_names, has_experts, routed
from plugformer.plugins.huggingface.family import Facts, Tree


class Qwen2(Decoder):
    """Qwen2 and Qwen2.5: Llama with biases on queries, keys and values."""

    model_type = "qwen2"
    forms = forms_of("Qwen2")
    windows = "by_type"
    window_switch = True
    constants = {"attention_bias": True, "mlp_bias": False}

    def attention(self, index: int) -> Tree:
        return super().attention(index) | {"out_bias": False}


class Qwen3(Decoder):
    """Qwen3: Llama with QK-norm."""

    model_type = "qwen3"
    forms = forms_of("Qwen3")
    window_switch = True
    windows: ClassVar[str | None] = "by_type"
    names = {**Decoder.names, **HEAD_NORMS}
    constants = {"mlp_bias": False}

    def attention(self, index: int) -> Tree:
        return super().attention(index) | {"qk_norm": True}


class Qwen3Moe(WithExperts, Qwen3):
    """Qwen3-MoE: Qwen3 with a mixture of experts."""

    model_type = "qwen3_moe"
    forms = forms_of("Qwen3Moe")
    windows: ClassVar[str | None] = "all"
    names = {**Qwen3.names, **expert_names("mlp")}

    @property
    def experts(self) -> int:
        return int(self.config["num_local_experts" if "num_local_experts" in self.config else "num_experts"])

    def is_sparse(self, index: int) -> bool:
        dense = index in self.config["mlp_only_layers"] or (index + 1) % self.config["decoder_sparse_step"]
        return self.experts > 0 and not dense

    def mixture(self) -> Tree:
        config = self.config
        return super().mixture() | {"hidden": config["moe_intermediate_size"], "renormalize": config["norm_topk_prob"]}

    @classmethod
    def describe(cls, facts: Facts) -> Tree:
        rule, hidden = routed(facts)
        config = {
            "num_experts": rule.experts,
            "moe_intermediate_size": hidden,
            "norm_topk_prob": rule.renormalize,
            "decoder_sparse_step": 1,
            "mlp_only_layers": [layer.index for layer in facts.layers if not has_experts(layer)],
        }
        return super().describe(facts) | cls.own_keys(config)
