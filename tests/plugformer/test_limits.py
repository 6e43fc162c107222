"""Input past a limit, and faults of the machine, end in a message and exit status 2."""

import errno
import json
import os
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import pytest

import plugformer
from plugformer.identity import code
from plugformer.registry import limits, sources
from plugformer.registry.entries import Origin
from support.runs import TINY, prose, write

T = (*TINY, "train.steps=1")
LETTERS = "abcdefghi"
ALIASES = "a: &a [0,0,0,0,0,0,0,0,0]\n" + "".join(
    f"{new}: &{new} [{','.join(['*' + old] * 9)}]\n" for old, new in pairwise(LETTERS)
)
REFERENCES = "arms:\n  a: x\n" + "".join(f"  {new}: {f'${{arms.{old}}}' * 12}\n" for old, new in pairwise(LETTERS))
FILES = {
    "aliases": (ALIASES, "limit of 100,000"),
    "references": (REFERENCES, "limit of 100,000"),
    "circle": ("arms: &a [*a]", "inside what it names"),
    "brackets": ("dim: " + "[" * 5000 + "]" * 5000, "limit of 32"),
    "indents": ("".join(" " * n + "arms:\n" for n in range(2000)), "limit of 32"),
    "itself": ("defaults:\n  - itself\n  - _self_\ndim: 16", "includes itself"),
}
COMMANDS = {
    "describe dim=1000000000": "<= 1048576",
    "generate pretrained=wide --prompt 1": "<= 1048576",
    "describe attention=gqa heads=1000000000": "<= 16384",
    f"train pattern=local pattern.window={10**20}": "limit of 1,000,000,000,000",
    f"describe pattern=dilated pattern.window={10**12} pattern.dilation={10**12}": "limit of",
    "train task=copy eval.lengths=[1000000000]": "<= 16777216",
    "train task=copy eval.lengths=[10000000]": "limit of 268,435,456",
    "train task=reverse task.examples=1000000000": "limit of 268,435,456",
    "train train.batch_size=1000000000": "GB of memory",
    "generate pretrained=small decoding=beam decoding.beams=1000000 --prompt 1": "limit of 4,096",
    "describe feedforward.ratio=1e30": "limit of",
    "describe feedforward.ratio=1e308": "cannot be built",
    "describe vocab_size=1000000000000": "limit of",
    "generate pretrained=small vocab_size=1000000000 --prompt 1": "memory",
    "describe dim=" + "[" * 3000 + "]" * 3000: "limit of 32",
    "describe " + "a." * 3000 + "b=1": "limit of 32",
    "describe dim=" + "${" * 500 + "a" + "}" * 500: "limit of 32",
    **{f"describe --config-dir conf experiment={name}": cause for name, (_, cause) in FILES.items()},
}
CAPPED = """
import contextlib, io, json, resource, sys
from plugformer.cli.main import main
import torch
if not torch.cuda.is_available():  # CUDA reserves more addresses than any cap would allow
    resource.setrlimit(resource.RLIMIT_DATA, (4 << 30, 4 << 30))
for line in json.load(sys.stdin):
    with contextlib.redirect_stderr(io.StringIO()) as printed:
        status = main(line.split())
    print(json.dumps([status, printed.getvalue()[-300:]]))
"""


def test_what_is_past_a_limit_is_refused_within_4_gb(cli):
    for name, (text, _) in FILES.items():
        write(f"conf/experiment/{name}.yaml", f"# @package _global_\n{text}\n")
    for name in ("small", "wide"):
        plugformer.save(plugformer.build(*TINY[:3]), name)
    write(path := "wide/plugformer.json", Path(path).read_text().replace('"dim": 16', '"dim": 1000000000'))
    ran = subprocess.run([sys.executable, "-c", CAPPED], input=json.dumps([*COMMANDS]), capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr[-2000:]
    for (command, cause), line in zip(COMMANDS.items(), ran.stdout.splitlines(), strict=True):
        status, message = json.loads(line)
        assert status == 2 and cause in message, (command[:80], message)


def test_large_values_within_the_limits_work(cli):
    cli("train", *T, f"seed={2**64}", "pattern=local", "pattern.window=1000000000", "max_length=1000000000")


def test_the_docs_state_every_limit():
    page = (Path(__file__).parents[2] / "docs/configuration.md").read_text()
    for name, value in vars(limits).items():
        if name.isupper():
            assert f"{value:,}" in page or (value.bit_count() == 1 and f"2^{value.bit_length() - 1}" in page), name


@pytest.mark.parametrize("name", ["2024_01_15", "007", "1e3", "1.10", "true"])
def test_a_path_is_taken_as_typed(cli, name):
    write(f"in/{name}", prose(200))
    os.chdir("in")
    cli("train", *T, "data=text", f"data.path={name}", "out=../first")
    os.chdir("..")
    cli("train", *T, f"out={name}")
    assert "val_loss" in cli("eval", f"pretrained={name}").out
    assert json.loads(Path(name, "run.json").read_text())["run"]["out"] == name


def test_so_is_each_path_of_a_sweep(cli):
    for name in ("01", "1_0"):
        write(name, f"{name} {prose(200)}")
    cli("train", "-m", *T, "data=text", "data.path=01,1_0", "out=2024_01")
    assert [json.loads(Path(f"2024_01/{n}/run.json").read_text())["run"]["data"]["path"] for n in "01"] == ["01", "1_0"]


@pytest.mark.parametrize("name", ["run.json", "metrics.jsonl", "model.safetensors", "result.json"])
def test_a_full_disk_names_the_file(cli, monkeypatch, name):
    def fsync(descriptor, sync=os.fsync):
        if name in Path(f"/proc/self/fd/{descriptor}").readlink().name:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        sync(descriptor)

    if not Path("/proc/self/fd").is_dir():
        pytest.skip("needs /proc")
    monkeypatch.setattr(os, "fsync", fsync)
    message = cli("train", *T, "out=run", status=2).err
    assert name in message and "No space left on device" in message


@pytest.mark.parametrize("how", ["wheel", "link", "checkout"])
def test_only_a_plugins_own_files_are_hashed(tmp_path, monkeypatch, how):
    """The library is found through the path alone, as with PYTHONPATH or a .pth file."""
    library = write(tmp_path / ("site-packages" if how == "link" else "deps") / "biglib/__init__.py", "")
    if how == "wheel":
        write(tmp_path / "deps/biglib-1.0.dist-info/RECORD", "biglib/__init__.py,,\n")
    elif how == "link":
        (tmp_path / "deps").mkdir()
        (tmp_path / "deps/biglib").symlink_to(library.parent)
    else:
        monkeypatch.setattr(sources, "LIBRARY_SIZE", 3)
        for index in range(3):
            write(library.with_name(f"part{index}.py"), "")
    helper = write(tmp_path / "deps/own_helper.py", "")
    plugin = write(tmp_path / "plugin.py", "import biglib, own_helper\n")
    monkeypatch.syspath_prepend(tmp_path / "deps")

    def digest_after_editing(path):
        write(path, "EDITED = True")
        return code.code_digest(Origin("plugin", code=sources.Code.of([plugin])))

    first = digest_after_editing(tmp_path / "other.py")
    assert digest_after_editing(library) == first != digest_after_editing(helper)
