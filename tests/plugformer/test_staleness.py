"""A run is known by the code that ran and by what it read. Nothing else that changes may cost it."""

import importlib
import json
import os
import subprocess
import sys
import textwrap
from importlib.metadata import entry_points
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import plugformer
from plugformer.data.corpora import text_corpus
from plugformer.identity import runs
from plugformer.registry.contents import source_digest
from plugformer.registry.discovery import discover
from plugformer.training.folder import record
from support.runs import job, result, trained, write
from support.sweeps import TINY, results

PLUGIN = """
import json, pathlib, numpy, torch, plugformer
HERE = pathlib.Path(__file__).parent
{top}

class Mine(torch.nn.Module):
    def __init__(self, *, path: str = "", more: object = None):
        super().__init__()
        self.path = path
        {init}

    def forward(self, x):
        {forward}
        return {gain} * x.tanh()

@plugformer.hookimpl
def plugformer_register(registry):
    registry.add("norm", "mine", Mine)
"""
COPY = ("dim=8", "depth=1", "heads=2", "device=cpu", "task=copy", "task.examples=4", "train.length=8", "train.steps=2")
GAIN = "float(numpy.loadtxt({}))"


@pytest.fixture(autouse=True)
def own_modules(workplace, registry, no_plots, monkeypatch):
    """Python writes .pyc files, as it does for users. The modules and paths that a test adds are gone afterwards."""
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for name in ("helper", "mine", "parts"):
        sys.modules.pop(name, None)


def plugin(path="ideas/mine.py", top="", init="", forward="", gain="1"):
    return write(path, PLUGIN.format(top=top, init=init, forward=forward, gain=gain))


def edit(path, before, after):
    """It keeps the file's size and time, as a quick edit does on a file system with coarse times."""
    status = Path(path).stat()
    write(path, Path(path).read_text().replace(before, after))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def train(*overrides, plugins=("ideas/mine.py",)):
    return plugformer.train(*COPY, "norm=mine", *overrides, plugins=plugins, quiet=True)


def resume(*overrides, **keywords):
    return train("out=run", "resume=true", *overrides, **keywords)


def sweep(*overrides, plugins=("ideas/mine.py",)):
    keys = (*COPY, "norm=mine", "seeds=1", "out=out", "hydra/launcher=basic", *overrides)
    return plugformer.ablate(*keys, plugins=plugins, quiet=True).runs


def gain_of(run):
    return round(float(run.model.decoder.final_norm(torch.tensor([20.0]))))


def test_only_what_source_does_counts():
    plain = b"def f(x, y=1):\n    return f'{x:>{y}}' + 'a'\n"
    dressed = b'"""Doc."""\n__version__ = "2"\n\ndef f(\n x, y = 1,\n):\n  "doc"\n  # why\n  return (f"{x:>{y}}" + "a")'
    edits = [(b"y=1", b"y=1.0"), (b"y=1", b"y=True"), (b"'a'", b"b'a'"), (b"'a'", b"''"), (b"x, y", b"x, *, y")]
    assert source_digest(dressed) == source_digest(plain)
    assert len({source_digest(plain.replace(*each)) for each in edits} - {source_digest(plain)}) == len(edits)
    assert source_digest(plain)[:16] == "e3413b53c18b3d64", "stored runs hold these hashes, under any version of Python"


@pytest.mark.parametrize(
    ("edited", "text", "uses"),
    [
        ("mine.py", None, {"gain": "2"}),
        ("helper.py", "GAIN = 2", {"top": "from helper import GAIN", "gain": "GAIN"}),
        ("helper.py", "GAIN = 2", {"top": "from . import helper", "gain": "helper.GAIN"}),
        ("helper.py", "GAIN = 2", {"forward": "import helper", "gain": "helper.GAIN"}),
        ("helper.py", "GAIN = 2", {"top": "GAIN = __import__('hel' + 'per').GAIN", "gain": "GAIN"}),
        ("gain.json", "2", {"top": "GAIN = json.loads((HERE / 'gain.json').read_text())", "gain": "GAIN"}),
        ("gain.txt", "2", {"init": "self.gain = " + GAIN.format("HERE / 'gain.txt'"), "gain": "self.gain"}),
        ("gain.txt", "2", {"top": "TABLE = HERE / 'gain.txt'", "gain": GAIN.format("TABLE")}),
    ],
)
def test_an_edit_between_two_calls_takes_effect(edited, text, uses):
    plugin(**uses)
    if text:
        write(f"ideas/{edited}", text)
    assert gain_of(resume()) == 2
    edit(f"ideas/{edited}", "2", "3")
    with pytest.raises(plugformer.ConfigError, match="has changed"):
        resume()
    assert gain_of(train("out=other")) == 3
    edit(f"ideas/{edited}", "3", "2")
    assert resume().result == result("run")


def test_a_sweep_repeats_a_plugins_runs_only_when_its_code_has_changed():
    plugin(top="import helper", gain="helper.GAIN")
    write("ideas/helper.py", "GAIN = 2")
    first, written = sweep(), results()
    plugin(top='import helper  # a comment\n"""And a docstring."""', gain="(helper.GAIN)")
    write("ideas/helper.py", "\n\nGAIN=2")
    Path("ideas").rename("moved")
    assert (sweep(plugins=["moved/mine.py"]), results()) == (first, written)
    write("moved/helper.py", "GAIN = 9")
    edited = sweep(plugins=["moved/mine.py"])
    plugin(gain="9")
    assert first[0]["val_loss"] != edited[0]["val_loss"] == train().metrics["val_loss"]


@pytest.mark.parametrize(
    ("save", "load"),
    [
        (lambda gain: np.save("ideas/g.npy", gain), "numpy.load(HERE / 'g.npy').item()"),
        (lambda gain: torch.save(gain, "ideas/g.pt"), "torch.load(HERE / 'g.pt')"),
        (lambda gain: save_file({"g": torch.tensor(gain)}, "ideas/g.st"), "float(load_file(HERE / 'g.st')['g'])"),
    ],
)
def test_arrays_that_a_plugin_loads_count(save, load):
    plugin(top=f"from safetensors.torch import load_file\nGAIN = {load}", gain="GAIN")
    save(2.0)
    resume()
    save(3.0)
    with pytest.raises(plugformer.ConfigError, match="has changed"):
        resume()


def test_a_helper_that_the_user_imported_before_the_edit_is_imported_again(monkeypatch):
    plugin(top="import helper", gain="helper.GAIN")
    write("ideas/helper.py", "GAIN = 2")
    monkeypatch.syspath_prepend("ideas")
    importlib.import_module("helper")
    edit("ideas/helper.py", "2", "3")
    assert gain_of(train()) == 3


def test_each_plugin_gets_its_own_neighbour_which_hides_no_library():
    for folder, gain in (("a", 2), ("b", 3)):
        plugin(f"{folder}/mine.py", top="import helper, wave; wave.Error", gain="helper.GAIN")
        write(f"{folder}/helper.py", f"GAIN = {gain}")
        write(f"{folder}/wave.py", "")
    assert [gain_of(train(plugins=[f"{folder}/mine.py"])) for folder in "aba"] == [2, 3, 2]


def test_a_late_import_that_would_find_another_module_is_refused(monkeypatch):
    plugin(forward="import helper")
    write("ideas/helper.py", "")
    monkeypatch.syspath_prepend(write(Path("elsewhere/helper.py").resolve(), "").parent)
    with pytest.raises(plugformer.PluginError, match="Rename one of the two"):
        train()


def test_a_plugin_that_an_edit_broke_is_refused_until_it_is_mended():
    plugin(gain="2")
    train()
    plugin(gain="(")
    with pytest.raises(plugformer.PluginError, match="SyntaxError"):
        train()
    plugin(gain="3")
    assert gain_of(train()) == 3


def test_an_installed_package_counts_by_its_code_and_not_by_its_version(registry, monkeypatch):
    def install(version):
        write("site/mine-0.dist-info/METADATA", f"Metadata-Version: 2.1\nName: mine\nVersion: {version}\n")
        write("site/mine-0.dist-info/entry_points.txt", "[plugformer]\nmine = mine\n")
        plugin("site/mine/__init__.py", top=f"__version__ = '{version}'\nfrom .gains import GAIN", gain="GAIN")
        monkeypatch.syspath_prepend("site")

    write("site/mine/gains.py", "GAIN = 2")
    install("1.0")
    discover(entry_points(group="plugformer", name="mine"), registry)
    first = resume(plugins=()).result
    install("2.0")
    assert resume(plugins=()).result == first
    edit("site/mine/gains.py", "2", "3")
    with pytest.raises(plugformer.ConfigError, match="the code of norm=mine has changed"):
        resume(plugins=())
    assert gain_of(train(plugins=())) == 3
    del sys.modules["mine.gains"]


def test_a_sweep_goes_on_with_the_code_that_it_began_with():
    plugin(top="import helper", forward="(HERE / 'helper.py').write_text('GAIN = 3')", gain="helper.GAIN")
    write("ideas/helper.py", "GAIN = 2")
    during = sweep("seeds=2")
    plugin(gain="2")
    assert during[1]["val_loss"] == train("seed=1").metrics["val_loss"]


def test_a_helper_that_is_edited_before_a_run_first_imports_it_is_refused():
    class Editor(plugformer.Callback):
        def on_start(self, run):
            write("ideas/helper.py", "GAIN = 3")

    plugin(forward="if (HERE / 'helper.py').read_text()[-1] == '3': import helper")
    write("ideas/helper.py", "GAIN = 2")
    with pytest.raises(plugformer.PluginError, match="edited after the run began"):
        plugformer.train(*COPY, "norm=mine", plugins=["ideas/mine.py"], callbacks=[Editor()], quiet=True)


def test_a_registered_class_is_refused_while_its_module_is_out_of_date(monkeypatch):
    monkeypatch.syspath_prepend(plugin(Path("parts.py").resolve(), gain="2").parent)
    parts = importlib.import_module("parts")
    plugformer.register("norm", "mine", parts.Mine)
    first = resume(plugins=()).result
    edit("parts.py", "(self, x):", '(self, x):  # a comment\n        """And a docstring."""')
    assert resume(plugins=()).result == first
    plugformer.register("norm", "mine", importlib.reload(parts).Mine)
    assert resume(plugins=()).result == first
    edit("parts.py", "2", "3")
    with pytest.raises(plugformer.PluginError, match="Reload the module"):
        train(plugins=())
    plugformer.register("norm", "mine", importlib.reload(parts).Mine)
    assert gain_of(train(plugins=())) == 3


def test_data_that_a_registered_class_uses_counts_unless_the_run_changed_it():
    gains, calls = [2], []

    class Mine(torch.nn.Module):
        def forward(self, x):
            calls.append(None)
            return gains[0] * x.tanh()

    plugformer.register("norm", "mine", Mine)
    assert resume(plugins=()).result == resume(plugins=()).result
    gains[0] = 3
    with pytest.raises(plugformer.ConfigError, match="the code of norm=mine has changed"):
        resume(plugins=())


@pytest.mark.parametrize(
    "option", ["path=tables/a/t.txt", "path=tables", "more=[tables/a]", "more={x:[tables/a/t.txt]}"]
)
def test_what_an_option_names_counts_by_its_content(option):
    plugin()
    write("tables/a/t.txt", "2")
    first = resume(f"norm.{option}").result
    write("tables/a/t.txt", "2")
    write("tables/a/.hidden", "")
    assert resume(f"norm.{option}").result == first
    edit("tables/a/t.txt", "2", "3")
    with pytest.raises(plugformer.ConfigError, match=r"what norm\..* names has changed"):
        resume(f"norm.{option}")


@pytest.mark.parametrize("loads", ["path", pytest.param("'teacher'", marks=pytest.mark.thorough)])
def test_a_sweep_repeats_its_runs_only_when_their_teacher_is_another_model(loads):
    plugin(init=f"with torch.device('cpu'): plugformer.load({loads})")
    for seed, count in ((0, 1), (0, 1), (1, 2)):
        plugformer.train(*COPY, f"seed={seed}", "out=teacher", "overwrite=true", quiet=True)
        assert sweep(*["norm.path=teacher"] * (loads == "path"))[0]["status"] == "completed"
        assert len(results()) == count


@pytest.mark.parametrize(("path", "log"), [("log.txt", "self.path"), ("logs", "self.path + '/a'")])
def test_what_a_part_writes_where_its_option_points_does_not_count(path, log):
    plugin(forward=f"with open({log}, 'a') as log: log.write('called')")
    for earlier in ("log.txt", "logs/a"):
        write(earlier, "from an earlier day")
    first, written = sweep(f"norm.path={path}", "seeds=2"), results()
    assert [row["status"] for row in first] == ["completed"] * 2
    assert (sweep(f"norm.path={path}", "seeds=2"), results()) == (first, written)


def test_a_file_that_a_plugin_keeps_for_itself_does_not_count():
    plugin(top="LOG = HERE / 'log.txt'", forward="LOG.write_text(LOG.read_text() + 'called')")
    write("ideas/log.txt", "")
    assert resume().result == resume().result


def test_a_sweeps_own_folder_does_not_count_where_an_option_names_the_one_around_it():
    plugin()
    write("project/table.txt", "2")
    keys = (*COPY, "norm=mine", "norm.path=project", "seeds=2", "out=project/out", "hydra/launcher=basic")
    first, again = (plugformer.ablate(*keys, plugins=["ideas/mine.py"], quiet=True) for _ in range(2))
    assert first.whole and first.runs == again.runs


def test_a_report_keeps_apart_runs_that_read_different_things(cli):
    plugin()
    for seed, text in enumerate("223"):
        write("t.txt", text)
        train("norm.path=t.txt", f"seed={seed}", f"out=all/{seed}")
    cli("report", "all")
    assert [arm["n"] for arm in json.loads(Path("all/report.json").read_text())["arms"]] == [2, 1]


def test_a_file_that_changes_during_a_multirun_is_not_recorded_as_read():
    class Editor(plugformer.Callback):
        def on_end(self, run, result):
            write("t.txt", "3")

    plugin()
    write("t.txt", "2")
    plugformer.register("callback", "editor", Editor)
    keys = (*COPY, "norm=mine", "norm.path=t.txt", "callbacks.editor=true", "seed=0,1")
    first, second = plugformer.multirun(*keys, plugins=["ideas/mine.py"], quiet=True)
    assert first.status == "completed" and "t.txt has changed since the command began" in second.result["error"]


@pytest.mark.parametrize("finished", [True, False])
def test_a_fine_tune_is_not_resumed_from_a_retrained_base(finished):
    trained("out=base")
    first = trained("pretrained=base", "out=tuned", "resume=true").metrics
    if not finished:
        Path("tuned/result.json").unlink()
    trained("out=base", "overwrite=true", "seed=1")
    with pytest.raises(plugformer.ConfigError, match=r"the pretrained model has changed.*overwrite=true"):
        trained("pretrained=base", "out=tuned", "resume=true")
    trained("out=base", "overwrite=true")
    assert trained("pretrained=base", "out=tuned", "resume=true").metrics == first


TOKENIZER = """
import plugformer, helper

class Mine(plugformer.component("tokenizer", "byte").__class__):
    def __init__(self, *, path: str = ""):
        self.shift = helper.SHIFT + int(open(path).read())

    def encode(self, text):
        return [(token + self.shift) % 256 for token in super().encode(text)]

@plugformer.hookimpl
def plugformer_register(registry):
    registry.add("tokenizer", "mine", Mine)
"""


def test_text_is_tokenised_again_only_when_the_tokenizer_has_changed(monkeypatch):
    def cached_first_tokens():
        keys = ("tokenizer=mine", "tokenizer.path=shift.txt", "train.steps=0")
        plugformer.train(*TINY, *keys, plugins=["ideas/mine.py"], quiet=True)
        return sorted(int(np.fromfile(path, "H")[0]) - ord("t") for path in Path("cache").rglob("training"))

    monkeypatch.setattr(text_corpus, "CACHED_ABOVE", 10)
    write("ideas/mine.py", TOKENIZER)
    for helper, shift, expected in (("0", "0", [0]), ("0 # zero", "0", [0]), ("1", "0", [0, 1]), ("1", "1", [0, 1, 2])):
        write("ideas/helper.py", f"SHIFT = {helper}")
        write("shift.txt", shift)
        assert cached_first_tokens() == expected


def test_an_upgrade_keeps_runs_unless_it_changes_results(monkeypatch):
    plugin()
    first, fingerprint = resume().result, job("task=copy").fingerprint
    monkeypatch.setattr(record, "version", lambda package: "99")
    assert (resume().result, job("task=copy").fingerprint) == (first, fingerprint)
    for module in (record, runs):
        monkeypatch.setattr(module, "RESULTS_VERSION", "later")
    assert job("task=copy").fingerprint != fingerprint
    with pytest.raises(plugformer.ConfigError, match="a release of plugformer with other results"):
        resume()


@pytest.mark.slow
def test_a_launchers_worker_and_a_new_process_know_a_plugin_as_the_planner_does():
    cached = "import functools\n@functools.cache\ndef gain(path): return " + GAIN.format("HERE / f'{path}.txt'")
    plugin(top=f"import helper\n{cached}", init="self.gain = gain(path)", gain="self.gain * helper.GAIN")
    write("ideas/helper.py", "GAIN = int(open('ideas/a.txt').read())")
    for name in "ab":
        write(f"ideas/{name}.txt", "2")
    keys = (
        *COPY,
        "norm=mine",
        "norm.path=a,b",
        "seeds=1",
        "out=out",
        "hydra/launcher=joblib",
        "hydra.launcher.n_jobs=2",
    )
    script = f"""
        import sys; sys.path.insert(0, "ideas")
        import helper, plugformer
        assert plugformer.ablate(*{keys}, plugins=["ideas/mine.py"]).whole
    """
    done = subprocess.run([sys.executable, "-c", textwrap.dedent(script)], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    written = results()
    assert len(sweep("norm.path=a,b")) == len(written) == 2 and results() == written


@pytest.mark.slow
def test_the_audit_hook_disturbs_neither_compiled_code_nor_pythons_exit():
    script = """
        import plugformer, sys, torch

        class Late:
            def __del__(self, open=open):
                with open("late.txt", "w") as file:
                    file.write("written")

        def function(x):
            open("text.txt").close()
            return x.sin() + len({x: 0})

        assert torch.compile(function, backend="eager")(torch.zeros(1)) == 1
        sys.late = sys.modules["plugformer.registry.watching"].late = Late()
    """
    done = subprocess.run([sys.executable, "-c", textwrap.dedent(script)], capture_output=True, text=True)
    assert (done.returncode, Path("late.txt").read_text()) == (0, "written"), done.stderr
