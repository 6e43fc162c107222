"""Llama, Mistral and SmolLM3."""

from plugformer.plugins.huggingface.families.decoder import Decoder, forms_of
from plugformer.plugins.huggingface.family import Facts, Tree


class Llama(Decoder):
    """Llama: a pre-norm decoder with RMSNorm, RoPE, SwiGLU and optional GQA (Touvron et al. 2023)."""

    model_type = "llama"
    forms = forms_of("Llama")
    fixed = {"rope_interleaved": False}
    longrope = True


class Mistral(Llama):
    """Mistral: Llama with an optional sliding window (Jiang et al. 2023)."""

    model_type = "mistral"
    forms = forms_of("Mistral")
    windows = "all"
    fixed = {**Llama.fixed, "attention_bias": False, "mlp_bias": False, "layer_types": None}


class SmolLM3(Decoder):
    """SmolLM3: Llama with no positional encoding (NoPE) in some layers."""

    model_type = "smollm3"
    forms = forms_of("SmolLM3")
    windows = "by_type"
    window_switch = True

    def positional(self, index: int) -> Tree:
        """`no_rope_layers` has a 1 for each layer that does use RoPE."""
        return super().positional(index) if self.config["no_rope_layers"][index] else {"name": "none"}

    @classmethod
    def describe(cls, facts: Facts) -> Tree:
        uses_rope = [int(layer.wiring.rotation is not None) for layer in facts.layers]
        return super().describe(facts) | {"no_rope_layers": uses_rope}
