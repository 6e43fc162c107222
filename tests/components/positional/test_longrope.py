"""LongRoPE, against transformers, with an original length of 16."""

import json
from types import SimpleNamespace

import pytest
import torch
import transformers

import plugformer
from plugformer.harness import HarnessModel
from support import assert_close, small, tokens
from support.peers import byte_tokenizer, tiny

SHORT, LONG = [1.0, 1.3, 1.7, 2.2], [1.5, 4.0, 11.0, 30.0]
FACTORS = {"short_factor": SHORT, "long_factor": LONG}
TOP_LEVEL = {"original_max_position_embeddings": 16}
CONFIGS = {
    "Phi-3.5": ("Phi3", {"type": "longrope", **FACTORS}, TOP_LEVEL),
    "su": ("Phi3", {"type": "su", **FACTORS}, TOP_LEVEL),
    "yarn": ("Phi3", {"type": "yarn", **FACTORS}, TOP_LEVEL),
    "Phi-4-mini": (
        "Phi3",
        {"type": "longrope", "short_factor": SHORT[:3], "long_factor": LONG[:3]},
        {"partial_rotary_factor": 0.75, **TOP_LEVEL},
    ),
    "attention_factor": ("Phi3", {"type": "longrope", "attention_factor": 1.6, **FACTORS}, TOP_LEVEL),
    "factor": ("Llama", {"rope_type": "longrope", "factor": 9.0, **FACTORS, **TOP_LEVEL}, {}),
    "Llama": ("Llama", {"rope_type": "longrope", **FACTORS}, TOP_LEVEL),
}


def published(folder, family, scaling, others, **sizes):
    """A folder whose config is written as transformers 4 wrote them, and transformers' model from it."""
    tiny(f"{family}ForCausalLM", folder, sliding_window=None, **sizes)
    config = json.loads((folder / "config.json").read_text())
    del config["rope_parameters"]
    (folder / "config.json").write_text(json.dumps(config | {"rope_theta": 50.0, "rope_scaling": scaling, **others}))
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


@torch.no_grad()
@pytest.mark.parametrize("name", CONFIGS)
def test_the_logits_are_those_of_transformers_also_in_an_export(name, tmp_path):
    theirs = published(tmp_path / "model", *CONFIGS[name])
    for max_length, lengths in ((None, (9, 16)), (64, (17, 40))):
        ours = plugformer.load(tmp_path / "model", *([f"max_length={max_length}"] if max_length else []))
        plugformer.export(ours, folder := tmp_path / f"exported-{max_length}")
        exported = transformers.AutoModelForCausalLM.from_pretrained(folder)
        for length in lengths:
            x = tokens(2, length)
            assert_close(ours(x).logits, theirs(x).logits)
        for length in (9, *lengths):
            x = tokens(2, length)
            assert_close(exported(x).logits, ours(x).logits)
        if max_length is None:
            assert plugformer.load(folder).spec == ours.spec
            assert_close(exported(tokens(1, 40)).logits, theirs(tokens(1, 40)).logits)


def test_yarn_also_takes_the_original_length_from_the_top_level(tmp_path):
    theirs = published(tmp_path, "Llama", {"type": "yarn", "factor": 4.0}, TOP_LEVEL)
    assert_close(plugformer.load(tmp_path)(tokens(2, 20)).logits, theirs(tokens(2, 20)).logits)


def test_the_short_factors_refuse_a_longer_sequence(tmp_path, device):
    theirs, prompt = published(tmp_path, *CONFIGS["Phi-3.5"]), tokens(1, 10)
    model = plugformer.load(tmp_path, "eos=null").to(device)
    (result,) = model.generate(prompt)
    assert (
        result.tokens
        == theirs.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=7, eos_token_id=None)[
            0, 10:
        ].tolist()
    )
    with pytest.raises(plugformer.InputError, match=r"beyond the 16 .* max_length=17"):
        model(tokens(1, 17).to(device))
    with pytest.raises(plugformer.InputError, match=r"max_new_tokens=7 or fewer.* max_length=17"):
        model.generate(prompt, 8)


def test_the_long_factors_serve_at_every_length(tmp_path, device, caplog):
    theirs, prompt = published(tmp_path, *CONFIGS["Phi-3.5"]), tokens(1, 17)
    model = plugformer.load(tmp_path, "max_length=17", "eos=null").to(device)
    assert "the function changed, with max_length=17 (was 16)" in caplog.text
    expected = theirs.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=30, eos_token_id=None)
    assert model.generate(prompt, 30)[0].tokens == expected[0, 17:].tolist()
    assert_close(model(prompt[:, :5].to(device)).logits.cpu(), theirs(prompt).logits[:, :5], 1e-4)


def test_each_pair_of_channels_needs_a_factor():
    options = ("short_factors=[1,1,1,1]", "long_factors=[2,2]", "original_length=8", "extended_length=64")
    with pytest.raises(plugformer.ConfigError, match=r"long_factors has 2 numbers.* needs 4"):
        small("positional=longrope", *(f"positional.{option}" for option in options))


@torch.no_grad()
def test_the_harnesss_max_length_chooses_the_long_factors(tmp_path):
    theirs = published(tmp_path, *CONFIGS["Phi-3.5"], vocab_size=260)
    ids = torch.tensor([byte_tokenizer(tmp_path).encode("a long and winding road to x")])
    ((score, _),) = HarnessModel(str(tmp_path), max_length=64, device="cpu").loglikelihood(
        [SimpleNamespace(args=("a long and winding road to", " x"))]
    )
    expected = theirs(ids[:, :-1]).logits[0, -2:].log_softmax(-1).gather(1, ids[0, -2:, None]).sum()
    assert score == pytest.approx(expected.item(), rel=1e-5)
