"""BART."""

from collections.abc import Mapping
from dataclasses import replace

from torch import Tensor

from plugformer.plugins.huggingface.families.t5 import SHARED
from plugformer.plugins.huggingface.family import (
    TOKEN_EMBEDDING,
    Documents,
    Facts,
    Family,
    Form,
    Tree,
    activation_name,
    projections,
    within,
)
from plugformer.plugins.huggingface.layouts import Offset, Place, Wrapped

STACKS = ("encoder", "decoder")
LAYER = {
    **projections("attention", "self_attn", "q_proj", "k_proj", "v_proj", "out_proj"),
    **projections("cross_attention", "encoder_attn", "q_proj", "k_proj", "v_proj", "out_proj"),
    "feedforward.up": "fc1",
    "feedforward.down": "fc2",
    "norms.attention": "self_attn_layer_norm",
    "norms.cross_attention": "encoder_attn_layer_norm",
    "norms.feedforward": "final_layer_norm",
}


class Bart(Family):
    """BART: a post-norm encoder-decoder with learned positions (Lewis et al. 2020)."""

    model_type, topology, prefix = "bart", "encoder_decoder", "model"
    names = {
        "embedding.tokens": "shared",
        **{f"{stack}.positionals.learned.table": f"{stack}.embed_positions" for stack in STACKS},
        **{f"{stack}.input_norm": f"{stack}.layernorm_embedding" for stack in STACKS},
        **within("encoder", "encoder.layers", LAYER),
        **within("decoder", "decoder.layers", LAYER),
    }
    layouts = {
        "head.bias": (Wrapped(), 0),
        **{f"{stack}.positionals.learned.table": (Offset(2), 0) for stack in STACKS},
    }
    forms = dict.fromkeys(
        ("BartForConditionalGeneration", "BartModel"),
        Form({"name": "lm", "tied": True}, {"head.output": "lm_head", "head.bias": "final_logits_bias"}),
    )
    ignored = (r"(en|de)coder\.version",)  # fairseq's format number
    fixed = dict.fromkeys(("normalize_before", "add_final_layer_norm", "static_position_embeddings"), False)

    def inspect(self, stored: Mapping[str, Tensor]) -> Tree:
        """The output bias is a buffer that many checkpoints leave out."""
        return {"_bias": "final_logits_bias" in stored}

    def head(self, form: Form) -> Tree:
        return super().head(form) | {"bias": self.config["_bias"]}

    def place(self, ours: str) -> Place:
        place = super().place(ours)
        return replace(place, names=(*place.names, *SHARED)) if ours == TOKEN_EMBEDDING else place

    def body(self, documents: Documents) -> Tree:
        config = self.config
        attention = {"name": "mha", "bias": True, "dropout": config["attention_dropout"]}
        return {
            "dim": config["d_model"],
            "vocab_size": config["vocab_size"],
            "max_length": config["max_position_embeddings"],
            "embedding": {"name": "token", "scale": bool(config["scale_embedding"])},
            "positional": "learned",
            "input_norm": True,
            "block": "post_norm",
            "norm": "layer",
            "attention": attention,
            "cross_attention": attention,
            "feedforward": {"name": "mlp", "bias": True, "dropout": config["activation_dropout"]},
            "activation": self.activation("activation_function"),
            "dropout": config["dropout"],
            "init": {"name": "normal", "std": config["init_std"]},
            **{
                stack: {
                    "depth": config[f"{stack}_layers"],
                    "heads": config[f"{stack}_attention_heads"],
                    "feedforward": {"hidden": config[f"{stack}_ffn_dim"]},
                }
                for stack in STACKS
            },
        }

    @classmethod
    def describe(cls, facts: Facts) -> Tree:
        config = {
            "d_model": facts.spec.dim,
            "vocab_size": facts.spec.vocab_size,
            "max_position_embeddings": facts.spec.max_length,
            "scale_embedding": facts.spec.embedding.options.get("scale", False),
            "activation_function": activation_name(facts),
            "dropout": facts.layer.dropout,
            "attention_dropout": facts.attention_dropout,
            "activation_dropout": facts.option("feedforward", "dropout", 0.0),
            "is_encoder_decoder": True,
            "forced_eos_token_id": None,
            "pad_token_id": facts.padding(1),
            "_bias": facts.spec.head.options.get("bias", False),
        }
        for index, stack in enumerate(STACKS):
            its = Facts(facts.model, index)
            config |= {f"{stack}_layers": its.depth, f"{stack}_ffn_dim": its.hidden}
            config[f"{stack}_attention_heads"] = its.heads.query
        return config
