"""GPT-2."""

from plugformer.plugins.huggingface.family import (
    Documents,
    Facts,
    Family,
    Form,
    Tree,
    activation_name,
    dropouts,
    within,
)
from plugformer.plugins.huggingface.layouts import Fused

QKV = ("query", "key", "value")
LAST_TOKEN_CLASSIFIER = Form(
    {"name": "classifier", "labels": (), "scores": "softmax", "pooling": "last", "bias": False},
    {"head.classes": "score"},
)


class GPT2(Family):
    """GPT-2: a pre-norm decoder with learned positions and tied embeddings (Radford et al. 2019)."""

    model_type, topology, prefix = "gpt2", "decoder_only", "transformer"
    names = {
        "embedding.tokens": "wte",
        "decoder.positionals.learned.table": "wpe",
        "decoder.final_norm": "ln_f",
        **within(
            "decoder",
            "h",
            {
                **{f"attention.{name}": "attn.c_attn" for name in QKV},
                "attention.out": "attn.c_proj",
                "feedforward.up": "mlp.c_fc",
                "feedforward.down": "mlp.c_proj",
                "norms.attention": "ln_1",
                "norms.feedforward": "ln_2",
            },
        ),
    }
    layouts = {
        **{f"decoder.layers.#.attention.{name}": (Fused(3, transposed=True), part) for part, name in enumerate(QKV)},
        **{
            f"decoder.layers.#.{name}": (Fused(1, transposed=True), 0)
            for name in ("attention.out", "feedforward.up", "feedforward.down")
        },
    }
    forms = {
        "GPT2LMHeadModel": Form({"name": "lm", "tied": True}, {"head.output": "lm_head"}),
        "GPT2ForSequenceClassification": LAST_TOKEN_CLASSIFIER,
        "GPT2Model": Form({"name": "pooled"}),
    }
    ignored = (r"h\.\d+\.attn\.(masked_)?bias",)  # causal masks that old releases stored

    def body(self, documents: Documents) -> Tree:
        config = self.config
        scale = None if config["scale_attn_weights"] else 1.0
        body: Tree = {
            "dim": config["n_embd"],
            "depth": config["n_layer"],
            "heads": config["n_head"],
            "vocab_size": config["vocab_size"],
            "max_length": config["n_positions"],
            "positional": "learned",
            "block": "pre_norm",
            "norm": {"name": "layer", "eps": config["layer_norm_epsilon"]},
            "attention": {"name": "mha", "bias": True, "scale": scale, "dropout": config["attn_pdrop"]},
            "feedforward": {"name": "mlp", "bias": True, "hidden": config["n_inner"] or 4 * config["n_embd"]},
            "activation": self.activation("activation_function"),
            "init": {"name": "normal", "std": config["initializer_range"]},
            **dropouts(config["embd_pdrop"], config["resid_pdrop"]),
        }
        if config["scale_attn_by_inverse_layer_idx"]:
            first = scale or (config["n_embd"] // config["n_head"]) ** -0.5
            scales = {str(i): {"attention": {"scale": first / (i + 1)}} for i in range(1, config["n_layer"])}
            body["layers"] = body.get("layers", {}) | scales
        return body

    @classmethod
    def describe(cls, facts: Facts) -> Tree:
        scale = facts.option("attention", "scale")
        return {
            "n_embd": facts.spec.dim,
            "n_layer": facts.depth,
            "n_head": facts.heads.query,
            "n_inner": facts.hidden,
            "n_positions": facts.spec.max_length,
            "vocab_size": facts.spec.vocab_size,
            "layer_norm_epsilon": facts.eps,
            "activation_function": activation_name(facts),
            "scale_attn_weights": scale != 1,
            "scale_attn_by_inverse_layer_idx": facts.option("attention", "scale", layer=-1) != scale,
            "embd_pdrop": facts.stack.own.dropout,
            "resid_pdrop": facts.layer.dropout,
            "attn_pdrop": facts.attention_dropout,
        }
