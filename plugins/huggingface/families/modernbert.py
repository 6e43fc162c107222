"""ModernBERT."""

from plugformer.plugins.huggingface import rotary
from plugformer.plugins.huggingface.families.decoder import FULL, GATE_UP, QKV, SLIDING
from plugformer.plugins.huggingface.family import (
    ACTIVATIONS,
    Documents,
    Facts,
    Family,
    Form,
    Tree,
    activation_name,
    by_layer,
    parts_of,
    within,
)
from plugformer.plugins.huggingface.layouts import Fused

LAYER = {
    **dict.fromkeys(QKV, "attn.Wqkv"),
    **dict.fromkeys(GATE_UP, "mlp.Wi"),
    "attention.out": "attn.Wo",
    "feedforward.down": "mlp.Wo",
    "norms.attention": "attn_norm",
    "norms.feedforward": "mlp_norm",
}
HEAD = {
    "head.transform.dense": "head.dense",
    "head.transform.norm": "head.norm",
    "head.output": "decoder",
    "head.bias": "decoder.bias",
}


class ModernBert(Family):
    """ModernBERT: an encoder with RoPE, GeGLU, and a sliding window in most layers (Warner et al. 2024)."""

    model_type, topology, prefix = "modernbert", "encoder_only", "model"
    names = {
        "embedding.tokens": "embeddings.tok_embeddings",
        "encoder.input_norm": "embeddings.norm",
        "encoder.final_norm": "final_norm",
        **within("encoder", "layers", LAYER),
    }
    layouts = parts_of(Fused(3), "encoder", *QKV) | parts_of(Fused(2), "encoder", *GATE_UP)
    forms = {
        "ModernBertForMaskedLM": Form({"name": "lm", "tied": True, "transform": True}, HEAD),
        "ModernBertModel": Form({"name": "pooled"}),
    }

    def head(self, form: Form) -> Tree:
        biases = {"bias": self.config["decoder_bias"], "transform_bias": self.config["classifier_bias"]}
        return super().head(form) | (biases if "tied" in form.head else {})

    def body(self, documents: Documents) -> Tree:
        config = self.config
        layers = by_layer([self.layer(kind) for kind in config["layer_types"]])
        # The head takes its activation from the stack, and the stack's dropout is for its input alone.
        each = {"activation": self.activation("hidden_activation", gated=True), "dropout": 0.0}
        return layers | {
            "dim": config["hidden_size"],
            "depth": config["num_hidden_layers"],
            "heads": config["num_attention_heads"],
            "vocab_size": config["vocab_size"],
            "max_length": config["max_position_embeddings"],
            "input_norm": True,
            "dropout": config["embedding_dropout"],
            "block": "skip_first_norm",
            "norm": {"name": "layer", "eps": config["norm_eps"], "bias": config["norm_bias"]},
            "attention": {"name": "mha", "bias": config["attention_bias"], "dropout": config["attention_dropout"]},
            "feedforward": {
                "name": "mlp",
                "hidden": config["intermediate_size"],
                "bias": config["mlp_bias"],
                "dropout": config["mlp_dropout"],
            },
            "activation": self.activation("classifier_activation"),
            "layers": layers.get("layers", {}) | {"every1": each},
            "init": {"name": "normal", "std": config["initializer_range"]},
        }

    def layer(self, kind: str) -> Tree:
        """`local_attention` counts the keys on both sides, and not the query's own."""
        local = {"name": "local", "window": self.config["local_attention"] // 2 + 1}
        pattern = self.choose("layer_types", kind, {SLIDING: local, FULL: {"name": "full"}})
        if (fraction := rotary.parameters_of(self, kind).get("partial_rotary_factor", 1)) != 1:
            self.refuse("partial_rotary_factor", fraction)
        return {"pattern": pattern, "positional": rotary.positional(self, kind)}

    @classmethod
    def describe(cls, facts: Facts) -> Tree:
        head, in_head = facts.spec.head.options, facts.stack.own.activation.name
        return {
            "hidden_size": facts.spec.dim,
            "num_hidden_layers": facts.depth,
            "num_attention_heads": facts.heads.query,
            "intermediate_size": facts.hidden,
            "vocab_size": facts.spec.vocab_size,
            "max_position_embeddings": facts.spec.max_length,
            "norm_eps": facts.eps,
            "norm_bias": facts.option("norm", "bias", False),
            "hidden_activation": activation_name(facts, gated=True),
            "classifier_activation": next((name for name, ours in ACTIVATIONS.items() if ours == in_head), "gelu"),
            "classifier_bias": head.get("transform_bias", False),
            "decoder_bias": head.get("bias", True),
            "attention_bias": facts.option("attention", "bias", False),
            "mlp_bias": facts.option("feedforward", "bias", False),
            "embedding_dropout": facts.stack.own.dropout,
            "attention_dropout": facts.attention_dropout,
            "mlp_dropout": facts.option("feedforward", "dropout", 0.0),
            "layer_types": [SLIDING if layer.window else FULL for layer in facts.layers],
            "local_attention": 2 * ((facts.first(lambda layer: layer.window).window or 65) - 1),
            "rope_parameters": rotary.by_layer_type(facts),
            "cls_token_id": None,
            "sep_token_id": None,
        }
