"""Each family's preset against its published config, which transformers builds on the meta device."""

import copy

import pytest
import torch
import transformers

import plugformer
from plugformer.analysis.costs import costs
from plugformer.blueprint import plan_model
from plugformer.checkpoints.export import differences
from plugformer.composition.builder import outline
from plugformer.composition.config import configure
from plugformer.composition.resolve import resolve
from plugformer.plugins.huggingface.importer import interpret
from plugformer.registry.discovery import installed
from support import SMALL, assert_close, tokens


def sizes(dim, depth, heads, groups, hidden, vocabulary, **more):
    keys = ("hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads", "intermediate_size")
    return dict(zip(keys, (dim, depth, heads, groups, hidden), strict=True)) | {"vocab_size": vocabulary} | more


TIED = {"tie_word_embeddings": True}
# transformers' own defaults are the published values of every setting that is left out.
PUBLISHED = {
    "qwen2": sizes(2048, 36, 16, 2, 11008, 151936, rope_theta=1e6, **TIED),
    "qwen3": sizes(4096, 36, 32, 8, 12288, 151936, rope_theta=1e6),
    "smollm3": {"rope_theta": 5e6},
    "phi3": {"sliding_window": 2047},
    "gemma2": {},
    "gemma3": sizes(1152, 26, 4, 1, 6912, 262144, sliding_window=512),
    "gemma4": sizes(2560, 42, 8, 2, 10240, 262144, num_kv_shared_layers=18, final_logit_softcapping=30.0),
    "olmo2": {"vocab_size": 100352, "rope_theta": 5e5, "rms_norm_eps": 1e-6},
    "olmo3": {
        "vocab_size": 100278,
        "rms_norm_eps": 1e-6,
        "rope_scaling": {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 8192},
    },
    "mixtral": {},
    "qwen3_moe": {"num_hidden_layers": 48, "head_dim": 128, "rope_theta": 1e6, "norm_topk_prob": True},
    "deepseek_v3": {},
    "deepseek_v32": {},
    "gpt_oss": {"num_hidden_layers": 24, "num_local_experts": 32},
    "qwen3_next": {"rope_theta": 1e7},
    "qwen3_5": {"rope_theta": 1e7},
    "qwen3_5_moe": {"rope_theta": 1e7},
    "glm4_moe": {"head_dim": 128, "attention_bias": True, "rope_theta": 1e6},
    "olmoe": {"intermediate_size": 1024},
    "olmo_hybrid": {"rope_parameters": {"rope_theta": None}},
    "minimax_m2": {"rotary_dim": 64},
    "granite": sizes(2048, 40, 32, 8, 8192, 49155, rope_theta=5e6, rms_norm_eps=1e-5, **TIED)
    | {
        "embedding_multiplier": 12.0,
        "attention_multiplier": 1 / 64,
        "residual_multiplier": 0.22,
        "logits_scaling": 8.0,
    },
    "nanochat": sizes(1280, 20, 10, 10, 5120, 65536),
    "nemotron_h": {"hybrid_override_pattern": "M-M-M-M*-M-M-M-M-M*-M-M-M-M-M*-M-M-M-M-M*-M-M-M-M-M-"},
    "kimi_linear": {
        "linear_attn_config": {
            "full_attn_layers": [4, 8, 12, 16, 20, 24, 27],
            "kda_layers": [number for number in range(1, 27) if number % 4],
        }
    },
    "mamba2": {
        "hidden_size": 768,
        "num_hidden_layers": 24,
        "num_heads": 24,
        "n_groups": 1,
        "vocab_size": 50288,
        **TIED,
    },
    "lfm2": sizes(2048, 16, 32, 8, 12288, 65536, full_attn_idxs=[2, 5, 8, 10, 12, 14]),
    "modernbert": {},
    "xlm_roberta": {"vocab_size": 250002, "max_position_embeddings": 514, "type_vocab_size": 1, "layer_norm_eps": 1e-5},
}
MODEL_TYPES = {
    **{name: f"{name}_text" for name in ("gemma3", "gemma4", "qwen3_5", "qwen3_5_moe")},
    "xlm_roberta": "xlm-roberta",
}


def preset(name, *overrides):
    return plan_model(configure([f"model={name}", *overrides]), None).outline()


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_preset_has_transformers_parameters_and_is_what_the_published_config_imports_as(name):
    ours, stored = preset(name), {"model_type": MODEL_TYPES.get(name, name), **PUBLISHED[name]}
    auto = transformers.AutoModelForCausalLM if ours.causal else transformers.AutoModelForMaskedLM
    with torch.device("meta"):
        theirs = auto.from_config(transformers.AutoConfig.for_model(**copy.deepcopy(stored)))
    assert costs(ours, 8).parameters == sum(parameter.numel() for parameter in theirs.parameters())
    imported = outline(resolve(interpret({"config.json": stored}.get, name, {})[1], [], installed()), installed())
    unread = ["max_length=512"] if name == "xlm_roberta" else []  # two rows of its positions belong to no token
    assert differences(preset(name, *unread) if unread else ours, imported, installed()) == []


@pytest.mark.parametrize(
    ("name", "billions"), [("mixtral", 12.9), ("qwen3_moe", 3.35), ("deepseek_v3", 37.6), ("qwen3", 8.19)]
)
def test_active_parameters_are_the_published_ones(name, billions):
    """Their makers round these to 12.9, 3.3, 37 and 8.2."""
    assert costs(preset(name), 8).active_parameters == pytest.approx(billions * 1e9, rel=0.005)


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_preset_scales_down_by_its_sizes_alone(name):
    assert plugformer.build(f"model={name}", *SMALL, "depth=6")(tokens(1, 5)).logits.isfinite().all()


FEW = "feedforward.experts=10"


@pytest.mark.parametrize(
    "overrides",
    [
        "qwen3_5 depth=4 attention.head_dim=8",
        f"qwen3_5_moe depth=4 attention.head_dim=8 {FEW}",  # it would fit qwen3_next too
        f"glm4_moe attention.head_dim=8 {FEW}",
        f"olmoe {FEW}",
        "olmo_hybrid depth=4 attention.head_dim=8",
        f"minimax_m2 attention.head_dim=8 {FEW}",
        "nemotron_h depth=8 attention.state_dim=8",
        "gemma4 depth=6 attention.head_dim=8 connections.per_layer_embedding.width=4",  # too shallow to share keys
        "granite",
        "nanochat",
    ],
)
def test_a_model_trained_from_a_preset_exports_as_its_family(overrides, tmp_path):
    (name, *changes), run = overrides.split(), tmp_path / "run"
    brief = ["task=copy", "task.examples=4", "train.length=8", "train.steps=1", "train.batch_size=2", "device=cpu"]
    plugformer.train(f"model={name}", "dim=32", "depth=2", "heads=4", *changes, *brief, f"out={run}", quiet=True)
    plugformer.export(ours := plugformer.load(run), tmp_path / "out")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out", experts_implementation="eager")
    assert theirs.config.model_type == MODEL_TYPES.get(name, name)
    ids = tokens(2, 9) % ours.vocab_size
    assert_close(ours(ids).logits, theirs(ids).logits, 1e-4)


@pytest.mark.parametrize("overrides", [f"kimi_linear depth=4 {FEW}", "nemotron_h depth=8 attention.state_dim=8"])
def test_a_tied_model_is_not_exported_as_a_family_that_transformers_never_ties(overrides, tmp_path):
    model = plugformer.build(*f"model={overrides}".split(), "dim=16", "heads=4", "vocab_size=50", "head.tied=true")
    with pytest.raises(plugformer.ConfigError, match="but:\n  head has tied=True, where the family has False\nSwap"):
        plugformer.export(model, tmp_path / "out")


def test_mamba2s_groups_follow_heads_until_they_are_given():
    def groups(*overrides):
        return preset("nemotron_h", "depth=1", *overrides).decoder.layers[0].attention.key_heads

    assert [groups(), groups("heads=32"), groups("heads=4"), groups("attention.groups=1")] == [8, 2, 1, 1]
    with pytest.raises(plugformer.ConfigError, match="group_size=16 does not divide heads=24"):
        groups("heads=24")


def test_parts_of_three_families_go_together(cli):
    mixed = ["model=gemma3", "feedforward=moe", "layers.every4.attention=gated_delta"]
    printed = cli("describe", *mixed).out
    assert "active parameters" in printed and "gated_delta" in printed
    small = ["dim=32", "depth=12", "attention.head_dim=8", "task=copy", "train.steps=2", "train.batch_size=4"]
    assert "val_loss" in cli("train", *mixed, *small, "out=run").out
