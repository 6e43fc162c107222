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
from support import SMALL, tokens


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
    "olmo2": {"vocab_size": 100352, "rope_theta": 5e5, "rms_norm_eps": 1e-6},
    "olmo3": {
        "vocab_size": 100278,
        "rms_norm_eps": 1e-6,
        "rope_scaling": {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 8192},
    },
    "mixtral": {},
    "qwen3_moe": {"num_hidden_layers": 48, "head_dim": 128, "rope_theta": 1e6, "norm_topk_prob": True},
    "deepseek_v3": {},
    "gpt_oss": {"num_hidden_layers": 24, "num_local_experts": 32},
    "qwen3_next": {"rope_theta": 1e7},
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
MODEL_TYPES = {"gemma3": "gemma3_text", "xlm_roberta": "xlm-roberta"}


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


def test_parts_of_three_families_go_together(cli):
    mixed = ["model=gemma3", "feedforward=moe", "layers.every4.attention=gated_delta"]
    printed = cli("describe", *mixed).out
    assert "active parameters" in printed and "gated_delta" in printed
    small = ["dim=32", "depth=12", "attention.head_dim=8", "task=copy", "train.steps=2", "train.batch_size=4"]
    assert "val_loss" in cli("train", *mixed, *small, "out=run").out
