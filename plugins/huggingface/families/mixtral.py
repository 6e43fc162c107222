"""Mixtral."""

from typing import ClassVar

from plugformer.plugins.huggingface.families.decoder import Decoder, forms_of
from plugformer.plugins.huggingface.families.experts import WithExperts, expert_names, routed
from plugformer.plugins.huggingface.family import Facts, Tree


class Mixtral(WithExperts):
    """Mixtral: Mistral with a mixture of experts in each layer (Jiang et al. 2024)."""

    model_type = "mixtral"
    forms = forms_of("Mixtral")
    windows: ClassVar[str | None] = "all"
    names = {**Decoder.names, **expert_names("block_sparse_moe", ("w1", "w3", "w2"))}
    renamed = {r"\.mlp\.": ".block_sparse_moe."}
    constants = {"attention_bias": False, "mlp_bias": False}
    fixed = {"router_jitter_noise": 0.0, "layer_types": None}

    @classmethod
    def describe(cls, facts: Facts) -> Tree:
        rule, hidden = routed(facts)
        return super().describe(facts) | {"num_local_experts": rule.experts, "intermediate_size": hidden}
