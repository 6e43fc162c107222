"""T5, T5 1.1 and Flan-T5."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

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
from plugformer.plugins.huggingface.layouts import Place

SHARED = ("encoder.embed_tokens.weight", "decoder.embed_tokens.weight")
"""Further names of the one token embedding."""


def _stack(name: str, attentions: dict[str, str]) -> dict[str, str]:
    last = f"layer.{len(attentions)}"
    layer = {
        "feedforward.gate": f"{last}.DenseReluDense.wi_0",
        "feedforward.up": f"{last}.DenseReluDense.wi",
        "feedforward.down": f"{last}.DenseReluDense.wo",
        "norms.feedforward": f"{last}.layer_norm",
    }
    for index, (ours, theirs) in enumerate(attentions.items()):
        layer |= projections(ours, f"layer.{index}.{theirs}", *"qkvo") | {f"norms.{ours}": f"layer.{index}.layer_norm"}
    return within(name, f"{name}.block", layer) | {
        f"{name}.positionals.t5.table": f"{name}.block.0.layer.0.SelfAttention.relative_attention_bias",
        f"{name}.final_norm": f"{name}.final_layer_norm",
    }


class T5(Family):
    """T5, T5 1.1 and Flan-T5: an encoder-decoder with RMSNorm and a relative position bias (Raffel et al. 2020)."""

    model_type, topology, prefix = "t5", "encoder_decoder", ""
    names = {
        "embedding.tokens": "shared",
        **_stack("encoder", {"attention": "SelfAttention"}),
        **_stack("decoder", {"attention": "SelfAttention", "cross_attention": "EncDecAttention"}),
    }
    forms = dict.fromkeys(
        ("T5ForConditionalGeneration", "T5WithLMHeadModel", "T5Model"),
        Form({"name": "lm", "tied": True}, {"head.output": "lm_head"}),
    )
    # The first checkpoints hold a relative position bias for cross-attention, which has never been used.
    ignored = (r"decoder\.block\.0\.layer\.1\.EncDecAttention\.relative_attention_bias\.weight",)

    def inspect(self, stored: Mapping[str, Tensor]) -> Tree:
        """transformers 5 writes every T5 as tied, and unties one whose output matrix is stored apart."""
        if self.config["scale_decoder_outputs"] or "lm_head.weight" not in stored:
            return {}
        embedding = next((name for name in ("shared.weight", *SHARED) if name in stored), "lm_head.weight")
        return {"_untied": not torch.equal(stored[embedding], stored["lm_head.weight"])}

    @property
    def tied(self) -> bool:
        return bool(self.config["scale_decoder_outputs"] or not self.config.get("_untied"))

    def head(self, form: Form) -> Tree:
        return super().head(form) | {"scale": self.config["scale_decoder_outputs"]}

    def place(self, ours: str) -> Place:
        place = super().place(ours)
        if self.config["is_gated_act"] and ours.endswith(".up.weight"):
            return Place((place.names[0].replace(".wi.", ".wi_1."),))
        return replace(place, names=(*place.names, *SHARED)) if ours == TOKEN_EMBEDDING else place

    def body(self, documents: Documents) -> Tree:
        config = self.config
        dropout = self.config["dropout_rate"]
        width = None if config["d_kv"] * config["num_heads"] == config["d_model"] else config["d_kv"]
        attention = {"name": "mha", "scale": 1.0, "head_dim": width, "dropout": dropout}
        return {
            "dim": config["d_model"],
            "depth": config["num_decoder_layers"],
            "encoder": {"depth": config["num_layers"]},
            "heads": config["num_heads"],
            "vocab_size": config["vocab_size"],
            "max_length": config.get("n_positions", 512),
            "positional": {
                "name": "t5",
                "buckets": config["relative_attention_num_buckets"],
                "max_distance": config["relative_attention_max_distance"],
            },
            "block": "pre_norm",
            "norm": {"name": "rms", "eps": config["layer_norm_epsilon"]},
            "attention": attention,
            "cross_attention": attention,
            "feedforward": {"name": "mlp", "hidden": config["d_ff"], "dropout": dropout},
            "activation": self.activation("dense_act_fn", config["is_gated_act"]),
            "dropout": dropout,
        }

    @classmethod
    def describe(cls, facts: Facts) -> Tree:
        gated = any(name.endswith("feedforward.gate") for name, _ in facts.model.named_modules())
        activation = activation_name(facts, gated)
        return {
            "d_model": facts.spec.dim,
            "d_kv": facts.heads.key_width,
            "d_ff": facts.hidden,
            "num_layers": len(facts.spec.stacks[0].layers),
            "num_decoder_layers": facts.depth,
            "num_heads": facts.heads.query,
            "vocab_size": facts.spec.vocab_size,
            "n_positions": facts.spec.max_length,
            "relative_attention_num_buckets": facts.option("positional", "buckets", 32),
            "relative_attention_max_distance": facts.option("positional", "max_distance", 128),
            "layer_norm_epsilon": facts.eps,
            "feed_forward_proj": f"gated-{activation.removesuffix('_new')}" if gated else activation,
            "dense_act_fn": activation,
            "dropout_rate": facts.layer.dropout,
            "is_encoder_decoder": True,
            "pad_token_id": facts.padding(0),
            "tie_word_embeddings": facts.spec.head.options.get("scale", False),
            "_untied": not facts.tied,
        }
