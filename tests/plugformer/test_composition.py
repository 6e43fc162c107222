import json
import random
import subprocess
import sys
from dataclasses import FrozenInstanceError

import pytest
import torch

import plugformer
from plugformer.blueprint import plan_model
from plugformer.composition.config import configure
from plugformer.composition.resolve import resolve
from plugformer.registry.discovery import installed
from support import SMALL


def spec(line, *folders):
    return plan_model(configure(line.split(), folders), None).spec


def names(line, slot, stack=-1):
    return [getattr(layer, slot) and getattr(layer, slot).name for layer in spec(line).stacks[stack].layers]


def first(line, slot, *folders):
    return getattr(spec(line, *folders).stacks[-1].layers[0], slot).options


def test_index_beats_every_beats_stack_beats_model_in_any_order():
    overrides = ["architecture=encoder_decoder", "depth=4", "activation=relu", "decoder.activation=gelu"]
    overrides += ["decoder.layers.every2.activation=silu", "decoder.layers.3.activation=geglu", "encoder.depth=1"]
    assert names(" ".join(overrides), "activation") == ["gelu", "silu", "gelu", "geglu"]
    assert names(" ".join(overrides), "activation", 0) == ["relu"]
    overrides += ["encoder.norm.eps=1e-3", "encoder.norm=layer", "positional.base=50", "positional=rope"]
    specs = {spec(" ".join(random.Random(seed).sample(overrides, len(overrides)))) for seed in range(5)}
    assert [s.stacks[0].own.norm.to_data() for s in specs] == [{"name": "layer", "eps": 1e-3, "bias": True}]


def test_every4_is_layers_3_7_and_11():
    patterns = names("depth=12 pattern=local pattern.window=256 layers.every4.pattern=full", "pattern")
    assert [index for index, name in enumerate(patterns) if name == "full"] == [3, 7, 11]


def test_an_overlay_beats_a_more_specific_base():
    base = {"layers": {"1": {"norm": "layer"}}}
    assert {layer.norm.name for layer in resolve(base, [{"norm": "rms"}], installed()).stacks[0].layers} == {"rms"}


def test_a_swap_keeps_shared_options_and_drops_the_rest():
    before, after = spec("model=t5").to_data(), spec("model=t5 attention=mqa").to_data()
    assert after == {**before, "attention": {**before["attention"], "name": "mqa"}}
    assert first("model=t5 norm=layer", "norm")["eps"] == 1e-6
    assert first("model=gpt_neox positional=alibi", "positional") == {}
    assert first("model=gpt_neox positional=rope", "positional")["fraction"] == 0.25
    assert first("model=mistral pattern=dilated", "pattern")["window"] == 256


def test_an_option_reaches_the_layers_whose_component_has_it():
    layers = spec("depth=2 pattern.window=8 layers.1.pattern=local").stacks[0].layers
    assert [layer.pattern.to_data() for layer in layers] == [{"name": "full"}, {"name": "local", "window": 8}]


def test_an_option_replaces_another_way_of_saying_it():
    base = {"feedforward": {"hidden": 100}}
    options = resolve(base, [{"feedforward": {"ratio": 2}}], installed()).stacks[0].own.feedforward.options
    assert (options["ratio"], options["hidden"]) == (2, None)


def test_what_a_mixer_ignores_is_left_out_of_its_layer():
    line = "depth=2 pattern=local layers.0.attention=lstm"
    assert (names(line, "pattern"), names(line, "positional")) == ([None, "local"], [None, "rope"])
    assert names("model=mistral depth=1 attention=lstm", "pattern") == [None]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("dimm=3", "dimm=3: there is no such key. Did you mean 'dim'?"),
        ("decoder.nrom=rms", "Did you mean 'norm'?"),
        ("norm=rsm", "norm=rsm: no norm has that name. Did you mean 'rms'?"),
        ("norm=RMS", "Did you mean 'rms'?"),
        ("model=lama", "Did you mean 'llama'?"),
        ("dim=big", "dim='big' is not valid: expected int >= 1"),
        ("dim=0", "expected int >= 1"),
        ("dim.x=1", "takes one value"),
        ("depth=1000000", "<= 10000"),
        ("dim", "Write KEY=VALUE"),
        ("dim=[1", "Cannot read the override"),
        ("~norm", "nothing to delete"),
        ("dim=${nowhere}", "nowhere"),
        ("norm=layer,rms", "Add -m"),
        ("model=t5,bert", "Add -m"),
        ("norm=null", "expected str"),
        ("decoder=3", "holds keys of its own"),
        ("decoder.dim=8", "belongs to the whole model"),
        ("layers.0.depth=8", "belongs to a whole stack"),
        ("layers.first.norm=rms", "by an index from 0"),
        ("layers.every2.norm=layer layers.every4.norm=rms", "tie at decoder layer 3"),
        ("feedforward.ratio=2 feedforward.hidden=9", "set the same thing"),
        ("pattern.window=8", "pattern 'full' has no option 'window'"),
        ("model=llama positional=alibi positional.base=5", "has no option 'base'"),
        ("attention=lstm pattern=local pattern.window=8", "would do nothing: attention=lstm uses no pattern"),
        ("model=mistral attention=lstm pattern.window=8", "pattern.window=8 would do nothing"),
        ("attention=rnn positional=rope", "uses no positional rotation"),
        ("attention=lstm attention.dropout=0.1", "has no option 'dropout'"),
        ("architecture=encoder_decoder cross_attention=lstm", "cannot read a source"),
        ("cross_attention=mqa", "would do nothing"),
        ("model=t5 encoder.cross_attention=mqa", "would do nothing"),
        ("model=bert decoding=beam", "architecture=encoder_only cannot generate"),
        ("encoder.depth=2", "architecture=decoder_only has no encoder"),
        ("layers.4.norm=layer", "with depth=4, the layers are 0 to 3"),
        ("layers.every5.norm=layer", "would do nothing"),
        ("layers.1.positional=learned", "cannot be set for one layer"),
        ("positional=learned layers.1.positional=none", "would do nothing"),
        ("processors.repetition=true", "Did you mean 'repetition_penalty'?"),
        ("train.steps=5", "train would do nothing in build"),
    ],
)
def test_refusals(line, message):
    with pytest.raises(plugformer.ConfigError) as refusal:
        plugformer.build(*line.split())
    assert message in str(refusal.value)


@pytest.mark.parametrize(
    "line",
    [
        "",
        "model=bert",
        "model=t5 encoder.norm=layer decoder.depth=2 decoder.layers.1.activation=swiglu encoder.layers.0.heads=2",
        "model=mistral depth=4 layers.every2.attention=lstm layers.0.pattern=full eos=[1,2]",
        "positional=learned layers.1.positional=rope processors.min_length.tokens=2 decoding=beam",
    ],
)
def test_a_spec_is_frozen_and_survives_json(line):
    original = spec(line)
    assert resolve(json.loads(json.dumps(original.to_data())), [], installed()) == original
    with pytest.raises(FrozenInstanceError):
        original.dim = 1


def test_a_stored_processor_can_be_changed_or_turned_off():
    base = spec("processors.min_length.tokens=2 processors.no_repeat_ngram=true").to_data()
    changed = resolve(base, [{"processors": {"min_length": None, "no_repeat_ngram": {"size": 5}}}], installed())
    assert changed.to_data()["processors"] == {"no_repeat_ngram": {"size": 5}}


def test_interpolation():
    assert (
        spec("model=llama heads=8 depth=${heads} max_length=${dim}").to_data().items()
        >= {"depth": 8, "max_length": 4096}.items()
    )


@pytest.mark.parametrize(
    "change", ["depth=3", "attention=gqa", "positional=learned", "norm=layer", "activation=geglu", "block=post_norm"]
)
def test_arms_share_the_weights_that_they_have_in_common(change):
    one, other, reseeded = (plugformer.build(*SMALL, text).state_dict() for text in ("seed=0", change, "seed=1"))
    common = [name for name in one if name in other and one[name].shape == other[name].shape]
    assert len(common) > len(one) / 2
    assert all(torch.equal(one[name], other[name]) for name in common)
    assert not torch.equal(one["head.output.weight"], reseeded["head.output.weight"])
    assert not torch.equal(*(one[f"decoder.layers.{i}.attention.query.weight"] for i in (0, 1)))


def test_a_plugins_own_random_weights_follow_the_seed_and_leave_the_callers_generator_alone(registry):
    class Noisy(torch.nn.Module):
        def __init__(self, dim):
            super().__init__()
            self.gain = torch.nn.Parameter(torch.randn(dim))

    plugformer.register("norm", "noisy", Noisy)
    state = torch.get_rng_state()
    gains = [
        plugformer.build(*SMALL, "norm=noisy", text).decoder.final_norm.gain for text in ("seed=0", "depth=1", "seed=1")
    ]
    assert torch.equal(gains[0], gains[1])
    assert not torch.equal(gains[0], gains[2])
    assert torch.equal(state, torch.get_rng_state())


@pytest.fixture
def folder(tmp_path):
    files = {
        "experiment/inline": "# @package _global_\nnorm: layer\npositional: {name: rope, base: 5e5}\ndim: 64",
        "experiment/grouped": "# @package _global_\ndefaults: [override /model: gpt2, override /norm: rms]\ndepth: 1",
        "experiment/bare": "\ufeffdim: 96\r\nlayers:\r\n  0: {norm: layer}\r\n",
        "experiment/typo": "# @package _global_\ndimm: 3",
        "experiment/deep_typo": "# @package _global_\ntrain: {step: 3}",
        "experiment/named_preset": "# @package _global_\nmodel: llama",
        "experiment/broken": "dim: [1",
        "model/mine": "defaults: [llama, _self_]\ndim: 64\nheads: 2",
        "model/typo": "positional: {name: rope, bse: 2}",
        "model/t5": "dim: 8",
        "norm/tight": "name: layer\neps: 1e-9",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / f"{name}.yaml").write_bytes(text.encode())
    return tmp_path


def test_the_command_line_lies_over_an_experiment(folder):
    assert first("experiment=inline", "positional", folder)["base"] == 5e5
    data = spec("+experiment=inline positional=alibi norm.eps=1e-3 dim=32", folder).to_data()
    assert (data["positional"], data["dim"]) == ({"name": "alibi"}, 32)
    assert data["norm"] == {"name": "layer", "eps": 1e-3, "bias": True}


def test_users_files_compose_with_ours(folder):
    assert spec("experiment=grouped", folder) == spec("model=gpt2 norm=rms depth=1")
    assert spec("experiment=grouped model=llama norm=layer", folder) == spec("model=llama norm=layer depth=1")
    assert spec("experiment=bare", folder) == spec("dim=96 layers.0.norm=layer")
    assert spec("model=mine norm=tight", folder) == spec("model=llama dim=64 heads=2 norm=layer norm.eps=1e-9")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("experiment=typo", "Did you mean 'dim'"),
        ("experiment=deep_typo", "Did you mean 'train.steps'"),
        ("experiment=named_preset", "override /model: llama"),
        ("experiment=broken", "broken.yaml"),
        ("experiment=inlin", "Did you mean 'inline'"),
        ("model=typo", "Did you mean 'base'"),
        ("model=t5", "both a file of yours and a registered model"),
    ],
)
def test_mistakes_in_files_are_refused(folder, line, message):
    with pytest.raises(plugformer.ConfigError, match=message):
        spec(line, folder)


HOST = """
import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import JobRuntime
from hydra.version import getbase
from omegaconf import OmegaConf

import plugformer

store = ConfigStore.instance()
store.store("llama", {"theirs": True}, group="model")
store.store("app", {"defaults": ["_self_", {"model": "llama"}], "width": 0})


@hydra.main(None, "app", "1.2")
def main(config):
    def state():
        stored = [(group, store.list(group)) for group in ("", "model")]
        return stored, GlobalHydra.instance().hydra, HydraConfig.get().job.name, JobRuntime().get("name"), getbase()

    OmegaConf.register_new_resolver("now", lambda pattern: "mine", replace=True)
    before = state()
    model = plugformer.build("model=llama", f"dim={config.width}", "heads=2", "depth=1", "vocab_size=9")
    assert state() == before and ConfigStore.instance() is store
    assert hydra.compose("app").model.theirs
    assert OmegaConf.create({"at": "${now:x}"}).at == "mine"
    print("built", model.spec.dim)


main()
"""


def test_building_inside_another_hydra_app_leaves_its_state_alone(tmp_path):
    (tmp_path / "app.py").write_text(HOST)
    done = subprocess.run([sys.executable, "app.py", "-m", "width=8,16"], cwd=tmp_path, capture_output=True, text=True)
    assert [line for line in done.stdout.splitlines() if "built" in line] == ["built 8", "built 16"], done.stderr
