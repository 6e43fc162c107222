"""BERT, RoBERTa, XLM-RoBERTa and DistilBERT."""

from dataclasses import replace
from typing import ClassVar

from plugformer.plugins.huggingface.family import (
    Documents,
    Facts,
    Family,
    Form,
    Tree,
    activation_name,
    projections,
    within,
)
from plugformer.plugins.huggingface.layouts import Offset, Place

MASKED = {"name": "lm", "tied": True, "bias": True, "transform": True}
CLASSIFIER = {"name": "classifier", "labels": (), "scores": "softmax", "pooling": "first", "transform": "tanh"}
TAGGER = {"name": "tagger", "labels": ()}
DROPOUT = ("classifier_dropout", "hidden_dropout_prob")
POSITIONS = "encoder.positionals.learned.table"
EMBEDDINGS = {
    "embedding.tokens": "embeddings.word_embeddings",
    "embedding.segments": "embeddings.token_type_embeddings",
    POSITIONS: "embeddings.position_embeddings",
    "encoder.input_norm": "embeddings.LayerNorm",
}


def _masked(dense: str, norm: str, output: str, bias: str) -> Form:
    names = {"head.transform.dense": dense, "head.transform.norm": norm, "head.output": output, "head.bias": bias}
    return Form(MASKED, names)


def encoder_body(family: Family, config: Tree, activation: str = "hidden_act") -> Tree:
    """The part of a composition that comes from the config keys that BERT and ViT share."""
    return {
        "dim": config["hidden_size"],
        "depth": config["num_hidden_layers"],
        "heads": config["num_attention_heads"],
        "positional": "learned",
        "norm": {"name": "layer", "eps": config["layer_norm_eps"]},
        "attention": {"name": "mha", "bias": True, "dropout": config["attention_probs_dropout_prob"]},
        "feedforward": {"name": "mlp", "bias": True, "hidden": config["intermediate_size"]},
        "activation": family.activation(activation),
        "dropout": config["hidden_dropout_prob"],
        "init": {"name": "normal", "std": config["initializer_range"]},
    }


def encoder_config(facts: Facts) -> Tree:
    """The reverse of `encoder_body`."""
    return {
        "hidden_size": facts.spec.dim,
        "num_hidden_layers": facts.depth,
        "num_attention_heads": facts.heads.query,
        "intermediate_size": facts.hidden,
        "layer_norm_eps": facts.eps,
        "hidden_act": activation_name(facts),
        "hidden_dropout_prob": facts.layer.dropout,
        "attention_probs_dropout_prob": facts.attention_dropout,
    }


class Bert(Family):
    """BERT: a post-norm encoder with learned positions and segment embeddings (Devlin et al. 2019)."""

    model_type, topology, prefix = "bert", "encoder_only", "bert"
    names = {
        **EMBEDDINGS,
        **within(
            "encoder",
            "encoder.layer",
            {
                **projections("attention", "attention", "self.query", "self.key", "self.value", "output.dense"),
                "feedforward.up": "intermediate.dense",
                "feedforward.down": "output.dense",
                "norms.attention": "attention.output.LayerNorm",
                "norms.feedforward": "output.LayerNorm",
            },
        ),
    }
    forms = {
        **dict.fromkeys(
            ("BertForMaskedLM", "BertForPreTraining"),
            _masked(*(f"cls.predictions.{n}" for n in ("transform.dense", "transform.LayerNorm", "decoder", "bias"))),
        ),
        "BertForSequenceClassification": Form(
            CLASSIFIER, {"head.dense": "pooler.dense", "head.classes": "classifier"}, DROPOUT
        ),
        "BertForTokenClassification": Form(TAGGER, {"head.tags": "classifier"}, DROPOUT),
        "BertModel": Form({"name": "pooled"}),
    }
    # Constant buffers, a pooler that the head does not use, and the next-sentence head of pretraining.
    ignored = (r"embeddings\.(position|token_type)_ids", r"(pooler\.dense|cls\.seq_relationship)\.(weight|bias)")
    fixed = {"position_embedding_type": "absolute", "is_decoder": False}
    keys: ClassVar[dict[str, str]] = {}
    """The config keys that a relative spells differently."""
    constants: ClassVar[Tree] = {}
    """BERT's config keys that a relative lacks, with the values that it always has."""

    def place(self, ours: str) -> Place:
        """The output bias is stored twice. In an untied model only the projection's own copy is in use."""
        place = super().place(ours)
        if ours != "head.bias":
            return place
        names = dict.fromkeys((*place.names, f"{self.form.names['head.output']}.bias"))
        return Place(tuple(names if self.tied else reversed(names)), twins=self.tied)

    def stored_name(self, name: str) -> str:
        return f"{self.prefix}.{name}" if name.startswith("pooler.") else super().stored_name(name)

    def body(self, documents: Documents) -> Tree:
        config = self.config | self.constants | {bert: self.config[own] for bert, own in self.keys.items()}
        return encoder_body(self, config, self.keys.get("hidden_act", "hidden_act")) | {
            "vocab_size": config["vocab_size"],
            "max_length": config["max_position_embeddings"],
            "embedding": {"name": "token", "segments": config["type_vocab_size"]},
            "input_norm": True,
            "block": "post_norm",
        }

    @classmethod
    def describe(cls, facts: Facts) -> Tree:
        return encoder_config(facts) | {
            "vocab_size": facts.spec.vocab_size,
            "max_position_embeddings": facts.spec.max_length,
            "type_vocab_size": facts.model.embedding.segment_count or 2,
        }


class Roberta(Bert):
    """RoBERTa: BERT whose positions start after the padding id (Liu et al. 2019)."""

    model_type, prefix = "roberta", "roberta"
    forms = {
        "RobertaForMaskedLM": _masked("lm_head.dense", "lm_head.layer_norm", "lm_head.decoder", "lm_head.bias"),
        "RobertaForSequenceClassification": Form(
            CLASSIFIER, {"head.dense": "classifier.dense", "head.classes": "classifier.out_proj"}, DROPOUT
        ),
        "RobertaForTokenClassification": Form(TAGGER, {"head.tags": "classifier"}, DROPOUT),
        "RobertaModel": Form({"name": "pooled"}),
    }

    def place(self, ours: str) -> Place:
        place = super().place(ours)
        return replace(place, layout=Offset(self.config["pad_token_id"] + 1)) if ours.startswith(POSITIONS) else place

    def body(self, documents: Documents) -> Tree:
        length = self.config["max_position_embeddings"] - self.config["pad_token_id"] - 1
        body = super().body(documents) | {"max_length": length}
        # The masked-LM head uses GELU whatever the layers use, and a head takes its activation from the stack.
        if body["activation"] != "gelu":
            body |= {"activation": "gelu", "layers": {"every1": {"activation": body["activation"]}}}
        return body

    @classmethod
    def describe(cls, facts: Facts) -> Tree:
        padding = facts.padding(1)
        length = facts.spec.max_length + padding + 1
        return super().describe(facts) | {"pad_token_id": padding, "max_position_embeddings": length}


class XlmRoberta(Roberta):
    """XLM-RoBERTa: RoBERTa with a multilingual tokenizer (Conneau et al. 2020)."""

    model_type = "xlm-roberta"
    forms = {f"XLM{name}": form for name, form in Roberta.forms.items()}


class DistilBert(Bert):
    """DistilBERT: BERT without segment embeddings (Sanh et al. 2019)."""

    model_type, prefix = "distilbert", "distilbert"
    names = {
        **EMBEDDINGS,
        **within(
            "encoder",
            "transformer.layer",
            {
                **projections("attention", "attention", "q_lin", "k_lin", "v_lin", "out_lin"),
                "feedforward.up": "ffn.lin1",
                "feedforward.down": "ffn.lin2",
                "norms.attention": "sa_layer_norm",
                "norms.feedforward": "output_layer_norm",
            },
        ),
    }
    forms = {
        "DistilBertForMaskedLM": _masked(
            "vocab_transform", "vocab_layer_norm", "vocab_projector", "vocab_projector.bias"
        ),
        "DistilBertForSequenceClassification": Form(
            CLASSIFIER | {"transform": "relu"},
            {"head.dense": "pre_classifier", "head.classes": "classifier"},
            ("seq_classif_dropout",),
        ),
        "DistilBertForTokenClassification": Form(TAGGER, {"head.tags": "classifier"}, ("dropout",)),
        "DistilBertModel": Form({"name": "pooled"}),
    }
    keys = {
        "hidden_size": "dim",
        "num_hidden_layers": "n_layers",
        "num_attention_heads": "n_heads",
        "intermediate_size": "hidden_dim",
        "hidden_act": "activation",
        "hidden_dropout_prob": "dropout",
        "attention_probs_dropout_prob": "attention_dropout",
    }
    constants = {"layer_norm_eps": 1e-12, "type_vocab_size": 0}

    @classmethod
    def describe(cls, facts: Facts) -> Tree:
        config = super().describe(facts)
        return {cls.keys.get(key, key): value for key, value in config.items() if key not in cls.constants}
