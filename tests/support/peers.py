"""Tiny transformers models with large random weights, and running ours and theirs on the same inputs."""

import copy
import json

import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

IDS = {"vocab_size": 50, "bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2}
SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 40}
TEXT = {**IDS, **SIZES, "max_position_embeddings": 64}
GROUPED = {**TEXT, "num_key_value_heads": 2, "rms_norm_eps": 0.1}
ALTERNATING = {"sliding_window": 3, "layer_types": ["sliding_attention", "full_attention"]}
TWO_ROPES = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 20.0},
    "full_attention": {"rope_type": "linear", "factor": 2.0, "rope_theta": 300.0},
}
GEMMA = {**GROUPED, **ALTERNATING, "head_dim": 12, "query_pre_attn_scalar": 5, "final_logit_softcapping": 3.0}
EXPERTS = {**GROUPED, "num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 12}
SIGMOID_ROUTING = {"n_routed_experts": 12, "num_experts_per_tok": 3, "n_group": 4, "topk_group": 2}
SIGMOID_ROUTING |= {"moe_intermediate_size": 12, "routed_scaling_factor": 1.5}
DELTA = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 3, "linear_num_value_heads": 6}
DELTA |= {"linear_key_head_dim": 5, "linear_value_head_dim": 7}
CONFIGS = {
    "arcee": GROUPED,
    "qwen2": GROUPED,
    "qwen3": {**GROUPED, "head_dim": 12},
    "smollm3": {**GROUPED, "no_rope_layer_interval": 2},
    "phi3": {**GROUPED, "sliding_window": 4},
    "gemma2": {**GEMMA, "attn_logit_softcapping": 1.5},
    "gemma3_text": {**GEMMA, "rope_parameters": TWO_ROPES},
    "gemma4_text": {
        **GROUPED,
        "num_hidden_layers": 4,
        "layer_types": ALTERNATING["layer_types"] * 2,
        "sliding_window": 3,
        "head_dim": 12,
        "global_head_dim": 16,
        "vocab_size_per_layer_input": 50,
        "hidden_size_per_layer_input": 6,
        "final_logit_softcapping": 3.0,
    },
    "olmo2": GROUPED,
    "olmo3": {**GROUPED, **ALTERNATING, "rope_parameters": TWO_ROPES},
    "mixtral": {**GROUPED, "num_local_experts": 4, "sliding_window": 5},
    "qwen3_moe": {**EXPERTS, "head_dim": 12},
    "deepseek_v3": {
        **GROUPED,
        "num_key_value_heads": 4,
        "kv_lora_rank": 10,
        "q_lora_rank": 14,
        "qk_nope_head_dim": 6,
        "qk_rope_head_dim": 4,
        "v_head_dim": 5,
        "n_routed_experts": 12,
        "num_experts_per_tok": 3,
        "n_group": 4,
        "topk_group": 2,
        "n_shared_experts": 2,
        "moe_intermediate_size": 12,
        "first_k_dense_replace": 1,
        "routed_scaling_factor": 1.5,
    },
    "gpt_oss": {
        **GROUPED,
        **ALTERNATING,
        "head_dim": 12,
        "num_local_experts": 5,
        "num_experts_per_tok": 2,
        "swiglu_limit": 1.5,
    },
    "qwen3_next": {**EXPERTS, **DELTA, "head_dim": 16, "shared_expert_intermediate_size": 20},
    "qwen3_5_text": {**GROUPED, **DELTA, "head_dim": 16},
    "qwen3_5_moe_text": {**EXPERTS, **DELTA, "head_dim": 16, "shared_expert_intermediate_size": 20},
    "olmo_hybrid": {**GROUPED, **DELTA},
    "olmoe": {**GROUPED, "num_experts": 6, "num_experts_per_tok": 2},
    "glm4_moe": {**GROUPED, **SIGMOID_ROUTING, "head_dim": 12, "n_shared_experts": 2, "first_k_dense_replace": 1},
    "minimax_m2": {**GROUPED, "head_dim": 12, "rotary_dim": 4, "num_local_experts": 6, "num_experts_per_tok": 2},
    "granite": {
        **GROUPED,
        "embedding_multiplier": 3.0,
        "attention_multiplier": 0.2,
        "residual_multiplier": 0.6,
        "logits_scaling": 2.5,
    },
    "nanochat": {**GROUPED, "final_logit_softcapping": 3.0},
    "nemotron_h": {
        **{key: value for key, value in TEXT.items() if key != "num_hidden_layers"},
        **SIGMOID_ROUTING,
        "hybrid_override_pattern": "ME*-",
        "num_key_value_heads": 2,
        "head_dim": 12,
        "layer_norm_epsilon": 0.1,
        "mamba_num_heads": 6,
        "mamba_head_dim": 7,
        "ssm_state_size": 5,
        "n_groups": 2,
        "chunk_size": 8,
        "moe_shared_expert_intermediate_size": 20,
    },
    "kimi_linear": {
        **GROUPED,
        "num_key_value_heads": 4,
        "layer_types": ["linear_attention", "full_attention"],
        "linear_num_heads": 3,
        "linear_head_dim": 6,
        "kv_lora_rank": 10,
        "qk_nope_head_dim": 6,
        "qk_rope_head_dim": 3,
        "v_head_dim": 5,
        "num_local_experts": 8,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 12,
    },
    "mamba2": {
        **IDS,
        "hidden_size": 32,
        "num_hidden_layers": 2,
        "layer_norm_epsilon": 0.1,
        "num_heads": 8,
        "head_dim": 8,
        "state_size": 6,
        "n_groups": 2,
        "chunk_size": 8,
    },
    "lfm2": {
        **TEXT,
        "num_key_value_heads": 2,
        "norm_eps": 0.1,
        "layer_types": ["conv", "full_attention"],
        "block_multiple_of": 8,
    },
    "modernbert": {
        **TEXT,
        "num_hidden_layers": 3,
        "local_attention": 4,
        "norm_eps": 0.1,
        "cls_token_id": 0,
        "sep_token_id": 2,
    },
    "xlm-roberta": TEXT,
    "gpt2": {**IDS, "n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 64},
    "llama": {**TEXT, "num_key_value_heads": 2},
    "mistral": {**TEXT, "num_key_value_heads": 1, "sliding_window": 3},
    "gpt_neox": TEXT,
    "bert": TEXT,
    "roberta": TEXT,
    "distilbert": {**IDS, "dim": 32, "n_layers": 2, "n_heads": 4, "hidden_dim": 40, "max_position_embeddings": 64},
    "t5": {**IDS, "d_model": 32, "d_kv": 6, "d_ff": 40, "num_layers": 2, "num_heads": 4, "decoder_start_token_id": 1},
    "bart": {
        **IDS,
        "d_model": 32,
        "max_position_embeddings": 64,
        "encoder_layers": 2,
        "decoder_layers": 1,
        "encoder_attention_heads": 4,
        "decoder_attention_heads": 2,
        "encoder_ffn_dim": 40,
        "decoder_ffn_dim": 48,
    },
    "vit": {**SIZES, "image_size": 8, "patch_size": 2},
}
# With fewer heads, ReLU gives many tokens an index of exactly 0, and transformers breaks such ties in no fixed way.
CONFIGS["deepseek_v32"] = {**CONFIGS["deepseek_v3"], "index_topk": 5, "index_n_heads": 24, "index_head_dim": 10}

transformers.utils.logging.disable_progress_bar()


def tiny(architecture, folder, **settings):
    """Saves the model in `folder`, and returns it."""
    cls = getattr(transformers, architecture)
    config = cls.config_class(**copy.deepcopy(CONFIGS[cls.config_class.model_type] | settings))
    model = cls._from_config(config, attn_implementation="eager", experts_implementation="eager")
    perturbed(model).save_pretrained(folder)
    return model


def perturbed(model):
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for tensor in [*model.parameters(), *(b for name, b in model.named_buffers() if name.endswith("_bias"))]:
            tensor.add_(0.3 * torch.randn(tensor.shape, generator=generator))
    return model.eval()


def edit(path, **changes):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


def rewrite(folder, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    save_file(change(tensors), folder / "model.safetensors")


def byte_tokenizer(folder, framed=False, layout=None):
    """One token for each byte after four special ones, saved in `folder`. It needs vocab_size=260.

    `layout` is another framing, such as "<s> $A".
    """
    names = {"bos_token": "<s>", "pad_token": "<pad>", "eos_token": "</s>", "mask_token": "<mask>"}
    pieces = [*names.values(), *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())]
    backend = tokenizers.Tokenizer(tokenizers.models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    if framed:
        backend.post_processor = tokenizers.processors.BertProcessing(("</s>", 2), ("<s>", 0))
    if layout:
        backend.post_processor = tokenizers.processors.TemplateProcessing(
            single=layout, special_tokens=[("<s>", 0), ("</s>", 2)]
        )
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **names)
    tokenizer.chat_template = "{% for m in messages %}<s>{{ m.role[0] }}:{{ m.content }}</s>{% endfor %}<s>a:"
    tokenizer.save_pretrained(folder)
    return tokenizer


def inputs(config):
    """Keyword arguments for transformers: three rows, one whole, one padded on the right and one on the left."""
    generator = torch.Generator().manual_seed(1)
    if config.model_type == "vit":
        size = config.image_size if isinstance(config.image_size, list | tuple) else [config.image_size] * 2
        return {"pixel_values": torch.randn(3, config.num_channels, *size, generator=generator)}
    mask = torch.ones(3, 20, dtype=torch.long)
    mask[1, 13:] = 0
    # BART takes no positions, and a bias before a convolution lets their padding in. There it goes on the right.
    if not (config.model_type == "bart" or getattr(config, "use_bias", False) or getattr(config, "conv_bias", False)):
        mask[2, :6] = 0
    ids = torch.randint(3, 50, (3, 20), generator=generator).masked_fill(mask == 0, 1)
    given = {"input_ids": ids, "attention_mask": mask}
    if config.is_encoder_decoder:
        return given | {"decoder_input_ids": torch.randint(3, 50, (3, 9), generator=generator)}
    first = config.pad_token_id + 1 if config.model_type.endswith("roberta") else 0
    given["position_ids"] = (mask.cumsum(1) - 1).clamp(min=0) + first
    if getattr(config, "type_vocab_size", 0) > 1:
        given["token_type_ids"] = (torch.arange(20) > 9).long().expand(3, -1)
    return given


@torch.no_grad()
def both(ours, theirs, given):
    """Our outputs and theirs, at the real tokens: logits, or the last vectors of a model with no head."""
    expected = theirs(**given)
    ids, mask = given.get("input_ids"), given.get("attention_mask")
    if "pixel_values" in given:
        out = ours(given["pixel_values"])
    elif "decoder_input_ids" in given:
        out, mask = ours(given["decoder_input_ids"], source=ids, source_mask=mask), None
    else:
        out = ours(ids, mask, segments=given.get("token_type_ids"))
    pair = (out.logits, expected.logits) if "logits" in expected else (out.hidden, expected.last_hidden_state)
    if mask is None:
        return pair
    # Their encoders' classifiers read column 0 even when it is padding, so such rows cannot be compared.
    real = mask.bool() if pair[0].ndim == 3 else mask[:, 0].bool() | ours.causal
    return pair[0][real], pair[1][real]
