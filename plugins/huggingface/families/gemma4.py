"""Gemma 4's text model."""

import re
from dataclasses import replace
from functools import partial

from plugformer.plugins.huggingface import rotary
from plugformer.plugins.huggingface.families.decoder import FULL, HEAD_NORMS, SLIDING, Decoder, in_layers
from plugformer.plugins.huggingface.families.gemma import NORMS
from plugformer.plugins.huggingface.family import Documents, Facts, Form, Tree
from plugformer.plugins.huggingface.layouts import Place, Split

PLE = "connections.per_layer_embedding"
PACKED = {"table": ("embed_tokens_per_layer", 1), "projection": ("per_layer_model_projection", 0)}
"""The per-layer embeddings' matrices that are stored as one for all layers, with the axis along which they lie."""
BY_LAYER = ("head_dim", "num_key_value_heads")


class Gemma4(Decoder):
    """Gemma 4's text model: per-layer embeddings, KV sharing, and wider heads with p-RoPE in the global layers."""

    model_type, windows, rope_by_type = "gemma4_text", "by_type", True
    forms = {
        "Gemma4ForCausalLM": Form({"name": "lm", "tied": True}, {"head.output": "lm_head"}),
        "Gemma4TextModel": Form({"name": "pooled"}),
    }
    names = {
        **Decoder.names,
        **HEAD_NORMS,
        **in_layers(NORMS),
        **in_layers({"connections.stream_scale.factor": "layer_scalar", f"{PLE}.gate": "per_layer_input_gate"}),
        **in_layers({f"{PLE}.out": "per_layer_projection", f"{PLE}.output_norm": "post_per_layer_input_norm"}),
        **{f"decoder.layers.#.{PLE}.{ours}": theirs for ours, (theirs, _) in PACKED.items()},
        f"decoder.layers.#.{PLE}.projection_norm": "per_layer_projection_norm.weight",
    }
    keys, constants = {"hidden_act": "hidden_activation"}, {"mlp_bias": False}
    fixed = {"enable_moe_block": False}
    caps_logits = True

    def __init__(self, config: Tree, architecture: str, source: str) -> None:
        super().__init__(config, architecture, source)
        if config["use_bidirectional_attention"] not in (None, "vision"):  # which leaves text causal
            self.refuse("use_bidirectional_attention", config["use_bidirectional_attention"])
        self.by_layer = {int(index): its for index, its in (config.get("per_layer_config") or {}).items()}
        if any(key not in BY_LAYER for its in self.by_layer.values() for key in its):
            self.refuse("per_layer_config", config["per_layer_config"])
        self.depth: int = config["num_hidden_layers"]
        self.owners: int = self.depth - config["num_kv_shared_layers"]
        """How many layers make keys and values of their own."""
        if {*config["layer_types"][: max(0, self.owners)]} != {*config["layer_types"]}:
            self.refuse("num_kv_shared_layers", config["num_kv_shared_layers"])
        # The published checkpoints hold key and value weights for the other layers too.
        unused = (rf"layers\.{index}\.self_attn\.[kv]_(proj|norm)\.\w+" for index in range(self.owners, self.depth))
        self.ignored = (*self.ignored, *unused)

    def body(self, documents: Documents) -> Tree:
        config, eps = self.config, self.config["rms_norm_eps"]
        connections: Tree = {"stream_scale": True}
        if width := config["hidden_size_per_layer_input"]:
            if (rows := config["vocab_size_per_layer_input"]) < config["vocab_size"]:
                self.refuse("vocab_size_per_layer_input", rows)
            more = {"rows": rows} if rows > config["vocab_size"] else {}
            connections["per_layer_embedding"] = {"width": width, "eps": eps, **more}
        return super().body(documents) | {
            "embedding": {"name": "token", "scale": True},
            "block": "sandwich",
            "modifiers": {"value_norm": {"eps": eps}},
            "connections": connections,
        }

    def attention(self, index: int) -> Tree:
        config, kinds = self.config | self.by_layer.get(index, {}), self.config["layer_types"]
        part: Tree = {"name": "gqa"}
        if config["attention_k_eq_v"] and kinds[index] == FULL and index < self.owners:
            part = {"name": "key_as_value"}
        elif self.owners < self.depth or config.get("_shared_kv"):
            part = {"name": "shared_kv", "source": max(i for i in range(self.owners) if kinds[i] == kinds[index])}
        return part | {
            "kv_heads": config["num_key_value_heads"],
            "head_dim": config["head_dim"],
            "bias": config["attention_bias"],
            "dropout": config["attention_dropout"] or 0.0,
            "scale": 1.0,
            "qk_norm": True,
        }

    def positional(self, index: int) -> Tree:
        stored = rotary.parameters_of(self, self.config["layer_types"][index])
        if stored["rope_type"] != "proportional":
            return super().positional(index)
        options = {"share": stored.get("partial_rotary_factor", 1.0), "factor": stored.get("factor", 1.0)}
        return {"name": "prope", "base": stored["rope_theta"], **options}

    def feedforward(self, index: int) -> Tree:
        times = 2 if self.config["use_double_wide_mlp"] and index >= self.owners else 1
        return super().feedforward(index) | {"hidden": times * self.config["intermediate_size"]}

    def place(self, ours: str) -> Place:
        place = super().place(ours)
        if (match := re.fullmatch(rf"decoder\.layers\.(\d+)\.{PLE}\.(table|projection)\.weight", ours)) is None:
            return place
        sizes = (self.config["hidden_size_per_layer_input"],) * self.depth
        return replace(place, layout=Split(sizes, axis=PACKED[match[2]][1]), part=int(match[1]))

    @classmethod
    def describe(cls, facts: Facts) -> Tree:
        config = super().describe(facts)
        local, whole = facts.first(lambda layer: layer.window), facts.first(lambda layer: not layer.window)
        for kind, layer in ((SLIDING, local), (FULL, whole)):
            if layer.layer.positional is not None and layer.layer.positional.name == "prope":
                share, factor = (layer.option("positional", name) for name in ("share", "factor"))
                more = {"rope_type": "proportional", "partial_rotary_factor": share, "factor": factor}
                config["rope_parameters"][kind] |= more
        sizes = {"head_dim": whole.heads.key_width, "num_key_value_heads": whole.heads.key_value}
        embedding_option = partial(facts.listed_option, "connections", "per_layer_embedding")
        return config | {
            "head_dim": local.heads.key_width,
            "num_key_value_heads": local.heads.key_value,
            "per_layer_config": {str(layer.index): sizes for layer in facts.layers if not layer.window},
            "attention_k_eq_v": whole.layer.attention.name == "key_as_value",
            "num_kv_shared_layers": sum(not layer.attention.history() for layer in facts.layers),
            "_shared_kv": facts.layer.attention.name == "shared_kv",  # also where no layer comes after its source
            "use_double_wide_mlp": facts.layers[-1].hidden != facts.hidden,
            "hidden_size_per_layer_input": embedding_option("width", 0),
            "vocab_size_per_layer_input": max(embedding_option("rows", 1), facts.spec.vocab_size),
        }
