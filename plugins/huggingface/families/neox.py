"""GPT-NeoX and Pythia."""

from dataclasses import replace

from plugformer.plugins.huggingface import rotary
from plugformer.plugins.huggingface.families.gpt2 import LAST_TOKEN_CLASSIFIER, QKV
from plugformer.plugins.huggingface.family import Documents, Facts, Family, Form, Tree, activation_name, within
from plugformer.plugins.huggingface.layouts import Fused, Place


class NeoX(Family):
    """GPT-NeoX and Pythia: parallel attention and MLP, with partial RoPE (Black et al. 2022)."""

    model_type, topology, prefix = "gpt_neox", "decoder_only", "gpt_neox"
    names = {
        "embedding.tokens": "embed_in",
        "decoder.final_norm": "final_layer_norm",
        **within(
            "decoder",
            "layers",
            {
                **{f"attention.{name}": "attention.query_key_value" for name in QKV},
                "attention.out": "attention.dense",
                "feedforward.up": "mlp.dense_h_to_4h",
                "feedforward.down": "mlp.dense_4h_to_h",
                "norms.attention": "input_layernorm",
                "norms.feedforward": "post_attention_layernorm",
            },
        ),
    }
    forms = {
        "GPTNeoXForCausalLM": Form({"name": "lm", "tied": False}, {"head.output": "embed_out"}),
        "GPTNeoXForSequenceClassification": LAST_TOKEN_CLASSIFIER,
        "GPTNeoXModel": Form({"name": "pooled"}),
    }
    ignored = (r"layers\.\d+\.attention\.(bias|masked_bias|rotary_emb\.inv_freq)",)  # masks and frequencies
    renamed = {r"^lm_head\.": "embed_out."}

    def place(self, ours: str) -> Place:
        """Queries, keys and values alternate head by head."""
        place = super().place(ours)
        module = ours.split(".")[-2]
        if module in QKV:
            return replace(place, layout=Fused(3, self.config["num_attention_heads"]), part=QKV.index(module))
        return place

    def body(self, documents: Documents) -> Tree:
        config = self.config
        return {
            "dim": config["hidden_size"],
            "depth": config["num_hidden_layers"],
            "heads": config["num_attention_heads"],
            "vocab_size": config["vocab_size"],
            "max_length": config["max_position_embeddings"],
            "positional": rotary.positional(self) | {"fraction": config["rope_parameters"]["partial_rotary_factor"]},
            "block": "parallel" if config["use_parallel_residual"] else "pre_norm",
            "norm": {"name": "layer", "eps": config["layer_norm_eps"]},
            "attention": {"name": "mha", "bias": config["attention_bias"], "dropout": config["attention_dropout"]},
            "feedforward": {"name": "mlp", "bias": True, "hidden": config["intermediate_size"]},
            "activation": self.activation("hidden_act"),
            "dropout": config["hidden_dropout"],
            "init": {"name": "normal", "std": config["initializer_range"]},
        }

    @classmethod
    def describe(cls, facts: Facts) -> Tree:
        return {
            "hidden_size": facts.spec.dim,
            "num_hidden_layers": facts.depth,
            "num_attention_heads": facts.heads.query,
            "intermediate_size": facts.hidden,
            "vocab_size": facts.spec.vocab_size,
            "max_position_embeddings": facts.spec.max_length,
            "layer_norm_eps": facts.eps,
            "hidden_act": activation_name(facts),
            "use_parallel_residual": facts.option("block", "shared_norm") is not None,
            "rotary_emb_base": facts.option("positional", "base", 10000.0),
            "rotary_pct": rotary.fraction(facts),
            "rope_scaling": rotary.scaling(facts),
            "attention_bias": facts.option("attention", "bias", True),
            "attention_dropout": facts.attention_dropout,
            "hidden_dropout": facts.layer.dropout,
        }
