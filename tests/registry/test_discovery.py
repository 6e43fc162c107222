"""Plugins as pip leaves them: a module, and a dist-info folder with an entry point."""

import sys
import warnings
from importlib.metadata import entry_points

import pytest
import torch

import plugformer
from plugformer.blueprint import create_model
from plugformer.checkpoints.format import save
from plugformer.composition.config import configure
from plugformer.registry.discovery import discover
from support import SMALL, tokens
from support.runs import trained

HEADER = """
import plugformer, torch
class Scale(torch.nn.Module):
    def __init__(self, dim, *, by: float = {by}):
        super().__init__()
        self.by = by
    def forward(self, x):
        return x * self.by * {sign}
"""
HOOK = "@plugformer.hookimpl\ndef plugformer_register(registry):\n    registry.add('norm', '{name}', Scale)\n"


@pytest.fixture
def install(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    modules = []

    def write(package, body, version="1.0", sign=1):
        modules.append(module := package.replace("-", "_"))
        (tmp_path / f"{module}.py").write_text(HEADER.format(by=0.5, sign=sign) + body)
        (info := tmp_path / f"{module}-0.dist-info").mkdir(exist_ok=True)
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: {version}\n")
        (info / "entry_points.txt").write_text(f"[plugformer]\nmine = {module}\n")  # all use one entry point name
        monkeypatch.syspath_prepend(tmp_path)  # which clears the import caches

    yield write
    for module in modules:
        sys.modules.pop(module, None)


def found(without=()):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        registry = discover(p for p in entry_points(group="plugformer") if p.dist.name not in without)
    return registry, [str(warning.message) for warning in caught if warning.category is plugformer.PluginWarning]


def build(registry, *overrides, **values):
    return create_model(configure(overrides, registry=registry).using(**values)).eval()


def test_everything_bundled_comes_through_entry_points_without_a_warning():
    registry, messages = found()
    assert not messages
    assert {"flash", "sparse", "reference", "auto"} <= set(registry["backend"])
    assert not any(discover([]).components.values())


def test_auto_still_works_without_the_backend_plugins():
    registry = discover(p for p in entry_points(group="plugformer") if ".plugins." not in p.value)
    assert set(build(registry, *SMALL)(tokens(1, 4)).kernels.values()) == {"reference"}


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("import no_such_module", "ModuleNotFoundError"),
        ("raise SystemExit(3)", "SystemExit"),
        ("def broken(:", "SyntaxError"),
        (HOOK.format(name="half") + "    1 / 0", "ZeroDivisionError"),
        (HOOK.format(name="half").replace("_register(", "_regster("), "'plugformer_regster' is not a hook"),
        (HOOK.format(name="half").replace("@plugformer.hookimpl", ""), "marked with @plugformer.hookimpl"),
        (HOOK.format(name="half").replace("(registry)", "(reg)"), "reg"),
        (HOOK.format(name="half").replace("'norm'", "'nrom'"), "Did you mean 'norm'"),
        (HOOK.format(name="half") + "    registry.add('norm', 'half', Scale)", "registered twice"),
        (HOOK.format(name="half") + "PLUGFORMER_CONTRACT = 99", "contract version 99"),
        (HOOK.format(name="half") + "    registry.add_configs('nowhere')", "holds no model/*.yaml"),
    ],
)
def test_a_broken_plugin_gives_one_warning_and_leaves_nothing_behind(install, body, reason):
    install("a-broken", body)
    install("b-sound", HOOK.format(name="scale"))
    registry, (message,) = found()
    assert "a-broken" in message
    assert reason in message
    assert "half" not in registry["norm"]
    assert build(registry, *SMALL, "norm=scale", "norm.by=2").decoder.final_norm.by == 2


def test_every_runs_record_repeats_what_was_said_as_the_plugins_loaded(install, registry, workplace):
    for package, body in (("a-broken", "1 / 0"), ("one", HOOK), ("two", HOOK)):
        install(package, body.format(name="scale"))
    with pytest.warns(plugformer.PluginWarning):
        discover(entry_points(group="plugformer", name="mine"), registry)
    notes = "\n".join(trained().result["notes"])
    assert "a-broken was left out: ZeroDivisionError" in notes and "one and two each register" in notes


def test_a_name_that_two_plugins_claim_must_be_qualified(install):
    install("one", HOOK.format(name="scale"))
    install("two", HOOK.format(name="scale"))
    registry, (message,) = found()
    assert "one and two each register the norm 'scale'" in message
    with pytest.raises(plugformer.ConfigError, match="Choose one as one:scale or two:scale"):
        build(registry, *SMALL, "norm=scale")
    assert type(build(registry, *SMALL, "norm=two:scale").decoder.final_norm).__module__ == "two"


def test_a_plugin_cannot_take_over_a_bundled_name(install):
    install("one", HOOK.format(name="rms"))
    registry, (message,) = found()
    assert "one:rms" in message
    assert isinstance(build(registry, *SMALL).decoder.final_norm, torch.nn.RMSNorm)
    assert type(build(registry, *SMALL, "norm=one:rms").decoder.final_norm).__module__ == "one"


def test_a_checkpoint_reloads_with_the_same_plugin_or_says_what_to_install(install, tmp_path):
    install("one", HOOK.format(name="scale"), version="1.2")
    registry, folder, x = found()[0], str(tmp_path / "saved"), tokens(1, 5)
    model = build(registry, *SMALL, "layers.1.norm=scale")
    save(model, folder, registry)

    install("two", HOOK.format(name="scale"), sign=-1)
    assert torch.equal(build(found()[0], pretrained=folder)(x).logits, model(x).logits)
    with pytest.raises(plugformer.CheckpointError, match=r"needs norm=scale from one\. .* pip install one==1\.2"):
        build(found(without=["one"])[0], pretrained=folder)
    install("one", HOOK.format(name="scale"), version="2.0", sign=-1)
    with pytest.warns(plugformer.PluginWarning, match=r"saved with one 1\.2, and 2\.0 is installed"):
        build(found()[0], pretrained=folder)


@pytest.mark.filterwarnings("error::plugformer.PluginWarning")
def test_a_checkpoint_warns_once_its_plugin_is_edited(install, tmp_path):
    install("edited", HOOK.format(name="scale"))
    registry, folder = found()[0], str(tmp_path / "saved")
    save(build(registry, *SMALL, "norm=scale"), folder, registry)
    install("edited", HOOK.format(name="scale") + "# a comment\n__version__ = '2.0'\n", version="2.0")
    build(found()[0], pretrained=folder)
    install("edited", HOOK.format(name="scale"), sign=-1)
    with pytest.warns(plugformer.PluginWarning, match="code of norm=scale was edited"):
        build(found()[0], pretrained=folder)
    install("rival", HOOK.format(name="scale"))
    with pytest.warns(plugformer.PluginWarning, match="code of norm=scale was edited"):
        build(found()[0], pretrained=folder)


def test_one_call_registers_a_class_and_a_second_replaces_it(registry, tmp_path):
    for cls in (torch.nn.Tanh, torch.nn.Sigmoid):
        plugformer.register("activation", "mine", cls)
        model = plugformer.build(*SMALL, "activation=mine")
        assert isinstance(model.decoder.layers[0].feedforward.activation, cls)
    plugformer.save(model, tmp_path)
    assert plugformer.load(tmp_path).spec == model.spec
    with pytest.raises(plugformer.CheckpointError, match=r"plugformer\.register\('activation', 'mine'"):
        build(found()[0], pretrained=str(tmp_path))
