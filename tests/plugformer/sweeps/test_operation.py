import csv
import json
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from plugformer.sweeps.running import worker
from plugformer.training.job import create_task
from support.sweeps import DATA, PLUGIN, TEXT, TINY, figures, report, results

IN_PROCESS = "hydra/launcher=basic"


def test_only_new_cells_run(ablate):
    ablate("norm=rms,layer", "seeds=1")
    first = results()
    ablate("norm=rms,layer", "seeds=1", "threads=1", "resume=true")
    assert results() == first
    ablate("norm=layer,rms", "seeds=2")
    second = results()
    assert len(second) == 4 and first.items() <= second.items()
    ablate("norm=layer,rms", "activation=swiglu,gelu", "design=one_at_a_time", "seeds=2")
    assert len(results()) == 6 and second.items() <= results().items()


def test_without_out_the_same_command_finds_the_same_folder(command):
    command("ablate", *TINY, "norm=rms,layer", "seeds=1")
    assert "0 to run and 2 already finished" in command("ablate", *TINY, "norm=rms,layer", "seeds=1").out
    assert len(report("runs/ablate-norm")["arms"]) == 2


def test_overwrite_runs_everything_again(ablate):
    before, written = ablate("seeds=1")[0]["mean"], results()
    assert ablate("seeds=1", "overwrite=true")[0]["mean"] == before
    assert results().keys() == written.keys() and results() != written


def test_a_changed_override_experiment_or_data_file_is_run_afresh(ablate, experiment):
    means = [ablate(*experiment("train: {lr: 1e-3}"), "seeds=1")[0]["mean"]]
    means.append(ablate(*(chosen := experiment("train: {lr: 2e-3}")), "seeds=1")[0]["mean"])
    means.append(ablate(*chosen, "seeds=1", "train.steps=5")[0]["mean"])
    Path("text.txt").write_text(TEXT.replace("cat", "act"))
    means.append(ablate(*chosen, "seeds=1", "train.steps=5")[0]["mean"])
    assert len(set(means)) == len(results()) == 4


def test_a_changed_plugin_or_helper_reruns_its_own_arms(ablate, monkeypatch):
    def run():
        monkeypatch.delitem(sys.modules, "gain_constants", raising=False)
        return ablate("--plugin", "gain.py", "norm=rms,gain", "seeds=1")[1]["mean"]

    monkeypatch.syspath_prepend(Path.cwd())
    means = [run()]
    Path("gain.py").write_text("from gain_constants import SIZE\n" + PLUGIN.replace("1.5", "SIZE"))
    for size in ("2", "3.5"):
        Path("gain_constants.py").write_text(f"SIZE = {size}\n")
        means.append(run())
    assert len(set(means)) == 3 and len(results()) == 1 + 3


def test_data_that_changes_during_a_sweep_is_not_filed_under_the_old_name(ablate, monkeypatch):
    def train_then_edit(*arguments, train=worker.train, **options):
        train(*arguments, **options)
        Path("text.txt").write_text(TEXT.replace("cat", "act"))
        create_task.cache_clear()  # as in a new worker

    monkeypatch.setattr(worker, "train", train_then_edit)
    first, second = ablate("seeds=2", IN_PROCESS, status=1)[0]["runs"]
    assert first["status"] == "completed" and "has changed since the sweep began" in second["error"]


def test_failed_runs_are_all_tried_reported_and_retried(ablate, command):
    sweep = ("--plugin", "gain.py", "norm=gain", "norm.fault=raise,always,none", "seeds=1")
    arms = ablate(*sweep, status=1)
    assert [(arm["n"], arm["mean"] is None, arm["runs"][0]["status"]) for arm in arms] == [
        (0, True, "failed"),
        (0, True, "failed"),
        (1, False, "completed"),
    ]
    for name in ("report.md", "report.html", "report.tex", "runs.csv"):
        assert Path("out", name).read_text("utf-8").count(" broke") >= 2
    assert "norm.fault=always could not be probed" in report()["notes"][0]
    Path("mended").touch()
    assert [arm["n"] for arm in ablate(*sweep, status=1)] == [1, 0, 1]


def test_a_diverged_run_is_shown_and_not_repeated(ablate):
    sweep = ("--plugin", "gain.py", "norm=rms,gain", "norm.fault=diverge", "seeds=2")
    arm, written = ablate(*sweep, status=1)[1], results()
    assert (arm["n"], arm["mean"], arm["verdict"]) == (0, None, None)
    assert "0, 2 diverged" in Path("out/report.md").read_text("utf-8")
    ablate(*sweep, status=1)
    assert results() == written


def test_a_killed_sweep_carries_on_to_the_same_figures(ablate, command):
    sweep = ("--plugin", "gain.py", "norm=rms,gain", "norm.fault=kill", "dropout=0.1", "seeds=2")
    sweep += ("train.steps=8", "train.save_every=2", "threads=1", "norm.after=5", IN_PROCESS)
    process = subprocess.run([sys.executable, "-m", "plugformer", "ablate", *TINY, *sweep, "out=out"], check=False)
    assert process.returncode == -signal.SIGKILL
    command("report", "out")
    statuses = [[run["status"] for run in arm["runs"]] for arm in report()["arms"]]
    assert statuses == [["completed", "unfinished"], ["unfinished", "unfinished"]]
    assert len(list(Path("out").rglob("state"))) == 1
    finished = results()
    ablate(*sweep)
    assert finished.items() <= results().items()
    command("ablate", *TINY, *sweep, "out=unbroken")
    assert figures("out") == figures("unbroken")


def test_an_interrupt_stops_the_whole_sweep_and_leaves_no_stale_report(ablate, command, monkeypatch):
    ablate("seeds=1")

    def interrupted(*arguments, **options):
        raise KeyboardInterrupt

    monkeypatch.setattr(worker, "train", interrupted)
    assert "again to carry on" in command("ablate", *TINY, "seeds=3", IN_PROCESS, "out=out", status=130).err
    assert len(results()) == 1 and not Path("out/report.json").exists()


def test_a_moved_sweep_gives_the_same_report(ablate, command):
    ablate("norm=rms,layer", "seeds=2", "eval.lengths=[16,32]")
    before = report()
    shutil.move("out", "moved, ${here} é")
    command("report", "moved, ${here} é")
    assert report("moved, ${here} é") == before
    command("report", "moved, ${here} é", "metric=val_loss@32")
    assert report("moved, ${here} é")["arms"][1]["mean"] == before["arms"][1]["metrics"]["val_loss@32"]["mean"]


def test_ablate_and_train_keep_out_of_each_others_folders(ablate, command):
    ablate("seeds=1")
    assert "holds" in command("train", "-m", *TINY, "seed=0,1", "out=out", "overwrite=true", status=2).err
    command("train", *TINY, "out=single")
    assert "holds the results of" in command("ablate", *TINY, "out=single", status=2).err


def test_a_multirun_numbers_its_jobs_and_can_be_reported(command, ablate):
    command("train", "-m", *TINY, "seed=range(6)", "norm=layer,rms", "hydra.sweep.dir=multi")
    stored = [json.loads(Path(f"multi/{job}/result.json").read_text()) for job in range(12)]
    assert [(r["seed"], r["model"]["norm"]["name"]) for r in stored] == [
        (s, n) for s in range(6) for n in ("layer", "rms")
    ]
    assert Path("multi/11/checkpoint").is_dir()
    command("report", "multi")
    keys = ("overrides", "n", "mean", "ci_low", "ci_high", "verdict", "flops_per_token", "changes")
    for loose, planned in zip(report("multi")["arms"], ablate("norm=layer,rms", "seeds=6"), strict=True):
        assert [loose[key] for key in keys] == [planned[key] for key in keys]
    assert "already holds results" in command("train", "-m", *TINY, "seed=0,1", "out=multi", status=2).err


def test_a_multirun_tries_every_job_and_resumes(command):
    sweep = ("train", "-m", "--plugin", "gain.py", *TINY, "norm=gain", "norm.fault=raise,none,always", "out=out")
    assert command(*sweep, status=1).out.count("failed: RuntimeError") == 2
    command("report", "out")
    with Path("out/runs.csv").open(encoding="utf-8", newline="") as file:
        assert [row["status"] for row in csv.DictReader(file)] == ["failed", "completed", "failed"]
    Path("mended").touch()
    assert command(*sweep, "resume=true", status=1).out.count("failed: RuntimeError") == 1


def test_a_resumed_multirun_finds_each_job_in_its_own_folder(command):
    command("train", "-m", *TINY, "norm=rms,layer", "seed=0", "out=out")
    first = results()
    printed = command("train", "-m", *TINY, "norm=rms,layer", "seed=0,1", "out=out", "resume=true").out
    assert "4 jobs, 2 of them begun earlier" in printed and first.items() <= results().items()
    command("report", "out")
    assert [[run["folder"] for run in arm["runs"]] for arm in report()["arms"]] == [["0", "2"], ["1", "3"]]


def test_an_overwritten_multirun_keeps_no_old_job_and_every_file_of_the_users(command):
    command("train", "-m", *TINY, "seed=0,1,2", "out=out")
    Path("out/2/notes.txt").write_text("mine")
    tuning = ("pretrained=out/1", *DATA, "seed=5,6", "out=out", "overwrite=true")
    assert "would be lost" in command("train", "-m", *tuning, status=2).err
    command("train", "-m", *TINY, "seed=7", "out=out", "overwrite=true")
    assert list(results()) == [Path("out/0/result.json")]
    assert [path.name for path in Path("out/2").iterdir()] == ["notes.txt"]


def test_a_multirun_refuses_a_plugin_that_leaks(command):
    sweep = ("--plugin", "gain.py", *TINY, "norm=gain", "norm.fault=none,mean", "out=out")
    assert "#1 norm.fault=mean: it leaks the future" in command("train", "-m", *sweep, status=2).err


def test_a_report_of_other_runs_is_put_aside(ablate):
    ablate("norm=rms,layer", "seeds=1")
    extended = ablate("norm=rms,layer", "seeds=2")
    assert not Path("out/earlier").exists()
    ablate("norm=rms", "seeds=1")
    assert report("out/earlier/1")["arms"] == extended


@pytest.mark.parametrize(
    ("override", "message"), [("heads=2,3", "In the job #1 heads=3"), ("seeds=3", "seeds would do nothing in train")]
)
def test_a_multirun_checks_every_job_first(command, override, message):
    assert message in command("train", "-m", *TINY, override, "out=out", status=2).err
    assert not Path("out").exists()


def test_separate_runs_are_reported_together_and_a_repeat_counts_once(command):
    for name, override in (("a", "seed=0"), ("b", "seed=1"), ("c", "seed=1"), ("d", "norm=layer")):
        command("train", *TINY, override, f"out=all/{name}")
    command("report", "all")
    assert [(arm["name"], arm["n"]) for arm in report("all")["arms"]] == [("baseline", 2), ("norm=layer", 1)]
    assert report("all")["notes"] == ["c was left out: it repeats b, seed and all."]


def test_runs_of_an_edited_plugin_are_not_averaged_with_the_earlier_ones(command):
    for seed, size in enumerate(("1.5", "20.5")):
        Path("gain.py").write_text(PLUGIN.replace("1.5", size))
        command("train", "--plugin", "gain.py", *TINY, "norm=gain", f"seed={seed}", f"out=all/{seed}")
    command("report", "all")
    assert [(arm["name"], arm["n"]) for arm in report("all")["arms"]] == [("baseline (0)", 1), ("baseline (1)", 1)]


@pytest.fixture
def tuning(command):
    """The overrides that fine-tune a tiny trained model."""
    command("train", *TINY, "out=trained")
    return "pretrained=trained", *DATA, "train.steps=2", "device=cpu"


def test_every_command_refuses_what_a_checkpoint_cannot_use_before_it_starts(command, tuning):
    sweep = (*tuning, "pattern=full,local", "out=out")
    for line in (
        ("describe", "pretrained=trained"),
        ("eval", "pretrained=trained"),
        ("train", *tuning, "out=out"),
        ("train", *tuning, "out=out", "resume=true"),
        ("train", "-m", *sweep),
        ("ablate", *sweep),
    ):
        assert "init=xavier would do nothing" in command(*line, "init=xavier", status=2).err
        assert "dim=32 would keep none" in command(*line, "dim=32", status=2).err
    assert not Path("out").exists()


def test_an_init_goes_to_the_arms_that_get_new_weights(command, tuning):
    command("ablate", *tuning, "init=xavier", "depth=1,2", "seeds=1", "out=out")
    same, deeper = report()["arms"]
    assert deeper["changes"]["init"] == {"baseline": "fan_in", "arm": "xavier"}
    command(*shlex.split(same["command"])[1:], "out=again")
    assert json.loads(Path("again/result.json").read_text())["metrics"]["val_loss"] == same["mean"]


def test_a_multirun_with_an_init_for_some_jobs_resumes_whole_or_job_by_job(command, tuning):
    sweep = ("train", "-m", *tuning, "init=xavier", "depth=1,2", "out=out")
    command(*sweep)
    written = results()
    command(*sweep, "resume=true")
    for job, depth in enumerate((1, 2)):
        command("train", *tuning, "init=xavier", f"depth={depth}", f"out=out/{job}", "resume=true")
    assert len(written) == 2 and results() == written
