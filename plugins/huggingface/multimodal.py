"""The language model of a multimodal checkpoint, without its vision or audio tower."""

import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from plugformer.plugins.huggingface.family import ADD_FAMILY, Family, Tree
from plugformer.plugins.huggingface.hub import Repository, library, with_defaults
from plugformer.plugins.huggingface.weights import Stored
from plugformer.registry.errors import CheckpointError, brief

VISION = (
    *("deepseek_vl", "deepseek_vl_hybrid", "gemma3", "got_ocr2", "idefics2", "idefics3", "internvl", "janus"),
    *("kimi_k25", "lfm2_vl", "lighton_ocr", "llava", "llava_next", "llava_next_video", "llava_onevision"),
    *("mistral3", "ovis2", "qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe"),
    *("smolvlm", "video_llama_3", "video_llava", "vipllava"),
    *("glm4v_moe", "granite4_vision", "granite_docling", "minicpm_ocr", "minicpmv4_6", "minicpmv4_7"),
    *("qwen3_5", "qwen3_5_moe"),
)
AUDIO = (
    *("audioflamingo3", "glmasr", "granite_speech", "granite_speech_plus", "musicflamingo", "nemo_speechlm"),
    *("qwen2_audio", "qwen3_asr", "voxtral"),
)
BOTH = ("gemma4", "gemma4_unified", "nemotron_h_omni")
TOWERS = dict.fromkeys(VISION, "vision") | dict.fromkeys(AUDIO, "audio") | dict.fromkeys(BOTH, "vision and audio")
"""The wrappers that hand text to their language model unchanged. Nothing in a config shows that, so each is tested."""
DIFFERENT = {
    "paligemma": "attends to its prompt in both directions",
    "mllama": "has cross-attention layers among its own",
    "idefics": "has cross-attention layers among its own",
}
"""How the language model of some other wrappers departs from its family."""
FULL_ATTENTION = {"use_sliding_window": False, "layer_types": None}
TEXT_TYPES: dict[str, Tree] = {
    "qwen2_vl_text": {"model_type": "qwen2"},
    "qwen2_5_vl_text": {"model_type": "qwen2"},
    "qwen3_vl_text": {"model_type": "qwen3", **FULL_ATTENTION},
    "qwen3_vl_moe_text": {"model_type": "qwen3_moe", "norm_topk_prob": True, **FULL_ATTENTION},
    "glm4v_moe_text": {"model_type": "glm4_moe", "use_qk_norm": False},
    "gemma4_unified_text": {"model_type": "gemma4_text", "hidden_size_per_layer_input": 0},
    "granite4_vision_text": {"model_type": "granite"},
    "granite_docling_text": {"model_type": "granite"},
}
"""The language models that are one of our families under another name, with the settings that they always have. Most
have M-RoPE. A text token's three positions in that are equal, which makes it plain RoPE."""
CAPPING_LOGITS = ("gemma4", "gemma4_unified")
SCALING_LOGITS = ("granite4_vision", "granite_docling", "granite_speech", "granite_speech_plus", "llava_next")
"""A wrapper has its own head. Only these honour the language model's `final_logit_softcapping` or `logits_scaling`."""
MROPE_KEYS = ("mrope_section", "mrope_interleaved", "type")
HEADS = {
    **dict.fromkeys(("ForConditionalGeneration", "ForCausalLM", "Omni_Reasoning_V3"), "lm"),
    "ForSequenceClassification": "classifier",
    "Model": "pooled",
}
"""By the end of the wrapper's class name."""
OUTER_KEYS = ("id2label", "problem_type", "auto_map", "quantization_config", "compression_config", "quantization")
TEXT_TENSOR = re.compile(
    r"(?:model\.)?(?:language_model|text_model|llm)\.(?:model\.)?(.+)"
    r"|(?:model\.)?((?:embed_tokens|layers|norm|lm_head|score)\..+)"
)


def is_multimodal(config: Tree) -> bool:
    model_type = str(config.get("model_type"))
    return model_type in TOWERS or model_type in DIFFERENT or "text_config" in config


def text_config(outer: Tree, families: Mapping[str, type[Family]], source: str) -> Tree:
    """The config.json that the language model would have alone.

    `tie_word_embeddings` is None where the wrapper and its text_config disagree, as they often do by their defaults.
    """
    if (wrapper := str(outer.get("model_type"))) not in TOWERS:
        reason = DIFFERENT.get(wrapper, "is not known to compute the same without its tower")
        raise CheckpointError(
            f"the language model of model_type={brief(repr(wrapper))} {reason}. Use the text-only model that it was "
            "built on, or run it with transformers."
        )
    filled = with_defaults(outer, source)
    text: Tree = filled["text_config"]
    if text["model_type"] in TEXT_TYPES:
        rope = {key: value for key, value in text["rope_parameters"].items() if key not in MROPE_KEYS}
        text |= TEXT_TYPES[text["model_type"]] | {"rope_parameters": rope}
    kind = families.get(text["model_type"])
    if kind is None or kind.topology != "decoder_only":
        raise CheckpointError(
            f"its language model is of model_type={text['model_type']!r}, which is not supported. {ADD_FAMILY}"
        )
    generation = library().GenerationConfig().to_dict()
    inner = {key: value for key, value in (outer.get("text_config") or {}).items() if key in generation}
    text |= inner | {k: v for k, v in outer.items() if (k in generation or k in OUTER_KEYS) and v is not None}
    if "final_logit_softcapping" in text and wrapper not in CAPPING_LOGITS:
        text["final_logit_softcapping"] = None
    if "logits_scaling" in text and wrapper not in SCALING_LOGITS:
        text["logits_scaling"] = 1.0
    tied = {bool(config.get("tie_word_embeddings")) for config in (filled, text)}
    return text | {"architectures": [_form(outer, kind)], "tie_word_embeddings": tied.pop() if len(tied) == 1 else None}


def _form(outer: Tree, kind: type[Family]) -> str:
    """The family's class with the wrapper's head. If it has none, the wrapper's own, which the family refuses."""
    named = str((outer.get("architectures") or list(HEADS))[0])
    head = next((head for ending, head in HEADS.items() if named.endswith(ending)), None)
    return next((name for name, form in kind.forms.items() if form.head["name"] == head), named)


class TextTensors(Stored):
    """The language model's tensors. A shard that holds only the tower's is not even downloaded."""

    def canonical(self, key: str) -> str | None:
        match = TEXT_TENSOR.fullmatch(key)
        return super().canonical(match[1] or match[2]) if match else None

    def __getitem__(self, name: str) -> Tensor:
        """Qwen3-VL's stacked experts were published as [experts, inputs, outputs], and are now saved transposed."""
        block = name.rpartition(".")[0]
        pair = [f"{block}.gate_up_proj", f"{block}.down_proj"]
        if self.family.model_type == "qwen3_moe" and name in pair and all(each in self for each in pair):
            gate_up, down = (self.mapped(each).shape for each in pair)
            if gate_up[1:2] == down[2:]:  # either one may be square, so it takes both to tell
                return super().__getitem__(name).mT
        return super().__getitem__(name)


def processor_template(repository: Repository) -> Any:
    """The chat template that an older checkpoint keeps with its processor, and not with its tokenizer."""
    processor = repository.document("chat_template.json")
    return processor.get("chat_template") if isinstance(processor, dict) else None
