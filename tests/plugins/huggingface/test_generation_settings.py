"""Whatever generation_config.json holds, it stands in the way only of the decoder that would use it."""

import json
import shutil

import pytest
import torch
import transformers

import plugformer
from plugformer import component
from support.peers import byte_tokenizer, tiny

DECODERS = {
    "greedy": [component("decoding", "greedy"), component("decoding", "speculative")],
    "sample": [component("decoding", "sample"), component("decoding", "speculative", temperature=1.0)],
    "beam": [component("decoding", "beam")],
}
EVERY = " ".join(DECODERS)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    tiny("LlamaForCausalLM", folder)
    return folder


def publish(folder, settings):
    (folder / "generation_config.json").write_text(json.dumps(settings))
    return folder


def exported_settings(model, folder):
    plugformer.export(model, folder)
    return json.loads((folder / "generation_config.json").read_text())


@pytest.mark.parametrize(
    ("settings", "refused"),
    [
        ({"min_p": 0.15, "do_sample": True}, ""),
        ({"typical_p": 1.0, "num_beam_groups": 1, "diversity_penalty": 0.5, "bad_words_ids": []}, ""),
        ({"penalty_alpha": 0.6, "top_k": 1}, ""),
        ({"temperature": 0, "do_sample": False}, ""),
        ({"typical_p": 0.9, "do_sample": True}, "sample"),
        ({"epsilon_cutoff": 3e-4, "eta_cutoff": 3e-4, "top_h": 0.4}, "sample"),
        ({"num_beams": 3, "do_sample": True}, "sample"),
        ({"temperature": -1, "top_p": 2, "do_sample": True}, "sample"),
        ({"eos_token_id": "<|end|>"}, EVERY),
        ({"penalty_alpha": 0.6, "top_k": 4}, "greedy"),
        ({"dola_layers": "high"}, "greedy sample"),
        ({"num_beam_groups": 2, "num_beams": 4, "diversity_penalty": 1.0}, "beam"),
        ({"renormalize_logits": True}, "beam"),
        ({"bad_words_ids": [[token] for token in range(999)]}, EVERY),
        ({"forced_bos_token_id": 3}, EVERY),
        ({"repetition_penalty": 0}, EVERY),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else value,
)
def test_only_the_decoders_that_would_use_a_setting_are_refused(settings, refused, plain, tmp_path):
    model = plugformer.load(publish(shutil.copytree(plain, tmp_path / "model"), settings))
    for strategy, decoders in DECODERS.items():
        for decoding in decoders:
            if strategy in refused:
                with pytest.raises(plugformer.ConfigError, match=rf"{next(iter(settings))}=.*settings=false") as error:
                    model.generate([[5]], 2, decoding=decoding)
                assert len(str(error.value)) < 400
            else:
                assert len(model.generate([[5]], 2, decoding=decoding)[0].tokens) == 2
    if refused:
        assert exported_settings(model, tmp_path / "exported").items() >= settings.items()


@pytest.mark.parametrize(
    ("settings", "decoding"), [({"temperature": 0.0}, "greedy"), ({"top_p": 0}, "greedy"), ({"top_k": -1}, "sample")]
)
def test_values_in_a_servers_spelling_are_read_as_meant(settings, decoding, plain, tmp_path):
    folder = publish(shutil.copytree(plain, tmp_path / "model"), {"do_sample": True, "max_new_tokens": 3.0} | settings)
    model = plugformer.load(folder)
    assert (model.spec.decoding.name, model.spec.decoding.options.get("top_k")) == (decoding, None)
    assert len(model.generate([[5]], eos=[])[0].tokens) == 3


def test_a_setting_outlasts_fine_tuning_until_it_is_turned_off(cli, tmp_path):
    tiny("LlamaForCausalLM", tmp_path / "model", vocab_size=260)
    byte_tokenizer(publish(tmp_path / "model", {"do_sample": True, "num_beams": 2, "typical_p": 0.9}))
    (tmp_path / "text.txt").write_text(" ".join(map(str, range(300))))
    data = ("data=text", "data.path=text.txt", "train.length=8", "train.batch_size=2")
    cli("train", "pretrained=model", *data, "train.steps=1", "out=tuned")
    generate = ("generate", "pretrained=tuned", "max_new_tokens=3", "--prompt", "a")
    message = " ".join(cli(*generate, status=2).err.split())
    assert "typical_p=0.9" in message
    assert "decoding=greedy or decoding=beam" in message
    cli(*generate, "decoding=greedy")
    cli(*generate, "processors.unsupported_settings=false")
    greedy = exported_settings(plugformer.load("tuned", "decoding=greedy"), tmp_path / "exported")
    assert greedy["typical_p"] == 0.9
    assert greedy.keys().isdisjoint({"do_sample", "num_beams"})


def test_a_task_whose_metrics_would_use_a_setting_is_refused_before_it_trains(cli, tmp_path):
    tiny("T5ForConditionalGeneration", tmp_path / "model")
    publish(tmp_path / "model", {"suppress_tokens": [7]})
    assert "suppress_tokens" in cli("train", "pretrained=model", "task=reverse", "out=tuned", status=2).err
    assert not (tmp_path / "tuned").exists()


@pytest.mark.parametrize("decoding", ["sample", "speculative"])
def test_min_p_cuts_where_transformers_does(decoding, tmp_path):
    settings = {"temperature": 2.0, "top_k": 30, "top_p": 0.9, "min_p": 0.15}
    theirs = tiny("LlamaForCausalLM", tmp_path / "model")
    model = plugformer.load(publish(tmp_path / "model", settings | {"do_sample": True}))
    assert model.spec.decoding.options == settings
    if decoding == "speculative":
        model = plugformer.load(
            tmp_path / "model", "decoding=speculative", *(f"decoding.{k}={v}" for k, v in settings.items())
        )
    (drawn,) = theirs.generate(
        torch.tensor([[5]]),
        transformers.GenerationConfig(do_sample=True, max_new_tokens=1, return_dict_in_generate=True, **settings),
        output_scores=True,
    ).scores
    allowed = set(drawn[0].isfinite().nonzero().flatten().tolist())
    assert {result.tokens[0] for result in model.generate([[5]] * 1000, 1, seed=0)} == allowed
    assert exported_settings(model, tmp_path / "exported").items() >= settings.items()


def test_a_plugin_may_have_the_same_names(registry, plain, tmp_path):
    class Seven(plugformer.Processor):
        def __call__(self, logits, session):
            return logits + 99 * (torch.arange(50) == 7)

    for name in ("min_p", "unsupported_settings"):
        plugformer.register("processor", name, Seven)
    folder = publish(
        shutil.copytree(plain, tmp_path / "model"), {"do_sample": True, "min_p": 0.1, "dola_layers": "low"}
    )
    model = plugformer.load(folder, "processors.min_p=true")
    assert model.generate([[5]], 2, decoding=DECODERS["beam"][0])[0].tokens == [7, 7]
    with pytest.raises(plugformer.ConfigError, match="dola_layers"):
        model.generate([[5]], 2)
