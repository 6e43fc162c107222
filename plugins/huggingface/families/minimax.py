"""MiniMax-M2."""

from plugformer.plugins.huggingface.families.decoder import ACROSS_HEADS_NORMS, forms_of, in_layers
from plugformer.plugins.huggingface.families.mixtral import Mixtral
from plugformer.plugins.huggingface.family import Documents, Tree


class MiniMaxM2(Mixtral):
    """MiniMax-M2: QK-norm across heads, partial RoPE, and MoE with sigmoid routing and a bias on the choice."""

    model_type = "minimax_m2"
    forms = forms_of("MiniMaxM2", classifier=False)
    windows = None
    partial_rope = True
    names = {
        **Mixtral.names,
        **ACROSS_HEADS_NORMS,
        **in_layers({"feedforward.choice_bias": "block_sparse_moe.e_score_correction_bias"}),
    }
    fixed = {**Mixtral.fixed, "sliding_window": None, "scoring_func": "sigmoid"}
    refuses_remote_code = False

    def body(self, documents: Documents) -> Tree:
        return super().body(documents) | {"modifiers": {"qk_norm_across_heads": True}}

    def mixture(self) -> Tree:
        return super().mixture() | {"routing": "sigmoid", "bias_rate": 0.0}
