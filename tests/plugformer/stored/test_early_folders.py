"""The earliest folders of format 1 lack many of its keys, and must open all the same. Never edit them."""

import json
import shutil
from pathlib import Path

import pytest

import plugformer
from plugformer.stored.runs import read_record
from support.runs import prose, write

STORED = Path(__file__).parents[2] / "stored"


@pytest.fixture(autouse=True)
def stored(tmp_path):
    shutil.copytree(STORED / "format-1", tmp_path, dirs_exist_ok=True)


def read(path):
    return json.loads(Path(path).read_text())


def test_checkpoints_score_what_they_scored_when_they_were_saved(cli):
    runs = [Path("finished"), *Path("sweep/runs").glob("*/seed-0")]
    assert len(runs) == 3
    for run in runs:
        scored = json.loads(cli("eval", f"pretrained={run}", "device=cpu", "--json").out)
        assert scored["val_loss"] == pytest.approx(read(run / "result.json")["metrics"]["val_loss"], rel=1e-5)


def test_a_sweeps_report_is_rebuilt_with_the_same_figures(cli):
    before = read("sweep/report.json")["arms"]
    Path("sweep/report.json").unlink()
    cli("report", "sweep")
    for old, new in zip(before, read("sweep/report.json")["arms"], strict=True):
        assert [new[key] for key in ("overrides", "n", "verdict")] == [
            old[key] for key in ("overrides", "n", "verdict")
        ]
        assert [new["mean"], new["ci_low"]] == pytest.approx([old["mean"], old["ci_low"]])


def test_an_interrupted_run_resumes_to_the_loss_of_an_unbroken_one(cli):
    results = map(read, Path("sweep/runs").glob("*/seed-0/result.json"))
    (unbroken,) = (result for result in results if "norm=layer" in result["overrides"])
    stopped = read("interrupted/result.json")
    assert (stopped["status"], stopped["steps"]) == ("interrupted", 10)
    cli("train", *stopped["overrides"], "resume=true")
    resumed = read("interrupted/result.json")
    assert resumed["curve"][:10] == stopped["curve"]
    assert resumed["metrics"]["val_loss"] == pytest.approx(unbroken["metrics"]["val_loss"], rel=1e-4)


def test_a_stored_run_and_a_new_one_of_the_same_command_are_one_arm(cli):
    """Parts have gained options since, which the stored one lacks."""
    shutil.copytree("finished", "runs/old")
    overrides = [text for text in read("finished/run.json")["overrides"] if not text.startswith(("out=", "seed="))]
    cli("train", *overrides, "seed=5", "out=runs/new")
    cli("report", "runs")
    assert [arm["n"] for arm in read("runs/report.json")["arms"]] == [2]


@pytest.fixture
def documents(cli, monkeypatch):
    """Runs on text, from before checkpoints stored their framing."""
    monkeypatch.chdir("documents")


@pytest.mark.parametrize("source", ["letters", "letters/checkpoint", "moved"])
def test_an_older_checkpoint_is_prompted_as_it_was_trained(cli, documents, source):
    shutil.copytree("letters/checkpoint", "moved")
    prompts = [word for letter in "abcdefgh" for word in ("--prompt", letter)]
    printed = cli("generate", f"pretrained={source}", *prompts).out
    assert printed.splitlines() == [f"{a} gives {b}." for a, b in zip("abcdefgh", "STUVWXYZ", strict=True)]


def test_an_older_checkpoint_of_a_stream_gets_no_opening(documents):
    tokenizer = plugformer.load("stream").tokenizer
    assert tokenizer.prompt("मोर") == tokenizer.encode("मोर")


def test_an_older_run_on_documents_scores_what_it_stored(cli, documents):
    scored = json.loads(cli("eval", "pretrained=letters", "device=cpu", "--json").out)
    for name, value in read("letters/result.json")["metrics"].items():
        assert scored[name] == pytest.approx(value, rel=1e-5)
    assert "val_loss" in cli("train", *read("letters/run.json")["overrides"], "resume=true").out


@pytest.mark.parametrize("name", ["words", "further"])
@pytest.mark.parametrize("resumed_before", [False, True])
def test_an_older_run_goes_on_with_its_own_tokens_and_batches(cli, documents, name, resumed_before):
    """One has a vocabulary that cuts words at their marks, and the other repeats the batches of the run before it."""
    if resumed_before:  # by the last release that wrote format 1
        shutil.rmtree(f"{name}-interrupted")
        shutil.copytree(STORED / f"format-1-last/resumed/{name}-interrupted", f"{name}-interrupted")
    keys = read(f"{name}-interrupted/run.json")["overrides"]
    assert "train.steps was 20" in cli("train", *keys, "train.steps=30", "resume=true", status=2).err
    for _ in range(2):  # the second finds the record that the first wrote
        cli("train", *keys, "resume=true")
    resumed, unbroken = (read(f"{name}-{how}/result.json") for how in ("interrupted", "unbroken"))
    assert resumed["metrics"]["val_loss"] == pytest.approx(unbroken["metrics"]["val_loss"], rel=1e-4)


def test_old_and_new_runs_in_one_folder_are_compared(cli, documents):
    shutil.copytree("stream", "mixed/0")
    keys = [text for text in read("stream/run.json")["overrides"] if not text.startswith("out=")]
    as_it_was = ("task.replacement=true", "data.as_is=true", "allow_overlap=true")
    cli("train", *keys, "activation=relu", *as_it_was, "out=mixed/1")
    cli("report", "mixed")
    assert [group["arms"] for group in read("mixed/report.json")["groups"]] == [[0, 1]]


def test_a_new_run_does_not_inherit_what_was_pinned_for_an_older_one(documents):
    assert read_record(Path("letters/run.json"))["run"]["task"]["whole_documents"] is False
    keys = ("pretrained=letters", "train.steps=1", "train.length=24", "device=cpu")
    with pytest.raises(plugformer.InputError, match="repeat the validation data"):
        plugformer.train(*keys, quiet=True)
    run = plugformer.train(*keys, "allow_overlap=true", quiet=True)
    assert run.result["run"]["task"]["whole_documents"] is True
    assert run.result["pinned_settings"] is None


def test_what_is_pinned_holds_under_a_task_that_the_command_names(documents):
    keys = ("task=mlm", "data=text", "data.path=book.txt", "dim=16", "depth=1", "train.steps=2", "train.length=16")
    write("book.txt", prose(300))
    stored = plugformer.train(*keys, "task.replacement=true", "allow_overlap=true", "out=old", quiet=True).result
    for name in ("run.json", "result.json"):
        record = read(path := Path("old", name))
        del record["run"]["task"]["replacement"], record["pinned_settings"]
        path.write_text(json.dumps(record | {"format": 1}))
    assert plugformer.train(*keys, "out=old", "resume=true", quiet=True).metrics == stored["metrics"]
    with pytest.raises(plugformer.ConfigError, match=r"train\.length was 16"):
        plugformer.train(*keys[:-1], "out=old", "resume=true", quiet=True)
