import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn.utils import prune

import plugformer
from support import small, tokens


@pytest.fixture
def saved(tmp_path):
    plugformer.save(small("head.tied=true"), tmp_path)
    return tmp_path


def edit(folder, change):
    description = json.loads((folder / "plugformer.json").read_text())
    change(description)
    (folder / "plugformer.json").write_text(json.dumps(description))


def test_a_checkpoint_is_versioned_json_and_safetensors(saved):
    assert sorted(path.name for path in saved.iterdir()) == ["model.safetensors", "plugformer.json"]
    assert json.loads((saved / "plugformer.json").read_text())["format"] == 2
    assert load_file(saved / "model.safetensors").keys() == small("head.tied=true").state_dict().keys()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_outputs_type_and_settings_survive(dtype, tmp_path):
    model = small("layers.1.pattern=local", "decoding=beam", "processors.min_length.tokens=2").to(dtype)
    model.eos = (3, 4)
    plugformer.save(model, tmp_path)
    loaded = plugformer.load(tmp_path)
    assert not loaded.training and loaded.eos == (3, 4)
    assert torch.equal(loaded(tokens(2, 9)).logits, model(tokens(2, 9)).logits)
    assert loaded.generate([[5]], 4) == model.generate([[5]], 4)


def test_a_loaded_model_does_not_depend_on_its_file(saved):
    loaded = plugformer.load(saved)
    expected, size = loaded(tokens(1, 5)).logits, (saved / "model.safetensors").stat().st_size
    with (saved / "model.safetensors").open("r+b") as file:
        file.write(bytes(size))
    assert torch.equal(loaded(tokens(1, 5)).logits, expected)


def test_the_tokenizer_and_its_special_tokens_survive(tmp_path):
    model = small()
    model.tokenizer = plugformer.component("tokenizer", "char")
    model.tokenizer.fit(["ёж ${x}"], [])
    model.tokenizer.reserve("eos")
    plugformer.save(model, tmp_path)
    assert plugformer.load(tmp_path).tokenizer.prepare("${ж}") == model.tokenizer.prepare("${ж}")


def test_stored_text_is_never_interpolated_or_imported(tmp_path, monkeypatch):
    monkeypatch.setenv("SECRET", "leaked")
    plugformer.save(small("head=classifier"), tmp_path)
    edit(tmp_path, lambda stored: stored["model"]["head"].update(labels=["${oc.env:SECRET}", "${dim}"]))
    assert plugformer.load(tmp_path, "dropout=0.1").head.labels == ("${oc.env:SECRET}", "${dim}")
    edit(tmp_path, lambda stored: stored["model"]["head"].update(_target_="builtins.dict"))
    with pytest.raises(plugformer.PlugformerError, match="_target_"):
        plugformer.load(tmp_path)


def test_pickled_weights_are_not_read(saved):
    torch.save(small("head.tied=true").state_dict(), saved / "model.safetensors")
    with pytest.raises(plugformer.CheckpointError, match="damaged"):
        plugformer.load(saved)


@pytest.mark.parametrize("name", ["model.safetensors", "plugformer.json"])
@pytest.mark.parametrize("share", [0, 0.01, 0.9])
def test_a_truncated_file_is_named(saved, name, share):
    contents = (saved / name).read_bytes()
    (saved / name).write_bytes(contents[: int(len(contents) * share)])
    with pytest.raises(plugformer.CheckpointError, match=f"{name} is .*damaged"):
        plugformer.load(saved)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.pop("decoder.final_norm.weight"), "final_norm.weight is missing"),
        (lambda tensors: tensors.update(extra=torch.ones(1)), "extra has no place"),
        (lambda tensors: tensors.update({"decoder.final_norm.weight": torch.ones(3)}), r"is \[3\] and not \[32\]"),
    ],
)
def test_wrong_tensors_are_named_even_under_a_swap(saved, change, message):
    change(tensors := {name: tensor.clone() for name, tensor in load_file(saved / "model.safetensors").items()})
    save_file(tensors, saved / "model.safetensors")
    for overrides in ([], ["norm=layer"]):
        with pytest.raises(plugformer.CheckpointError, match=message):
            plugformer.load(saved, *overrides)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda stored: stored.update(format=3), "format 3"),
        (lambda stored: stored.pop("model"), "damaged"),
        (lambda stored: stored.update(tokenizer={"name": "bpe"}, tokenizer_state={}), "damaged"),
    ],
)
def test_a_bad_description_is_refused(saved, change, message):
    edit(saved, change)
    with pytest.raises(plugformer.CheckpointError, match=message):
        plugformer.load(saved)


def test_another_library_s_weights_are_not_overwritten(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "model.safetensors").write_text("theirs")
    with pytest.raises(plugformer.CheckpointError, match="would be lost"):
        plugformer.save(small(), tmp_path)
    assert (tmp_path / "model.safetensors").read_text() == "theirs"


def _tie(model):
    model.decoder.layers[1].attention.query.weight = model.decoder.layers[0].attention.query.weight


CHANGES = {
    "pruned": lambda model: prune.l1_unstructured(model.head.output, "weight", 0.5),
    "tied to another": _tie,
    r"is \[60, 32\]": lambda model: setattr(model.embedding, "tokens", plugformer.Table(60, 32)),
    "eps is 1e-06": lambda model: setattr(model.decoder.final_norm, "eps", 1e-6),
    "such as a hook": lambda model: model.decoder.layers[0].register_forward_hook(lambda m, x, out: out + 0.01),
    "layers.1 was changed": lambda model: model.decoder.layers.pop(1),
}


@pytest.mark.parametrize("cause", CHANGES)
def test_a_model_that_would_load_as_another_replaces_nothing(cause, tmp_path):
    model = small()
    plugformer.save(model, tmp_path / "saved")
    before = {path: path.read_bytes() for path in (tmp_path / "saved").iterdir()}
    CHANGES[cause](model)
    with pytest.raises(plugformer.CheckpointError, match=cause):
        plugformer.save(model, tmp_path / "saved")
    with pytest.raises(plugformer.PlugformerError):
        plugformer.export(model, tmp_path / "exported")
    assert {path: path.read_bytes() for path in (tmp_path / "saved").iterdir()} == before


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_proof_leaves_the_model_and_the_generator_as_they_were(dtype, tmp_path):
    model = small("dropout=0.5").to(dtype).train()
    model.head.register_forward_hook(lambda *_: None)
    model.decoder.layers[0].requires_grad_(False)
    before = torch.get_rng_state(), [(id(p), p.requires_grad, p.dtype) for p in model.parameters()]
    with pytest.warns(plugformer.PluginWarning, match="hook on head is not saved"):
        plugformer.save(model, tmp_path)
    assert torch.equal(torch.get_rng_state(), before[0]) and all(module.training for module in model.modules())
    assert [(id(p), p.requires_grad, p.dtype) for p in model.parameters()] == before[1]


def test_weights_that_share_memory_are_saved(tmp_path):
    model = small()
    model.head.output.weight.data = model.embedding.tokens.weight.data
    plugformer.save(model, tmp_path)
    assert torch.equal(plugformer.load(tmp_path).head.output.weight, model.embedding.tokens.weight)


def test_a_checkpoint_generates_as_the_model_was_set_to(tmp_path):
    model = small("decoding=sample").eval()
    model.decoding.temperature, model.processors = 0.2, [plugformer.component("processor", "no_repeat_ngram", size=1)]
    plugformer.save(model, tmp_path)
    loaded = plugformer.load(tmp_path)
    assert (loaded.decoding.temperature, loaded.processors[0].size) == (0.2, 1)
    assert loaded.generate([[1, 2]], 8, seed=0) == model.generate([[1, 2]], 8, seed=0)
    plugformer.export(model, tmp_path / "export")
    exported = json.loads((tmp_path / "export/generation_config.json").read_text())
    assert (exported["temperature"], exported["no_repeat_ngram_size"]) == (0.2, 1)
    model.processors *= 2  # overrides turn each on once
    with pytest.raises(plugformer.CheckpointError, match="would generate other text"):
        plugformer.save(model, tmp_path)
    model.processors, model.decoding = [], plugformer.component("decoding", "speculative", temperature=0.5)
    with pytest.raises(plugformer.CheckpointError, match="would generate other text"):
        plugformer.save(model, tmp_path)
