"""Llama; Mistral, which adds a sliding window; and SmolLM3, which leaves RoPE out of some layers."""

from plugformer.plugins.huggingface.families.decoder import Decoder, forms_of
from plugformer.plugins.huggingface.family import Facts, Tree


class Llama(Decoder):
    model_type, forms = "llama", forms_of("Llama")
    fixed = {"rope_interleaved": False}


class Mistral(Llama):
    model_type, forms, windows = "mistral", forms_of("Mistral"), "all"
    fixed = {**Llama.fixed, "attention_bias": False, "mlp_bias": False, "layer_types": None}


class SmolLM3(Decoder):
    model_type, forms, windows, window_switch = "smollm3", forms_of("SmolLM3"), "by_type", True

    def positional(self, index: int) -> Tree:
        """`no_rope_layers` has a 1 for each layer that does use RoPE."""
        return super().positional(index) if self.config["no_rope_layers"][index] else {"name": "none"}

    @classmethod
    def describe(cls, facts: Facts) -> Tree:
        uses_rope = [int(layer.wiring.rotation is not None) for layer in facts.layers]
        return super().describe(facts) | {"no_rope_layers": uses_rope}
