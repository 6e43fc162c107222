"""GLM-4.5."""

from plugformer.plugins.huggingface.families.decoder import HEAD_NORMS, forms_of
from plugformer.plugins.huggingface.families.experts import WithSigmoidRouting
from plugformer.plugins.huggingface.family import Facts, Tree


class Glm4Moe(WithSigmoidRouting):
    """GLM-4.5: GQA with partial RoPE and optional QK-norm, and DeepSeek-V3's mixture of experts."""

    model_type = "glm4_moe"
    forms = forms_of("Glm4Moe", classifier=False)
    names = {**WithSigmoidRouting.names, **HEAD_NORMS}
    constants = {"mlp_bias": False}
    partial_rope = True

    def attention(self, index: int) -> Tree:
        return super().attention(index) | {"out_bias": False, "qk_norm": self.config["use_qk_norm"]}

    @classmethod
    def describe(cls, facts: Facts) -> Tree:
        return super().describe(facts) | {"use_qk_norm": facts.option("attention", "qk_norm", False)}
