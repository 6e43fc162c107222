"""What Llama and its descendants have in common. A subclass says how its layers differ."""

from typing import Any, ClassVar

from plugformer.plugins.huggingface import rotary
from plugformer.plugins.huggingface.families.gpt2 import LAST_TOKEN_CLASSIFIER
from plugformer.plugins.huggingface.family import (
    Documents,
    Facts,
    Family,
    Form,
    Tree,
    activation_name,
    by_layer,
    projections,
    within,
)

SLIDING, FULL = "sliding_attention", "full_attention"
QKV = ("attention.query", "attention.key", "attention.value")
GATE_UP = ("feedforward.gate", "feedforward.up")


def forms_of(stem: str, classifier: bool = True, body_stem: str | None = None) -> dict[str, Form]:
    """`body_stem` is for a family in which only the language model's class starts with `stem`."""
    return {
        f"{stem}ForCausalLM": Form({"name": "lm", "tied": False}, {"head.output": "lm_head"}),
        **({f"{body_stem or stem}ForSequenceClassification": LAST_TOKEN_CLASSIFIER} if classifier else {}),
        f"{body_stem or stem}Model": Form({"name": "pooled"}),
    }


def in_layers(names: dict[str, str]) -> dict[str, str]:
    return within("decoder", "layers", names)


def mlp_names(ours: str, theirs: str) -> dict[str, str]:
    return in_layers({f"{ours}.{name}": f"{theirs}.{name}_proj" for name in ("gate", "up", "down")})


HEAD_NORMS = in_layers({"attention.query_norm": "self_attn.q_norm", "attention.key_norm": "self_attn.k_norm"})
ACROSS_HEADS_NORMS = {
    ours.replace("attention.", "attention.modifiers.qk_norm_across_heads."): theirs
    for ours, theirs in HEAD_NORMS.items()
}


class Decoder(Family):
    """Its methods read Llama's config keys. `keys` and `constants` fill in those that a family lacks."""

    topology, prefix = "decoder_only", "model"
    names = {
        "embedding.tokens": "embed_tokens",
        "decoder.final_norm": "norm",
        **in_layers(projections("attention", "self_attn", "q_proj", "k_proj", "v_proj", "o_proj")),
        **mlp_names("feedforward", "mlp"),
        **in_layers({"norms.attention": "input_layernorm", "norms.feedforward": "post_attention_layernorm"}),
    }
    ignored: tuple[str, ...] = (r"(layers\.\d+\.self_attn\.)?rotary_emb\.inv_freq",)  # follows from the config
    keys: ClassVar[Tree] = {}
    """Llama's config keys that the family spells differently."""
    constants: ClassVar[Tree] = {}
    """Llama's config keys that the family does not read, with the values that it always has."""
    windows: ClassVar[str | None] = None
    """Which layers `sliding_window` applies to: "all", "by_type" for those that `layer_types` names, or none."""
    window_switch: ClassVar[bool] = False
    """Whether its windows must also be turned on, with `use_sliding_window`."""
    rope_by_type: ClassVar[bool] = False
    """Whether `rope_parameters` holds a set for each layer type."""
    partial_rope: ClassVar[bool] = False
    """Whether it honours `partial_rotary_factor`."""
    longrope: ClassVar[bool] = False
    """Whether it may have LongRoPE."""
    gated: ClassVar[bool] = True
    """Whether its MLPs have a gate."""
    caps_logits: ClassVar[bool] = False
    """Whether its language-model head honours `final_logit_softcapping`."""

    def __init__(self, config: Tree, architecture: str, source: str) -> None:
        super().__init__(config, architecture, source)
        config |= self.constants | {llama: config[own] for llama, own in self.keys.items()}

    def body(self, documents: Documents) -> Tree:
        config = self.config
        return {
            "dim": config["hidden_size"],
            "depth": config["num_hidden_layers"],
            "vocab_size": config["vocab_size"],
            "max_length": (self.has_longrope and rotary.short_length(self)) or config["max_position_embeddings"],
            "norm": {"name": "rms", "eps": config["rms_norm_eps"]},
            "init": {"name": "normal", "std": config["initializer_range"]},
            **by_layer([self.layer(index) for index in range(config["num_hidden_layers"])]),
        }

    def layer(self, index: int) -> Tree:
        """One layer's settings. Every layer must have the same keys."""
        return {
            "heads": self.config["num_attention_heads"],
            "block": "pre_norm",
            "attention": self.attention(index),
            "pattern": self.pattern(index),
            "positional": self.positional(index),
            "feedforward": self.feedforward(index),
            "activation": self.choose_activation(),
        }

    def attention(self, index: int) -> Tree:
        config = self.config
        heads, groups = config["num_attention_heads"], config["num_key_value_heads"]
        return {
            **({"name": "mha"} if groups == heads else {"name": "gqa", "kv_heads": groups}),
            "head_dim": None if self.head_dim * heads == config["hidden_size"] else self.head_dim,
            "bias": config.get("attention_bias", False),
            "dropout": config["attention_dropout"] or 0.0,
        }

    def pattern(self, index: int) -> Tree:
        window = self.config["sliding_window"] if self.windows else None
        if self.windows == "by_type":
            if not self.choose("layer_types", self.config["layer_types"][index], {SLIDING: True, FULL: False}):
                window = None
            elif not window:
                self.refuse("sliding_window", window)
        return {"name": "local", "window": window} if window else {"name": "full"}

    def positional(self, index: int) -> Tree:
        layer_type = self.config["layer_types"][index] if self.rope_by_type else None
        fraction = rotary.parameters_of(self, layer_type).get("partial_rotary_factor", 1.0)
        if fraction != 1 and not self.partial_rope:
            self.refuse("partial_rotary_factor", fraction)
        rope = rotary.longrope(self) if self.has_longrope else rotary.positional(self, layer_type)
        return rope | {"fraction": fraction}

    def feedforward(self, index: int) -> Tree:
        return {"name": "mlp", "hidden": self.config["intermediate_size"], "bias": self.config.get("mlp_bias", False)}

    def choose_activation(self) -> Any:
        return self.activation(self.keys.get("hidden_act", "hidden_act"), self.gated)

    def head(self, form: Form) -> Tree:
        capped = self.caps_logits and "tied" in form.head
        return super().head(form) | ({"cap": self.config["final_logit_softcapping"]} if capped else {})

    @property
    def has_longrope(self) -> bool:
        return self.longrope and rotary.parameters_of(self)["rope_type"] == "longrope"

    @property
    def head_dim(self) -> int:
        return int(self.config.get("head_dim") or self.config["hidden_size"] // self.config["num_attention_heads"])

    @classmethod
    def describe(cls, facts: Facts) -> Tree:
        softmax = facts.first(lambda layer: layer.attention.heads)
        dense = facts.first(lambda layer: hasattr(layer.feedforward, "up"))
        config = {
            "hidden_size": facts.spec.dim,
            "num_hidden_layers": facts.depth,
            "num_attention_heads": softmax.heads.query,
            "num_key_value_heads": softmax.heads.key_value,
            "head_dim": softmax.heads.key_width,
            "intermediate_size": dense.hidden,
            "vocab_size": facts.spec.vocab_size,
            "max_position_embeddings": facts.spec.max_length,
            "rms_norm_eps": facts.eps,
            "hidden_act": activation_name(facts, cls.gated),
            "attention_bias": softmax.option("attention", "bias", False),
            "mlp_bias": dense.option("feedforward", "bias", False),
            "attention_dropout": softmax.attention_dropout,
            **cls._rope(facts),
            **(cls._windows(facts) if cls.windows else {}),
            **({"final_logit_softcapping": facts.spec.head.options.get("cap")} if cls.caps_logits else {}),
        }
        if softmax.attention.heads is None:
            config["use_cache"] = False  # transformers' cache fails in a hybrid that has no attention layer
        return cls.own_keys(config)

    @classmethod
    def own_keys(cls, config: Tree) -> Tree:
        """Part of a config as the family spells it, without the keys that it does not read."""
        unread = {*cls.constants, *cls.fixed}
        return {cls.keys.get(key, key): value for key, value in config.items() if key not in unread}

    @classmethod
    def _windows(cls, facts: Facts) -> Tree:
        window = facts.first(lambda layer: layer.window).window
        config: Tree = {"sliding_window": window}
        if cls.windows == "by_type":
            config["layer_types"] = [SLIDING if layer.window else FULL for layer in facts.layers]
        if cls.window_switch:
            config["use_sliding_window"] = bool(window)
        elif cls.windows == "by_type" and not window:
            config["sliding_window"] = facts.spec.max_length  # it is read even if no layer uses it
        return config

    @classmethod
    def _rope(cls, facts: Facts) -> Tree:
        if cls.rope_by_type:
            return {"rope_parameters": rotary.by_layer_type(facts)}
        with_rope = facts.first(lambda layer: layer.wiring.rotation is not None)
        config = {
            "rope_theta": with_rope.option("positional", "base", 10000.0),
            "rope_scaling": rotary.scaling(with_rope),
            **(rotary.longrope_config(with_rope) if cls.longrope else {}),
        }
        return config | ({"partial_rotary_factor": rotary.fraction(with_rope)} if cls.partial_rope else {})
