"""Every family against transformers, on tiny models that need no network."""

import json

import pytest
import torch
import transformers

import plugformer
from support import assert_close
from support.peers import both, inputs, tiny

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


def reloaded(architecture, folder):
    """transformers must find a use for every exported tensor, and lack none but a pooler that no output needs."""
    model, report = getattr(transformers, architecture).from_pretrained(folder, output_loading_info=True)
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
