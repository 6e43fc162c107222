"""Granite."""

import math

from plugformer.components.embeddings import Token
from plugformer.components.heads import LanguageHead
from plugformer.plugins.huggingface.families.decoder import Decoder, forms_of
from plugformer.plugins.huggingface.family import Documents, Facts, Form, Tree


class Granite(Decoder):
    """Granite 3: Llama with multipliers on the embedding, the attention scores, the branches and the logits."""

    model_type = "granite"
    forms = forms_of("Granite", classifier=False)

    def body(self, documents: Documents) -> Tree:
        body = super().body(documents)
        body["embedding"] = {"name": "token", "multiplier": self.config["embedding_multiplier"]}
        factor = self.config["residual_multiplier"]
        return body | ({} if factor == 1 else {"connections": {"branch_scale": {"factor": factor}}})

    def attention(self, index: int) -> Tree:
        scale = self.config["attention_multiplier"]
        return super().attention(index) | {"scale": None if math.isclose(scale, self.head_dim**-0.5) else scale}

    def head(self, form: Form) -> Tree:
        return super().head(form) | ({"multiplier": 1 / self.config["logits_scaling"]} if "tied" in form.head else {})

    @classmethod
    def describe(cls, facts: Facts) -> Tree:
        embedding, head = facts.model.embedding, facts.model.head
        return super().describe(facts) | {
            "embedding_multiplier": embedding.scale if isinstance(embedding, Token) else 1.0,
            "attention_multiplier": facts.option("attention", "scale") or facts.heads.key_width**-0.5,
            "residual_multiplier": facts.listed_option("connections", "branch_scale", "factor", 1.0),
            "logits_scaling": 1 / head.scale if isinstance(head, LanguageHead) else 1.0,
        }
