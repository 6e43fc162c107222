"""Qwen2, with biases on queries, keys and values; Qwen3, with QK norm; and Qwen3 with experts."""

from typing import ClassVar

from plugformer.plugins.huggingface.families.decoder import HEAD_NORMS, Decoder, forms_of
from plugformer.plugins.huggingface.families.experts import WithExperts, expert_names, has_experts, routed
from plugformer.plugins.huggingface.family import Facts, Tree


class Qwen2(Decoder):
    model_type, forms, windows, window_switch = "qwen2", forms_of("Qwen2"), "by_type", True
    constants = {"attention_bias": True, "mlp_bias": False}

    def attention(self, index: int) -> Tree:
        return super().attention(index) | {"out_bias": False}


class Qwen3(Decoder):
    model_type, forms, window_switch = "qwen3", forms_of("Qwen3"), True
    windows: ClassVar[str | None] = "by_type"
    names = {**Decoder.names, **HEAD_NORMS}
    constants = {"mlp_bias": False}

    def attention(self, index: int) -> Tree:
        return super().attention(index) | {"qk_norm": True}


class Qwen3Moe(WithExperts, Qwen3):
    model_type, forms = "qwen3_moe", forms_of("Qwen3Moe")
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
        return super().describe(facts) | {
            "num_experts": rule.experts,
            "moe_intermediate_size": hidden,
            "norm_topk_prob": rule.renormalize,
            "decoder_sparse_step": 1,
            "mlp_only_layers": [layer.index for layer in facts.layers if not has_experts(layer)],
        }
