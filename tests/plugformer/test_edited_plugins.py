"""A checkpoint whose plugin was edited after it was saved."""

import json
from pathlib import Path

import pytest

import plugformer
from support.runs import write
from support.sweeps import TINY

PLUGIN = """
import plugformer, torch
from plugformer.data.tokenizers import Bytes

class Mine(torch.nn.Module):
    def forward(self, x):
        return {gain} * x.tanh()

class Letters(Bytes):
    def encode(self, text):
        return super().encode({text})

@plugformer.hookimpl
def plugformer_register(registry):
    registry.add("norm", "mine", Mine)
    registry.add("tokenizer", "letters", Letters)
{more}
"""
FLAG = "--plugin", "mine.py"


def plugin(gain="1.0", text="text", more=""):
    write("mine.py", PLUGIN.format(gain=gain, text=text, more=more))


def loss(cli, *keys):
    return json.loads(cli("eval", "pretrained=run", "--json", *FLAG, *keys).out)["val_loss"]


@pytest.fixture
def saved_loss(workplace, registry, cli):
    plugin()
    cli("train", *TINY, "train.steps=2", "norm=mine", "tokenizer=letters", "out=run", *FLAG)
    return json.loads(Path("run/result.json").read_text())["metrics"]["val_loss"]


@pytest.mark.parametrize("edit", [{"gain": "1.01"}, {"text": "text.lower()"}], ids=str)
def test_an_edit_that_changes_the_outputs_is_refused(cli, saved_loss, edit):
    plugin(**edit)
    commands = [
        ("eval",),
        ("generate", "--prompt", "a"),
        ("train", "train.steps=1"),
        ("ablate", "seeds=2", "train.steps=0"),
    ]
    for name, *keys in commands:
        assert "now gives other outputs" in cli(name, "pretrained=run", *keys, *FLAG, status=2).err


@pytest.mark.filterwarnings("ignore::plugformer.PluginWarning")
def test_a_harmless_edit_passes_and_another_can_be_accepted(cli, saved_loss):
    plugin(more="UNUSED = 3")
    assert loss(cli) == pytest.approx(saved_loss, rel=1e-6)
    plugin(gain="3.0")
    path = Path("run/checkpoint/plugformer.json")
    write(path, json.dumps({k: v for k, v in json.loads(path.read_text()).items() if k != "sample_outputs"}))
    scored = plugformer.evaluate("pretrained=run", plugins=["mine.py"])
    assert scored["val_loss"] != pytest.approx(saved_loss) and "was edited after" in " ".join(scored["notes"])
