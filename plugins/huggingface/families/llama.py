"""Llama, and Mistral, which adds a sliding window."""

from plugformer.plugins.huggingface import rotary
from plugformer.plugins.huggingface.facts import Facts
from plugformer.plugins.huggingface.families.gpt2 import LAST_TOKEN_CLASSIFIER
from plugformer.plugins.huggingface.family import Documents, Family, Form, Tree, activation_name, projections, within


def _forms(stem: str) -> dict[str, Form]:
    return {
        f"{stem}ForCausalLM": Form({"name": "lm", "tied": False}, {"head.output": "lm_head"}),
        f"{stem}ForSequenceClassification": LAST_TOKEN_CLASSIFIER,
        f"{stem}Model": Form({"name": "pooled"}),
    }


class Llama(Family):
    model_type, topology, prefix = "llama", "decoder_only", "model"
    names = {
        "embedding.tokens": "embed_tokens",
        "decoder.final_norm": "norm",
        **within(
            "decoder",
            "layers",
            {
                **projections("attention", "self_attn", "q_proj", "k_proj", "v_proj", "o_proj"),
                **{f"feedforward.{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down")},
                "norms.attention": "input_layernorm",
                "norms.feedforward": "post_attention_layernorm",
            },
        ),
    }
    forms = _forms("Llama")
    ignored = (r"(layers\.\d+\.self_attn\.)?rotary_emb\.inv_freq",)  # follows from the config
    fixed = {"rope_interleaved": False}

    def body(self, documents: Documents) -> Tree:
        config = self.config
        if (fraction := config["rope_parameters"].get("partial_rotary_factor", 1)) != 1:
            self.refuse("partial_rotary_factor", fraction)
        dim, heads, groups = config["hidden_size"], config["num_attention_heads"], config["num_key_value_heads"]
        return {
            "dim": dim,
            "depth": config["num_hidden_layers"],
            "heads": heads,
            "vocab_size": config["vocab_size"],
            "max_length": config["max_position_embeddings"],
            "positional": rotary.positional(self),
            "block": "pre_norm",
            "norm": {"name": "rms", "eps": config["rms_norm_eps"]},
            "attention": {
                **({"name": "mha"} if groups == heads else {"name": "gqa", "kv_heads": groups}),
                "head_dim": None if config["head_dim"] * heads == dim else config["head_dim"],
                "bias": config.get("attention_bias", False),
                "dropout": config["attention_dropout"] or 0.0,
            },
            "feedforward": {
                "name": "mlp",
                "hidden": config["intermediate_size"],
                "bias": config.get("mlp_bias", False),
            },
            "activation": self.activation("hidden_act", gated=True),
            "init": {"name": "normal", "std": config["initializer_range"]},
        }

    @classmethod
    def describe(cls, facts: Facts) -> Tree:
        return {
            "hidden_size": facts.spec.dim,
            "num_hidden_layers": facts.depth,
            "num_attention_heads": facts.heads.query,
            "num_key_value_heads": facts.heads.key_value,
            "head_dim": facts.heads.key_width,
            "intermediate_size": facts.hidden,
            "vocab_size": facts.spec.vocab_size,
            "max_position_embeddings": facts.spec.max_length,
            "rms_norm_eps": facts.eps,
            "hidden_act": activation_name(facts, gated=True),
            "rope_theta": facts.option("positional", "base", 10000.0),
            "rope_scaling": rotary.scaling(facts),
            "attention_bias": facts.option("attention", "bias", False),
            "mlp_bias": facts.option("feedforward", "bias", False),
            "attention_dropout": facts.attention_dropout,
        }


class Mistral(Llama):
    model_type = "mistral"
    forms = _forms("Mistral")
    fixed = {**Llama.fixed, "attention_bias": False, "mlp_bias": False, "layer_types": None}

    def body(self, documents: Documents) -> Tree:
        window = self.config["sliding_window"]
        return super().body(documents) | ({"pattern": {"name": "local", "window": window}} if window else {})

    @classmethod
    def describe(cls, facts: Facts) -> Tree:
        config = {key: value for key, value in super().describe(facts).items() if key not in cls.fixed}
        return config | {"sliding_window": facts.option("pattern", "window")}
