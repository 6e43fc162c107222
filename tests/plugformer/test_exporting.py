import json
from pathlib import Path

import pytest
import torch
import transformers

import plugformer
from support import assert_close, small, tokens
from support.peers import tiny

VIT = ("model=vit", "embedding.image_size=8", "embedding.patch_size=4", "max_length=5")


@pytest.mark.parametrize(
    ("overrides", "architecture"),
    [
        ([], "LlamaForCausalLM"),
        (["attention=mqa", "backend=reference", "dropout=0.1"], "LlamaForCausalLM"),
        (["attention=single_head", "head.tied=true"], "LlamaForCausalLM"),
        (["model=llama", "pattern=local", "pattern.window=3"], "MistralForCausalLM"),
        (["model=gpt2"], "GPT2LMHeadModel"),
        (["model=gpt_neox", "positional.width=6"], "GPTNeoXForCausalLM"),
        (["model=bert"], "BertForMaskedLM"),
        (["model=bert", "embedding.segments=0", "head=tagger"], "DistilBertForTokenClassification"),
        (["model=t5"], "T5ForConditionalGeneration"),
        (["model=t5", "activation=geglu", "head.tied=false", "head.scale=false"], "T5ForConditionalGeneration"),
        (["model=bart"], "BartForConditionalGeneration"),
        (["attention.qk_norm=true"], "Qwen3ForCausalLM"),
        (["positional=none", "layers.1.positional=rope"], "SmolLM3ForCausalLM"),
        (["layers.1.pattern=local", "layers.1.pattern.window=3"], "SmolLM3ForCausalLM"),
        (["feedforward=moe", "feedforward.balance=0.5", "head.z_loss=0.1"], "MixtralForCausalLM"),
        (["model=gemma3", "depth=6", "pattern.window=3", "attention.head_dim=6"], "Gemma3ForCausalLM"),
        (["model=deepseek_v3", "depth=4", "feedforward.experts=32", "feedforward.hidden=8"], "DeepseekV3ForCausalLM"),
        (["model=qwen3_next", "depth=4", "feedforward.experts=12", "feedforward.hidden=8"], "Qwen3NextForCausalLM"),
        (["attention.scale=0.5", "embedding.scale=true", "head.scale=true"], "GraniteForCausalLM"),
        (["model=mamba2", "attention.head_dim=6", "head.tied=false"], "NemotronHForCausalLM"),
        (["model=lfm2"], "Lfm2ForCausalLM"),  # at this depth it has no attention layer
        (["model=mamba2", "attention.kernel=recurrent"], "Mamba2ForCausalLM"),
        (["model=modernbert", "pattern.window=3"], "ModernBertForMaskedLM"),
    ],
)
def test_a_composition_built_here_exports_if_it_fits(overrides, architecture, tmp_path):
    model, ids = small(*overrides), tokens(2, 9)
    assert plugformer.export(model, tmp_path) == architecture
    theirs = getattr(transformers, architecture).from_pretrained(tmp_path, experts_implementation="eager")
    if model.reads_source:
        assert_close(model(ids[:, :4], source=ids).logits, theirs(ids, decoder_input_ids=ids[:, :4]).logits, 1e-4)
    else:
        assert_close(model(ids).logits, theirs(ids).logits, 1e-4)


def test_an_empty_folder_is_filled_though_nothing_can_be_renamed_onto_it(tmp_path, monkeypatch):
    def replace_as_on_windows(source, target):
        if Path(target).is_dir():
            raise PermissionError("Access is denied")
        return source.rename(target)

    monkeypatch.setattr(Path, "replace", replace_as_on_windows)
    plugformer.export(small(), tmp_path)
    assert (tmp_path / "model.safetensors").is_file()


def test_an_image_model_takes_its_preprocessing_along(tmp_path):
    model = small(*VIT, "embedding.mean=[0.1,0.2,0.3]", "embedding.resample=bicubic")
    plugformer.export(model, tmp_path)
    assert plugformer.load(tmp_path).embedding.image_format == model.embedding.image_format


@pytest.mark.parametrize(
    ("override", "named"),
    [
        ("positional=alibi", "positional=alibi"),
        ("positional.layout=interleaved", "layout=interleaved"),
        ("layers.1.positional.base=50", "positional"),
        ("layers.1.pattern=longformer", "layers.1 has pattern=longformer"),
        ("pattern=dilated", "pattern=dilated"),
        ("layers.1.norm.eps=0.1", "eps=0.1"),
        ("layers.1.activation=geglu", "activation=geglu"),
        ("layers.1.attention.scale=0.5", "scale=0.5"),
        ("attention=mla", "latent_norm"),
        ("attention=differential", "attention=differential"),
        ("modifiers.sinks=true", "modifiers"),
        ("head.cap=5", "cap=5"),
        ("block=post_norm", "block=post_norm"),
        ("embedding.segments=2", "embedding"),
        ("head.bias=true", "bias"),
        ("head=tagger", "head=tagger"),
    ],
)
def test_the_part_that_does_not_fit_is_named_and_nothing_is_written(override, named, tmp_path):
    with pytest.raises(plugformer.ConfigError, match=named):
        plugformer.export(small(override), tmp_path / "out")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("overrides", "named"),
    [
        ("model=gpt_neox positional=none layers.1.positional=rope", r"layers\.0 has positional=none"),
        ("model=gemma3 depth=7 layers.2.positional.base=1e6", r"layers\.2 has positional"),  # the global layers' base
        ("model=mamba2 attention.head_dim=6", r"(?s)NemotronHForCausalLM.*head has tied=True"),
        ("model=gpt_oss modifiers.sinks=false", "where the family has sinks"),
        ("feedforward=moe feedforward.bias_rate=0.1", "choice_bias"),
        ("feedforward=moe feedforward.routing=sigmoid", "sigmoid"),
        ("model=qwen3_next feedforward.experts=12 attention.negative_eigenvalues=true", "negative_eigenvalues"),
    ],
)
def test_a_composition_that_nearly_fits_is_refused(overrides, named, tmp_path):
    with pytest.raises(plugformer.ConfigError, match=named):
        plugformer.export(small(*overrides.split()), tmp_path / "out")


def test_a_folder_in_use_is_left_alone(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(plugformer.CheckpointError, match="not an empty folder"):
        plugformer.export(small(), tmp_path)


@pytest.mark.parametrize("name", ["char", "byte", "bpe"])
def test_our_tokenizers_are_exported(name, tmp_path):
    model, text = small("model=t5", "vocab_size=300"), "ёж sat, 😀 sat"
    model.tokenizer = tokenizer = plugformer.component("tokenizer", name)
    tokenizer.fit([text], [])
    tokenizer.reserve("eos")
    plugformer.export(model, tmp_path)
    theirs, ids = transformers.AutoTokenizer.from_pretrained(tmp_path), tokenizer.prepare(text).ids
    assert theirs(text)["input_ids"] == ids
    assert theirs.decode(ids, skip_special_tokens=True) == text


def test_the_command(cli, tmp_path):
    theirs = tiny("LlamaForCausalLM", tmp_path / "llama")
    assert "MistralForCausalLM" in cli("export", "pretrained=llama", "pattern=local", "out=a/b").out
    exported = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "a/b")
    assert torch.equal(exported.lm_head.weight, theirs.lm_head.weight)
    assert "norm=layer" in cli("export", "pretrained=llama", "norm=layer", "out=c", status=2).err
    assert "out=FOLDER" in cli("export", "pretrained=llama", status=2).err


def test_a_generation_setting_that_transformers_lacks_is_refused(tmp_path):
    small = "dim=16", "depth=1", "heads=2"
    with pytest.raises(plugformer.ConfigError, match=r"other text.*processors\.forced_tokens=false"):
        plugformer.export(plugformer.build(*small, "processors.forced_tokens.first=[3,4]"), tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("temperature", [0, 0.5])
def test_speculative_decoding_is_exported_as_what_it_equals(temperature, tmp_path):
    options = [f"decoding.temperature={temperature}", "decoding.top_k=5"] if temperature else []
    for name in ("speculative", "sample" if temperature else "greedy"):
        model = plugformer.build("dim=16", "depth=1", "heads=2", f"decoding={name}", *options)
        plugformer.export(model, tmp_path / name)
    first, second = (json.loads(path.read_text()) for path in tmp_path.glob("*/generation_config.json"))
    assert first == second
    assert (first.get("temperature"), first.get("top_k")) == ((0.5, 5) if temperature else (None, None))
