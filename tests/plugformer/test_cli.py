"""The commands that explain, and the way that all of them fail."""

import json
import subprocess
import sys

import pytest
import torch
import yaml
from matplotlib.image import imread

from plugformer.cli import COMMANDS

PLUGIN = '''
import plugformer, torch

class Dyt(torch.nn.Module):
    """A [bracketed] summary."""
    def __init__(self, dim: int, *, alpha: float = 0.5):
        super().__init__()
        self.alpha = torch.nn.Parameter(torch.tensor(alpha))
    def forward(self, x):
        return torch.tanh(self.alpha * x)

@plugformer.hookimpl
def plugformer_register(registry):
    registry.add("norm", "dyt", Dyt)
'''


def test_top_level_help_imports_no_torch():
    script = "import sys; from plugformer.cli.main import main; main(['--help']); assert 'torch' not in sys.modules"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert all(command in done.stdout for command in COMMANDS)


def test_a_missing_launcher_names_its_extra(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "hydra_plugins.hydra_joblib_launcher", None)
    assert "plugformer[launchers]" in cli("ablate", "norm=layer,rms", "hydra/launcher=joblib", status=2).err


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help(cli, command):
    assert f"usage: plugformer {command}" in cli(command, "--help").out


def test_help_keeps_a_long_key_apart_from_its_type(cli):
    lines = [line.split() for line in cli("train", "--help").out.splitlines()]
    assert ["train.activation_checkpointing=false", "bool"] in lines


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("trian", "Did you mean 'train'?"),
        ("list nrom", "Did you mean 'norm'?"),
        ("describe window=3", "Did you mean 'attention.window' or 'pattern.window'?"),
        ("generate top_p=0.7 --prompt a", "Did you mean 'decoding.top_p'?"),
        ("describe norm=gn", "--plugin FILE.py"),
        ("check dyt.py", "Did you mean --plugin dyt.py?"),
        ("ablate norm=layer, rms", "no space between them"),
        ("eval runs/book", "Did you mean pretrained=runs/book?"),
        ("describe dim=30", "dim=30 is not divisible by heads=4"),
        ("describe --config-dir nowhere", "no such folder"),
        ("describe --plugin nowhere.py", "no such Python file"),
        ("describe --draw picture.xyz", "end the name with .png"),
        ("describe --prompt hello", "would do nothing"),
        ("train --cfg job norm.epz=1", "Did you mean 'eps'?"),
        ("train train.step=3", "Did you mean 'train.steps'?"),
        ("train data=text data.path=données/none.txt", "données/none.txt"),
        ("train lr=3", "Did you mean 'train.lr'?"),
        ("train data.path=book.txt", "It goes with data=text"),
        ("describe decoding.temperature=0.5", "It goes with decoding=sample"),
        ("describe norm.eps=nan", "expected float > 0"),
        ("train data=text", "data.path"),
        ("train vocab_size=7", "Leave vocab_size out"),
        ("check norm=rsm", "Did you mean 'rms'?"),
        ("check no-such-package", "neither KIND=NAME nor an installed plugin"),
        ("new-plugin x --kind nrom", "Did you mean 'norm'?"),
    ],
)
def test_a_mistake_gets_status_2_and_a_few_lines(cli, line, message):
    printed = cli(*line.split(), status=2).err
    assert message in printed
    assert printed.count("\n") <= 3


def test_cuda_without_a_gpu(cli, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert "device=cuda, but PyTorch finds no GPU here. Use device=cpu" in cli("train", "device=cuda", status=2).err


def test_cfg_job_shows_the_composed_config(cli):
    line = "train --cfg job model=llama positional=alibi encoder.norm=layer encoder.norm.eps=1e-3 train.steps=7"
    shown = yaml.safe_load(cli(*line.split(), "architecture=encoder_decoder").out)
    assert (shown["model"]["dim"], shown["train"]["steps"]) == (4096, 7)
    assert shown["positional"] == {"name": "alibi"}
    assert shown["encoder"] == {"norm": {"name": "layer", "eps": 1e-3}}


def test_a_plugin_file_appears_everywhere(cli, registry, tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(PLUGIN)
    listed = json.loads(cli("list", "norm", "--json", "--plugin", "mine.py").out)["norm"][-1]
    assert (listed["name"], listed["package"]) == ("dyt", "mine")
    assert listed["options"] == {"alpha": {"type": "float", "default": 0.5}}
    assert "A [bracketed] summary." in cli("list").out
    assert "layer, rms, dyt" in cli("train", "--help").out
    described = cli("describe", "-m", "decoder.norm=glob(*,exclude=rms)", "depth=1,2", "--json").out.splitlines()
    found = [(model["norm"]["name"], model["depth"]) for model in (json.loads(line)["model"] for line in described)]
    assert found == [("layer", 1), ("layer", 2), ("dyt", 1), ("dyt", 2)]
    for line, completions in {
        "plugformer tr": ["train"],
        "plugformer train norm=d": ["norm=dyt"],
        "plugformer ablate encoder.norm=rms,d": ["encoder.norm=rms,dyt"],
        "plugformer train norm=dyt norm.": ["norm.alpha="],
        "plugformer train train.ste": ["train.steps="],
    }.items():
        monkeypatch.setenv("COMP_LINE", line)
        assert cli("train", "-sc", "query=bash").out.split() == completions


def test_the_bash_script_completes_after_an_equals_sign(cli):
    script = cli("train", "--shell-completion", "install=bash").out
    stub = (
        'plugformer() { printf "norm=layer\\nnorm=rms\\n"; }; COMP_WORDBREAKS=" ="; COMP_LINE="plugformer train norm="'
    )
    asked = f'{script}\n{stub}; COMP_POINT=99; _plugformer; echo "${{COMPREPLY[@]}}"'
    assert subprocess.run(["bash", "-c", asked], capture_output=True, text=True, check=True).stdout == "layer rms\n"


def test_describe_names_each_layers_kernel_and_why_not_the_others(cli):
    line = "describe device=cpu depth=3 layers.0.pattern=local layers.1.positional=t5 --length 2048"
    kernels = list(json.loads(cli(*line.split(), "--json").out)["kernels"].values())
    assert [k["kernel"] for k in kernels] == [
        "sparse: blocks",
        "flash: tiles, for a learned bias",
        "flash: fused CPU kernel",
    ]
    assert set(kernels[0]["others"]) == {"flash", "reference"}
    assert "layer 0: local" in cli(*line.split()).out


def test_describe_draws_patterns_and_weights(cli, tmp_path):
    cli("describe", "pattern=dilated", "pattern.window=4", "layers.1.pattern=full", "--draw", "patterns.png")
    cli("train", "dim=16", "depth=3", "train.steps=1", "tokenizer=byte", "out=run")
    cli("describe", "pretrained=run", "--prompt", "-h$x_$", "--draw", "weights.png")
    for name, panels in (("patterns.png", 2), ("weights.png", 3)):
        picture = imread(tmp_path / name)
        assert picture.shape[1] == panels * picture.shape[0]
        assert (picture[..., 2] > picture[..., 0] + 0.1).mean() > 0.02  # some of it is blue
