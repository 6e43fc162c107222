"""The last release of format 1 left a run and two sweeps unfinished, on text and with a plugin. Never edit them.

`unbroken.json` holds their commands, and the losses that it gave when nothing interrupted it.
"""

import json
import shutil
import sys
from pathlib import Path

import pytest

import plugformer
from support.runs import result, write

SAMPLE = Path(__file__).parents[2] / "stored/format-1-plugin"
COMMANDS = json.loads((SAMPLE / "unbroken.json").read_text())
KEPT_RULES = "An earlier release began this sweep"


@pytest.fixture(autouse=True)
def sample(tmp_path, monkeypatch, registry, no_plots):
    shutil.copytree(SAMPLE, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("gains", None)


def repeat(name, *changes, **keywords):
    given = {text.partition("=")[0]: text for text in (*COMMANDS[name]["overrides"], f"out={name}", *changes)}
    keys = [*given.values(), "hydra/launcher=basic"] if name != "run" else given.values()
    return getattr(plugformer, COMMANDS[name]["function"])(*keys, plugins=["scaled.py"], quiet=True, **keywords)


def stored_results():
    return {path: path.read_bytes() for path in Path("sweep").glob("runs/*/seed-0/result.json")}


def statuses(*changes):
    return [row["status"] for row in repeat("sweep", *changes, dry_run=True).runs]


def test_a_run_resumes_with_its_plugin_and_is_then_known_by_its_code_alone():
    first = repeat("run", "resume=true").result
    assert [first["metrics"]["val_loss"]] == pytest.approx(COMMANDS["run"]["losses"], rel=1e-4)
    write("gains.py", "GAIN = 2  # a comment")
    assert repeat("run", "resume=true").result == first


def test_a_run_is_refused_once_its_plugins_helper_is_edited():
    write("gains.py", "GAIN = 3")
    with pytest.raises(plugformer.ConfigError, match="the code of norm=scaled has changed"):
        repeat("run", "resume=true")


def test_a_sweep_goes_on_as_it_began_and_says_so():
    """One run has finished, one was interrupted, and the third arm has not begun."""
    before = {path: result(path.parent) for path in stored_results()}
    swept = repeat("sweep")
    assert [row["val_loss"] for row in swept.runs] == pytest.approx(COMMANDS["sweep"]["losses"], rel=1e-4)
    assert all(result(path.parent)["spent"][:10] == its["spent"][:10] for path, its in before.items())
    assert KEPT_RULES in (report := Path("sweep/report.md").read_text()) and "task.replacement=true" in report
    assert statuses("seeds=3").count("completed") == 6


@pytest.mark.parametrize("change", ["activation=swiglu,relu", "overwrite=true", "edit"])
def test_a_new_or_edited_arm_moves_the_whole_sweep_to_todays_defaults(change):
    before, changes = stored_results(), ["norm=rms,scaled", "seeds=1"]
    if change == "edit":
        write("gains.py", "GAIN = 3")
    else:
        changes += [change, "norm=rms"]
    fresh = repeat("run", "norm=rms", "out=fresh").metrics["val_loss"]
    assert repeat("sweep", *changes).runs[0]["val_loss"] == fresh != pytest.approx(COMMANDS["sweep"]["losses"][0])
    assert KEPT_RULES not in Path("sweep/report.md").read_text()
    assert before.items() <= stored_results().items()
    assert repeat("sweep", "norm=rms", "seeds=1", dry_run=True).runs[0]["val_loss"] == fresh


def test_a_run_is_not_kept_if_its_folders_name_stands_for_other_inputs():
    """That name is all that says which pretrained weights and files the release read."""
    assert statuses().count("completed") == 1
    name = next(path.parents[1].name for path in stored_results() if result(path.parent)["status"] == "completed")
    Path("sweep/runs", name).rename("sweep/runs/other")
    write("sweep/sweep.json", Path("sweep/sweep.json").read_text().replace(name, "other"))
    assert "completed" not in statuses()


def test_a_multiruns_jobs_that_had_not_begun_keep_the_rules_of_those_that_had():
    losses = [run.metrics["val_loss"] for run in repeat("multirun", "resume=true")]
    assert losses == pytest.approx(COMMANDS["multirun"]["losses"], rel=1e-4)
