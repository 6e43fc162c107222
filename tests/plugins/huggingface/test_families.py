"""Every family against transformers, on tiny models that need no network."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file

import plugformer
from support import assert_close, tokens
from support.peers import both, inputs, rewrite, tiny

LABELS = {"id2label": {0: "a", 1: "b", 2: "c"}}
ORIGINAL = {"factor": 4.0, "original_max_position_embeddings": 16, "rope_theta": 100.0}


def rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, **ORIGINAL, **settings}}


CASES = [
    ("GPT2LMHeadModel", {}),
    ("GPT2LMHeadModel", {"tie_word_embeddings": False, "n_inner": 24, "activation_function": "relu", "embd_pdrop": 0}),
    ("GPT2LMHeadModel", {"scale_attn_by_inverse_layer_idx": True, "layer_norm_epsilon": 0.1}),
    ("GPT2LMHeadModel", {"scale_attn_weights": False}),
    ("GPT2ForSequenceClassification", LABELS),
    ("GPT2Model", {}),
    ("LlamaForCausalLM", {}),
    ("LlamaForCausalLM", {"num_key_value_heads": 4, "tie_word_embeddings": True, "head_dim": 12, "rms_norm_eps": 0.1}),
    ("LlamaForCausalLM", {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu_pytorch_tanh"}),
    ("LlamaForCausalLM", {"rope_parameters": {"rope_type": "linear", "factor": 3.0, "rope_theta": 100.0}}),
    ("LlamaForCausalLM", rope("llama3", low_freq_factor=0.5, high_freq_factor=2.0)),
    ("LlamaForCausalLM", rope("yarn")),
    ("LlamaForCausalLM", rope("yarn", beta_fast=2.0, beta_slow=0.2, truncate=False)),
    ("LlamaForCausalLM", rope("yarn", mscale=2.0, mscale_all_dim=0.5)),
    ("LlamaForSequenceClassification", LABELS),
    ("MistralForCausalLM", {}),
    ("MistralForCausalLM", {"sliding_window": None}),
    ("GPTNeoXForCausalLM", {}),
    ("GPTNeoXForCausalLM", {"use_parallel_residual": False, "attention_bias": False, "tie_word_embeddings": True}),
    ("GPTNeoXForCausalLM", {"rope_parameters": {"rope_type": "yarn", "partial_rotary_factor": 0.5, **ORIGINAL}}),
    *((f"{stem}ForMaskedLM", {}) for stem in ("Bert", "Roberta", "DistilBert")),
    *((f"{stem}ForMaskedLM", {"tie_word_embeddings": False}) for stem in ("Bert", "Roberta", "DistilBert")),
    *((f"{stem}ForSequenceClassification", LABELS) for stem in ("Bert", "Roberta", "DistilBert")),
    *((f"{stem}ForTokenClassification", LABELS) for stem in ("Bert", "Roberta", "DistilBert")),
    *((f"{stem}Model", {}) for stem in ("Bert", "Roberta", "DistilBert")),
    ("BertForSequenceClassification", {"num_labels": 1, "problem_type": "regression", "hidden_act": "relu"}),
    ("RobertaForMaskedLM", {"hidden_act": "relu", "pad_token_id": 0, "type_vocab_size": 1}),
    ("DistilBertForMaskedLM", {"sinusoidal_pos_embds": True, "activation": "relu"}),
    ("T5ForConditionalGeneration", {}),
    (
        "T5ForConditionalGeneration",
        {"num_decoder_layers": 1, "relative_attention_num_buckets": 8, "relative_attention_max_distance": 12},
    ),
    ("T5ForConditionalGeneration", {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}),
    ("BartForConditionalGeneration", {}),
    ("BartForConditionalGeneration", {"scale_embedding": True, "activation_function": "relu"}),
    ("ViTForImageClassification", LABELS),
    ("ViTForImageClassification", {"image_size": [4, 6], "patch_size": [2, 3], "num_channels": 1, "qkv_bias": False}),
    ("ViTModel", {}),
]
WINDOWS = {"use_sliding_window": True, "sliding_window": 3}
DECODERS = [
    ("Qwen2ForCausalLM", {}),
    ("Qwen2ForCausalLM", {**WINDOWS, "max_window_layers": 1, "tie_word_embeddings": True, **rope("yarn")}),
    ("Qwen3ForCausalLM", {}),
    ("Qwen3ForCausalLM", {**WINDOWS, "max_window_layers": 1, "attention_bias": True, "num_key_value_heads": 4}),
    ("SmolLM3ForCausalLM", {}),
    ("SmolLM3ForCausalLM", {**WINDOWS, "no_rope_layers": [0, 1], "mlp_bias": True, "attention_bias": True}),
    ("Phi3ForCausalLM", {}),
    ("Phi3ForCausalLM", {"partial_rotary_factor": 0.5, "sliding_window": None, "resid_pdrop": 0.1}),
    ("Gemma2ForCausalLM", {}),
    ("Gemma2ForCausalLM", {"attn_logit_softcapping": None, "query_pre_attn_scalar": 12, "attention_bias": True}),
    ("Gemma3ForCausalLM", {}),
    ("Gemma3ForCausalLM", {"layer_types": ["full_attention", "sliding_attention"], "attn_logit_softcapping": 1.0}),
    ("Olmo2ForCausalLM", {}),
    ("Olmo2ForCausalLM", {"attention_bias": True, "head_dim": 12, "num_key_value_heads": 1}),
    ("Olmo3ForCausalLM", {}),
    ("Olmo3ForCausalLM", {"rope_parameters": None, "rope_scaling": rope("yarn")["rope_parameters"]}),
    ("MixtralForCausalLM", {}),
    ("MixtralForCausalLM", {"num_experts_per_tok": 1, "head_dim": 12, "hidden_act": "gelu"}),
    ("Qwen3MoeForCausalLM", {}),
    ("Qwen3MoeForCausalLM", {**WINDOWS, "norm_topk_prob": True, "decoder_sparse_step": 2}),
    ("DeepseekV3ForCausalLM", {}),
    ("DeepseekV3ForCausalLM", {"attention_bias": True, **rope("yarn", mscale=0.7, mscale_all_dim=1.3)}),
    (
        "DeepseekV3ForCausalLM",
        {"q_lora_rank": None, "rope_interleave": False, "norm_topk_prob": False, "first_k_dense_replace": 0},
    ),
    ("DeepseekV32ForCausalLM", {}),
    (
        "DeepseekV32ForCausalLM",
        {"attention_bias": True, "mlp_layer_types": ["sparse", "dense"], "qk_rope_head_dim": 6, "index_head_dim": 6}
        | rope("yarn", mscale=0.7, mscale_all_dim=1.3),
    ),
    ("GptOssForCausalLM", {}),
    ("GptOssForCausalLM", {"attention_bias": False, "swiglu_alpha": 1.1, "rope_parameters": {"rope_type": "default"}}),
    ("Qwen3NextForCausalLM", {}),
    (
        "Qwen3NextForCausalLM",
        {"attention_bias": True, "mlp_only_layers": [0], "linear_conv_kernel_dim": 2, "norm_topk_prob": False},
    ),
    ("KimiLinearForCausalLM", {}),
    (
        "KimiLinearForCausalLM",
        {"q_lora_rank": 14, "attention_bias": True, "linear_conv_kernel_dim": 2, "mlp_layer_types": ["sparse", "dense"]}
        | {"n_group": 4, "topk_group": 2, "n_shared_experts": 2, "norm_topk_prob": False, "routed_scaling_factor": 1.5},
    ),
    ("Mamba2ForCausalLM", {}),
    (
        "Mamba2ForCausalLM",
        {"n_groups": 1, "use_bias": True, "use_conv_bias": False, "conv_kernel": 3, "time_step_limit": [0.02, 0.2]},
    ),
    ("Qwen3_5ForCausalLM", {"attention_bias": True, "tie_word_embeddings": True, **rope("yarn")}),
    ("Qwen3_5MoeForCausalLM", {"linear_conv_kernel_dim": 2, "partial_rotary_factor": 0.5}),
    ("Glm4MoeForCausalLM", {"attention_bias": True, "use_qk_norm": True}),
    ("Glm4MoeForCausalLM", {"norm_topk_prob": False, "first_k_dense_replace": 0, "partial_rotary_factor": 1.0}),
    ("OlmoeForCausalLM", {}),
    ("OlmoeForCausalLM", {"clip_qkv": 0.8, "norm_topk_prob": True, "attention_bias": True}),
    ("OlmoHybridForCausalLM", {"attention_bias": True}),
    ("OlmoHybridForCausalLM", {"rope_parameters": {"rope_theta": None}, "linear_allow_neg_eigval": False}),
    ("MiniMaxM2ForCausalLM", {}),
    ("GraniteForCausalLM", {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True}),
    ("NanoChatForCausalLM", {"attention_bias": True}),
    ("NemotronHForCausalLM", {}),
    (
        "NemotronHForCausalLM",
        {"hybrid_override_pattern": "*EM-", "moe_latent_size": 10, "mlp_bias": True, "mlp_hidden_act": "gelu"}
        | {"use_bias": True, "use_conv_bias": False, "conv_kernel": 3, "time_step_limit": [0.02, 0.2]},
    ),
    ("Lfm2ForCausalLM", {}),
    ("Lfm2ForCausalLM", {"conv_bias": True, "conv_L_cache": 4, "block_auto_adjust_ff_dim": False}),
]
CASES += [
    *DECODERS,
    *((f"{stem}ForSequenceClassification", LABELS) for stem in ("Qwen3", "Gemma3Text", "Mixtral", "Qwen3_5Text")),
    *((f"{stem}Model", {}) for stem in ("Gemma2", "Mamba2", "NemotronH", "ModernBert", "XLMRoberta")),
    ("ModernBertForMaskedLM", {}),
    (
        "ModernBertForMaskedLM",
        dict.fromkeys(("norm_bias", "attention_bias", "mlp_bias", "classifier_bias"), True)
        | {"decoder_bias": False, "tie_word_embeddings": False, "classifier_activation": "relu", "local_attention": 7},
    ),
    ("XLMRobertaForMaskedLM", {}),
    ("XLMRobertaForSequenceClassification", LABELS),
    ("XLMRobertaForTokenClassification", LABELS),
]


def reloaded(architecture, folder):
    """transformers must find a use for every exported tensor, and lack none but a pooler that no output needs."""
    model, report = getattr(transformers, architecture).from_pretrained(
        folder, output_loading_info=True, experts_implementation="eager"
    )
    assert not report["unexpected_keys"] and not [key for key in report["missing_keys"] if "pooler" not in key]
    return model


@pytest.mark.parametrize(("architecture", "settings"), CASES, ids=[f"{i}-{name}" for i, (name, _) in enumerate(CASES)])
def test_matches_transformers_and_survives_export(architecture, settings, tmp_path):
    theirs = tiny(architecture, tmp_path / "theirs", **settings)
    given = inputs(theirs.config)
    assert_close(*both(plugformer.load(tmp_path / "theirs"), theirs, given), 1e-4)

    plugformer.save(plugformer.load(tmp_path / "theirs"), tmp_path / "ours")
    ours = plugformer.load(tmp_path / "ours")
    assert plugformer.export(ours, tmp_path / "exported") == architecture
    assert_close(*both(ours, reloaded(architecture, tmp_path / "exported"), given), 1e-4)
    again = plugformer.load(tmp_path / "exported")
    torch.testing.assert_close(again.state_dict(), ours.state_dict(), rtol=0, atol=0)
    assert (again.eos, again.start_token, again.head.labels) == (ours.eos, ours.start_token, ours.head.labels)


@torch.no_grad()
@pytest.mark.parametrize(("architecture", "settings"), DECODERS, ids=[f"{i}-{n}" for i, (n, _) in enumerate(DECODERS)])
def test_cached_chunks_and_greedy_tokens_match_transformers(architecture, settings, tmp_path):
    theirs, ids = tiny(architecture, tmp_path, **settings), tokens(2, 75).clamp(min=3)
    ours = plugformer.load(tmp_path)
    cache = ours.new_cache(2, 75)
    chunks = [ours(chunk, cache=cache).logits for chunk in ids.split([3, 1, 66, 1, 4], 1)]
    assert_close(torch.cat(chunks, 1), theirs(ids).logits, 1e-4)
    expected = ids[:, :6]
    for _ in range(18):  # enough for the steps to be replayed, where the model allows that
        expected = torch.cat([expected, theirs(expected, use_cache=False).logits[:, -1:].argmax(-1)], 1)
    assert [each.tokens for each in ours.generate(ids[:, :6], 18, eos=None)] == expected[:, 6:].tolist()


@pytest.mark.parametrize(
    "stem",
    [
        "Mixtral",
        "Qwen3Moe",
        "DeepseekV3",
        "Qwen3Next",
        "Qwen3_5Moe",
        "MiniMaxM2",
        "NemotronH",
        "OlmoHybrid",
        "KimiLinear",
    ],
)
def test_reads_tensors_as_transformers_holds_them_with_experts_stacked(stem, tmp_path):
    theirs = tiny(f"{stem}ForCausalLM", tmp_path / "published")
    theirs.save_pretrained(tmp_path / "held", save_original_format=False)
    held, published = (load_file(tmp_path / name / "model.safetensors") for name in ("held", "published"))
    assert held.keys() != published.keys()
    assert_close(*both(plugformer.load(tmp_path / "held"), theirs, inputs(theirs.config)), 1e-4)


REMOTE = {"auto_map": {"AutoModelForCausalLM": "modeling.Model"}}


@pytest.mark.parametrize(
    ("stem", "dropped", "published", "unused"),
    [
        ("Glm4Moe", "rope_parameters", {"rope_theta": 10000, "partial_rotary_factor": 0.5}, "model.layers.2.eh_proj"),
        ("MiniMaxM2", "rope_parameters", {"rope_theta": 5000000, "scoring_func": "sigmoid", **REMOTE}, None),
        ("NemotronH", "layers_block_type", {"hybrid_override_pattern": "ME*-", **REMOTE}, "mtp.layers.0.enorm"),
        ("Qwen3_5", "layer_types", {"full_attention_interval": 2}, "mtp.fc"),
    ],
)
def test_reads_configs_and_extra_tensors_as_they_were_published(stem, dropped, published, unused, tmp_path):
    theirs = tiny(f"{stem}ForCausalLM", tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    del config[dropped]
    (tmp_path / "config.json").write_text(json.dumps(config | published))
    rewrite(tmp_path, lambda stored: stored | ({f"{unused}.weight": torch.ones(2)} if unused else {}))
    assert_close(*both(plugformer.load(tmp_path), theirs, inputs(theirs.config)), 1e-4)


def test_the_balancing_loss_of_one_layer_and_one_row_is_transformers(tmp_path):
    settings = {"output_router_logits": True, "router_aux_loss_coef": 0.3, "num_hidden_layers": 1}
    theirs, ids = tiny("MixtralForCausalLM", tmp_path, **settings), tokens(1, 20)
    assert_close(plugformer.load(tmp_path)(ids).aux_loss, 0.3 * theirs(ids).aux_loss)


def test_flan_t5_keeps_its_own_output_matrix(tmp_path):
    theirs = tiny("T5ForConditionalGeneration", tmp_path, feed_forward_proj="gated-gelu", tie_word_embeddings=False)
    theirs.lm_head.weight = torch.nn.Parameter(torch.randn(50, 32))
    theirs.save_pretrained(tmp_path)
    ours, given = plugformer.load(tmp_path), inputs(theirs.config)
    assert_close(*both(ours, theirs, given), 1e-4)
    plugformer.export(ours, tmp_path / "exported")
    assert_close(*both(ours, reloaded("T5ForConditionalGeneration", tmp_path / "exported"), given), 1e-4)


@pytest.mark.parametrize(
    ("architecture", "parameters", "old_keys"),
    [
        (
            "LlamaForCausalLM",
            {"rope_type": "linear", "factor": 3.0, "rope_theta": 100.0},
            {"rope_theta": 100, "rope_scaling": {"type": "linear", "factor": 3.0}, "torch_dtype": "float32"},
        ),
        (
            "GPTNeoXForCausalLM",
            {"rope_type": "default", "partial_rotary_factor": 0.5, "rope_theta": 50.0},
            {"rotary_pct": 0.5, "rotary_emb_base": 50},
        ),
    ],
)
def test_reads_configs_as_transformers_4_wrote_them(architecture, parameters, old_keys, tmp_path):
    theirs = tiny(architecture, tmp_path, rope_parameters=parameters)
    config = json.loads((tmp_path / "config.json").read_text())
    kept = {key: value for key, value in config.items() if key not in ("rope_parameters", "head_dim", "dtype")}
    (tmp_path / "config.json").write_text(json.dumps(kept | old_keys))
    assert_close(*both(plugformer.load(tmp_path), theirs, inputs(theirs.config)), 1e-4)


def test_reads_shards_of_half_precision_as_float32(tmp_path):
    theirs = tiny("LlamaForCausalLM", tmp_path / "whole").to(torch.bfloat16)
    theirs.save_pretrained(tmp_path / "shards", max_shard_size="8KB")
    assert len(list((tmp_path / "shards").glob("*.safetensors"))) > 2
    theirs = transformers.LlamaForCausalLM.from_pretrained(tmp_path / "shards", dtype=torch.float32)
    assert_close(*both(plugformer.load(tmp_path / "shards"), theirs, inputs(theirs.config)), 1e-4)


@pytest.mark.parametrize("mode", ["cls_token", "mean_tokens", "max_tokens", "lasttoken"])
@pytest.mark.parametrize("normalize", [False, True])
def test_pools_as_sentence_transformers_says(mode, normalize, tmp_path):
    theirs = tiny("BertModel", tmp_path)
    paths = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
    modules = [{"path": path, "type": f"sentence_transformers.models.{kind}"} for kind, path in paths.items()]
    (tmp_path / "modules.json").write_text(json.dumps(modules[: 2 + normalize]))
    (tmp_path / "1_Pooling").mkdir()
    flags = {"pooling_mode_mean_tokens": False, f"pooling_mode_{mode}": True}
    (tmp_path / "1_Pooling/config.json").write_text(json.dumps(flags))
    given = inputs(theirs.config)
    rows = [row[real.bool()] for row, real in zip(theirs(**given)[0], given["attention_mask"], strict=True)]
    pools = {"cls_token": lambda r: r[0], "mean_tokens": lambda r: r.mean(0), "max_tokens": lambda r: r.amax(0)}
    expected = torch.stack([pools.get(mode, lambda r: r[-1])(row) for row in rows])
    expected = expected / expected.norm(dim=1, keepdim=True) if normalize else expected
    plugformer.export(plugformer.load(tmp_path), tmp_path / "exported")
    for folder in (tmp_path, tmp_path / "exported"):
        out = plugformer.load(folder)(given["input_ids"], given["attention_mask"], segments=given["token_type_ids"])
        assert_close(out.logits, expected, 1e-4)
