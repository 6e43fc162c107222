"""A reserved name means the bundled part or file. Any other name goes to the plugin or the user who has it."""

import json
import warnings

import pytest

import plugformer
from plugformer.registry.discovery import installed
from plugformer.registry.reserved import RESERVED_NAMES
from support import assert_close, small, tokens
from support.peers import tiny
from support.runs import write

pytestmark = pytest.mark.filterwarnings("ignore:.* means the one from")


class Mine(plugformer.FeedForward):
    def __init__(self, dim, *, gain=1.0):
        super().__init__()
        self.linear, self.gain = plugformer.Linear(dim, dim), gain

    def forward(self, x, context):
        return self.gain * self.linear(x)


def feedforward(model):
    return type(model.decoder.layers[0].feedforward)


def test_every_reserved_name_is_bundled():
    for group, names in RESERVED_NAMES.items():
        shelf = installed().configs.get(group) or installed()[group]
        assert all(shelf[name].origin.bundled for name in names.split())


def test_a_plugin_keeps_an_unreserved_name_and_only_using_it_warns(registry):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        plugformer.register("feedforward", "moe", Mine)
        assert feedforward(small("feedforward=plugformer:moe")) is plugformer.MixtureOfExperts
    with pytest.warns(plugformer.PluginWarning, match="means the one from session"):
        assert feedforward(small("feedforward=moe", "feedforward.gain=2")) is Mine


def test_presets_imports_exports_and_checkpoints_still_mean_the_bundled_part(registry, tmp_path):
    plugformer.save(before := small("feedforward=moe"), tmp_path / "bundled")
    tiny("MixtralForCausalLM", tmp_path / "mixtral")
    plugformer.register("feedforward", "moe", Mine)
    plugformer.save(small("layers.0.feedforward=moe", "layers.1.feedforward=plugformer:moe"), tmp_path / "both")
    assert_close(plugformer.load(tmp_path / "bundled")(tokens(1, 5)).logits, before(tokens(1, 5)).logits)
    for model in (small("model=mixtral"), plugformer.load(tmp_path / "mixtral")):
        assert feedforward(model) is plugformer.MixtureOfExperts
    assert plugformer.export(model, tmp_path / "exported") == "MixtralForCausalLM"
    layers = plugformer.load(tmp_path / "both").decoder.layers
    assert [type(layer.feedforward) for layer in layers] == [Mine, plugformer.MixtureOfExperts]


def test_a_users_or_a_plugins_file_keeps_an_unreserved_name(cli, registry):
    def described(*arguments):
        return json.loads(cli("describe", *arguments, "--json").out)["model"]

    write("conf/model/qwen3.yaml", "dim: 24")
    write("conf/attention/differential.yaml", "name: mqa")
    found = described("--config-dir", "conf", "model=qwen3", "attention=differential")
    assert (found["dim"], found["attention"]["name"]) == (24, "mqa")
    write("theirs/model/mamba2.yaml", "dim: 40")
    hook = "import plugformer\n@plugformer.hookimpl\ndef plugformer_register(registry): registry.add_configs('theirs')"
    plugin = ("--plugin", write("theirs.py", hook))
    assert [described(*plugin, f"model={name}")["dim"] for name in ("mamba2", "plugformer:mamba2")] == [40, 768]


@pytest.mark.filterwarnings("ignore:.* each register the model")
def test_a_reserved_file_name_keeps_its_meaning_also_in_a_defaults_list(cli, registry):
    def dim(*arguments):
        return json.loads(cli("describe", *arguments, "--json").out)["model"]["dim"]

    write("conf/model/llama.yaml", "dim: 24")
    write("conf/model/qwen3.yaml", "dim: 32")
    write("conf/model/on_qwen3.yaml", "defaults: [qwen3]")
    write("conf/plugformer.yaml", "dim: 8")  # only --config-name makes a file the primary config
    assert [dim("--config-dir", "conf", f"model={name}") for name in ("mistral", "on_qwen3")] == [4096, 32]
    assert "Rename the file" in cli("describe", "--config-dir", "conf", "model=llama", status=2).err
    write("theirs/model/gpt2.yaml", "dim: 40")
    hook = "import plugformer\n@plugformer.hookimpl\ndef plugformer_register(registry): registry.add_configs('theirs')"
    plugin = ("--plugin", write("theirs.py", hook))
    assert [dim(*plugin, f"model={name}") for name in ("gpt2", "theirs:gpt2")] == [768, 40]


def test_a_users_experiment_keeps_an_unreserved_name(cli):
    write("conf/experiment/muon.yaml", "# @package _global_\ndim: 24")
    write("conf/experiment/demo.yaml", "# @package _global_\ndim: 24")
    assert json.loads(cli("describe", "--config-dir", "conf", "experiment=muon", "--json").out)["model"]["dim"] == 24
    assert "Rename the file" in cli("describe", "--config-dir", "conf", "experiment=demo", status=2).err
