"""The language model of a checkpoint that has a tower, against transformers' whole model on text."""

import copy
import json
import re
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import plugformer
from plugformer.plugins.huggingface.multimodal import TEXT_TYPES, TOWERS
from support import assert_close
from support.peers import CONFIGS, both, byte_tokenizer, edit, inputs, perturbed, rewrite, tiny

TOWER = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
TOWER |= {"image_size": 4, "patch_size": 2}


def text_settings(model_type):
    family = TEXT_TYPES.get(model_type, {}).get("model_type", model_type)
    settings = copy.deepcopy(CONFIGS[family])
    if family in (model_type, "granite", "gemma4_text"):
        return settings | {"model_type": model_type}
    sections = {"qwen2": [2, 1, 1], "glm4_moe": [1, 1, 1]}.get(family, [2, 2, 2])
    return settings | {"rope_parameters": {"rope_type": "default", "rope_theta": 50.0, "mrope_section": sections}}


def wrapper(model_type, folder, text=None, **settings):
    """Saves a wrapper whose tower has one NaN for each tensor, so that it needs no sizes of its own, and returns it."""
    kind = transformers.CONFIG_MAPPING[model_type]
    usual = kind()
    names = [name for name in kind.sub_configs if name != "text_config"]
    towers = {name: getattr(usual, name).to_dict() for name in names if getattr(usual, name) is not None}
    for tower in towers.values():
        tower |= {key: 1 for key in ("num_hidden_layers", "depth", "encoder_layers") if key in tower}
    if model_type == "granite_docling":
        towers["vision_config"]["out_hidden_size"] = 32
    if model_type == "granite4_vision":
        settings |= {"deepstack_layer_map": [], "spatial_target_layers": [], "downsample_rate": "1/2"}
    config = kind(**towers, text_config=text_settings(usual.text_config.model_type) | (text or {}), **settings)
    with torch.device("meta"):
        model = getattr(transformers, kind.__name__.removesuffix("Config") + "ForConditionalGeneration")(config)
    for module in model.modules():
        for name, _ in [*module.named_parameters(recurse=False)]:
            setattr(module, name, torch.nn.Parameter(torch.tensor([torch.nan])))
        for name, _ in [*module.named_buffers(recurse=False)]:
            setattr(module, name, torch.tensor([torch.nan]))
    name = "text_model" if hasattr(model.model, "text_model") else "language_model"
    language = type(getattr(model.model, name))._from_config(config.text_config, experts_implementation="eager")
    setattr(model.model, name, perturbed(language))
    model.lm_head = torch.nn.Linear(32, config.text_config.vocab_size, bias=False)
    model.tie_weights()
    model.eval().save_pretrained(folder, save_original_format=model_type != "kimi_k25")  # that reshapes its tower
    return model


def whole(stem, family, folder, head="ForConditionalGeneration", text=None, **settings):
    """One with a real tower, which transformers can load again."""
    cls = getattr(transformers, stem + head)
    text = text_settings(family) | (text or {})
    model = perturbed(cls(cls.config_class(text_config=text, vision_config=dict(TOWER), **settings)))
    model.save_pretrained(folder)
    return model


def assert_same(ours, theirs):
    given = inputs(theirs.config.get_text_config())
    del given["position_ids"]  # M-RoPE is left to work out its own
    assert_close(*both(ours, theirs, given), 1e-4)


@pytest.mark.parametrize("model_type", [name for name in TOWERS if name != "nemotron_h_omni"])
def test_each_wrapper_gives_transformers_logits_on_text(model_type, tmp_path, caplog):
    theirs = wrapper(model_type, tmp_path)
    assert_same(plugformer.load(tmp_path), theirs)
    named = {name.replace("encoder", "audio") for name in theirs.config.sub_configs}
    tower = " and ".join(kind for kind in ("vision", "audio") if f"{kind}_config" in named)
    assert caplog.text.count(f"its {tower} tower is left out") == 1


def test_nemotrons_wrapper_holds_a_whole_language_model(tmp_path):
    """It passes text to that model as it is, and was published with the config as llm_config."""
    theirs = tiny("NemotronHForCausalLM", tmp_path)
    text = json.loads((tmp_path / "config.json").read_text())
    outer = {"model_type": "nemotron_h_omni", "architectures": ["NemotronH_Omni_Reasoning_V3"], "llm_config": text}
    (tmp_path / "config.json").write_text(json.dumps(outer))
    rewrite(tmp_path, lambda stored: {f"language_model.{name}": tensor for name, tensor in stored.items()})
    assert_same(plugformer.load(tmp_path), theirs)


@pytest.mark.parametrize("model_type", ["llava", "llava_next"])
def test_only_some_wrappers_scale_granites_logits(model_type, tmp_path):
    theirs = wrapper(model_type, tmp_path, text_settings("granite"))
    assert_same(plugformer.load(tmp_path), theirs)


def test_the_docs_list_these_wrappers():
    page = (Path(__file__).parents[3] / "docs/families.md").read_text()
    rows = "".join(re.findall(r"^\| (?:vision|audio).*", page, re.MULTILINE))
    assert set(re.findall(r"`(\w+)`", rows)) == set(TOWERS)


@pytest.mark.parametrize("model_type", ["gemma3", "qwen2_5_vl", "qwen3_vl_moe"])
def test_the_names_of_version_5_load_and_the_export_is_a_text_model(model_type, tmp_path):
    theirs = wrapper(model_type, tmp_path / "theirs")
    theirs.save_pretrained(tmp_path / "theirs", save_original_format=False)
    assert "model.language_model.norm.weight" in load_file(tmp_path / "theirs/model.safetensors")
    assert_same(ours := plugformer.load(tmp_path / "theirs"), theirs)
    plugformer.export(ours, tmp_path / "export")
    exported, report = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "export", output_loading_info=True)
    assert not any(report.values()) and not exported.config.sub_configs
    assert_same(ours, exported)


@pytest.mark.parametrize("hidden", [12, 16, 32])  # the last two make a matrix square
def test_experts_as_qwen3_vl_published_them(hidden, tmp_path):
    theirs = wrapper("qwen3_vl_moe", tmp_path, {"moe_intermediate_size": hidden})
    assert_same(plugformer.load(tmp_path), theirs)
    experts = {name: t.mT.contiguous() for name, t in theirs.state_dict().items() if ".experts." in name}
    rewrite(tmp_path, lambda stored: stored | experts)
    assert_same(plugformer.load(tmp_path), theirs)


def test_qwen2_vl_with_its_text_settings_at_the_top(tmp_path):
    theirs = wrapper("qwen2_vl", tmp_path, tie_word_embeddings=True)
    rope = {"rope_theta": 50.0, "rope_scaling": {"type": "mrope", "mrope_section": [2, 1, 1]}}
    flat = {"model_type": "qwen2_vl", "tie_word_embeddings": True, "sliding_window": 4, **CONFIGS["qwen2"], **rope}
    (tmp_path / "config.json").write_text(json.dumps(flat))
    assert_same(plugformer.load(tmp_path), theirs)


def test_a_sparse_text_config_and_the_ids_at_the_top(tmp_path):
    sparse = {"model_type": "gemma3_text", "vocab_size": 50, "hidden_size": 16, "intermediate_size": 8}
    sparse |= {"num_hidden_layers": 6, "sliding_window": 3, "rope_scaling": {"rope_type": "linear", "factor": 8.0}}
    config = {"text_config": sparse, "vision_config": TOWER, "mm_tokens_per_image": 4, "eos_token_id": [1, 7]}
    model = transformers.Gemma3ForConditionalGeneration(transformers.Gemma3Config(**copy.deepcopy(config)))
    perturbed(model).save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(config | {"model_type": "gemma3"}))
    edit(tmp_path / "generation_config.json", eos_token_id=[1, 9], do_sample=True, top_k=7)
    assert_same(ours := plugformer.load(tmp_path), type(model).from_pretrained(tmp_path))
    assert (list(ours.eos), ours.spec.decoding.options["top_k"]) == ([1, 9], 7)
    (tmp_path / "generation_config.json").unlink()
    ours = plugformer.load(tmp_path)
    assert (list(ours.eos), ours.start_token, ours.spec.head.options["tied"]) == ([1, 7], 2, True)


@pytest.mark.parametrize("tied", [False, True])
def test_where_the_two_configs_disagree_on_tying_the_tensors_decide(tied, tmp_path):
    """Mistral 3 ties by default, and its text_config does not."""
    theirs = whole("Mistral3", "mistral", tmp_path, tie_word_embeddings=tied)
    config = json.loads((tmp_path / "config.json").read_text())
    del config["tie_word_embeddings"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_same(ours := plugformer.load(tmp_path), type(theirs).from_pretrained(tmp_path))
    assert ours.spec.head.options["tied"] == tied


@pytest.mark.parametrize("head", ["ForSequenceClassification", "Model"])
def test_other_heads(head, tmp_path):
    theirs = whole("Gemma3", "gemma3_text", tmp_path, head, mm_tokens_per_image=4, id2label=dict(enumerate("abc")))
    assert_same(ours := plugformer.load(tmp_path), theirs)
    assert list(ours.head.labels or ()) == ([] if head == "Model" else list("abc"))


def test_a_shard_of_the_tower_alone_is_not_needed_and_a_stray_text_tensor_is_refused(tmp_path):
    theirs = wrapper("llava", tmp_path)
    stored = load_file(tmp_path / "model.safetensors")
    text = {name: tensor.clone() for name, tensor in stored.items() if name.startswith("language_model.")}
    save_file(text, tmp_path / "text.safetensors")
    files = {name: "text.safetensors" if name in text else "tower.safetensors" for name in stored}
    edit(tmp_path / "model.safetensors.index.json", weight_map=files)
    (tmp_path / "model.safetensors").unlink()
    assert_same(plugformer.load(tmp_path), theirs)
    save_file(text | {"language_model.model.layers.0.cross_attn_gate": torch.ones(1)}, tmp_path / "text.safetensors")
    with pytest.raises(plugformer.CheckpointError, match=r"left over: language_model\.model\.layers\.0\.cross_attn"):
        plugformer.load(tmp_path)


def test_a_processors_template_that_takes_only_parts_keeps_the_text(tmp_path):
    wrapper("llava", tmp_path / "theirs", {"vocab_size": 260})
    byte_tokenizer(tmp_path / "theirs")
    (tmp_path / "theirs/chat_template.jinja").unlink()
    turn = "{{ m.role }}:{% for part in m.content | selectattr('type', 'eq', 'text') %}{{ part.text }}{% endfor %};"
    edit(tmp_path / "theirs/chat_template.json", chat_template="{% for m in messages %}" + turn + "{% endfor %}")
    plugformer.export(ours := plugformer.load(tmp_path / "theirs"), tmp_path / "export")
    messages = [{"role": "user", "content": "Hello"}]
    assert ours.tokenizer.decode(ours.tokenizer.chat(messages)) == "user:Hello;"
    exported = transformers.AutoTokenizer.from_pretrained(tmp_path / "export")
    assert exported.apply_chat_template(messages, tokenize=False) == "user:Hello;"


@pytest.mark.parametrize(
    ("model_type", "family", "reason"),
    [
        ("paligemma", "gemma2", "both directions"),
        ("mllama", "mllama_text_model", "cross-attention"),
        ("unheard_of", "llama", "not known to compute the same"),
        ("llava", "phi", "'phi', which is not supported"),
        ("llava", "bert", "'bert', which is not supported"),
    ],
)
def test_other_wrappers_are_refused_from_the_config_alone(model_type, family, reason, tmp_path):
    edit(tmp_path / "config.json", model_type=model_type, text_config={"model_type": family})
    with pytest.raises(plugformer.CheckpointError, match=reason):
        plugformer.load(tmp_path)
