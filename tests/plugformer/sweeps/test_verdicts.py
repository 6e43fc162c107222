"""No verdict that the runs do not earn: incomplete designs, divergence, repeated looks, and tuning."""

import json
import shlex
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from threading import Event

import pytest
from scipy import stats

import plugformer
from plugformer.sweeps.analysis.statistics import UNDETECTED
from plugformer.sweeps.manifest import Run, Sweep
from plugformer.sweeps.running.turns import sweep_lock
from support.sweeps import MODEL, TEXT, TINY, made_up, report, results

BASE = [2.0, 2.1, 2.2, 2.05, 2.15, 2.25, 2.02, 2.12]
JITTER = [0.001, -0.001, 0.0, 0.002, -0.002, 0.001, 0.0, -0.001]
IN_PROCESS = "hydra/launcher=basic"


def shifted(by, seeds=8):
    return [loss + by + jitter for loss, jitter in zip(BASE[:seeds], JITTER, strict=False)]


def edit(folder, **values):
    path = Path("out", folder, "result.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


def said(command, *arguments):
    command("report", "out", *arguments)
    return [arm["verdict"] for arm in report()["arms"][1:]]


def grid(arms, tuning=1):
    """`arms` gives each name its losses at each rate. The last `tuning` of them are under the tuning seeds."""
    made_up("out", {name: [loss for losses in rates.values() for loss in losses] for name, rates in arms.items()})
    sweep = Sweep.read(Path("out"))
    for arm, rates in zip(sweep.arms, arms.values(), strict=True):
        places = [(seed, lr, seed >= len(its) - tuning) for lr, its in rates.items() for seed in range(len(its))]
        arm.runs[:] = [Run(seed, run.folder, *rest) for run, (seed, *rest) in zip(arm.runs, places, strict=True)]
    sweep.write(Path("out"))


def test_a_missing_run_neither_counts_against_its_rate_nor_allows_a_verdict(ablate, command):
    sweep = ("backend=auto,reference", "lr_grid=[2e-3,2e-2]", "seeds=2", IN_PROCESS)
    baseline, _ = ablate(*sweep)
    assert baseline["lr"] == 2e-2
    for run in (run for run in baseline["runs"] if run["lr"] == 2e-2 and run["seed"]):  # one scored, and one tuning
        path = Path("out", run["folder"], "result.json")
        whole = path.read_text()
        for status in ("failed", "interrupted"):
            edit(run["folder"], status=status)
            assert said(command) == [None] and report()["arms"][0]["lr"] == 2e-2
            assert "not all the runs of backend=auto are in" in Path("out/report.md").read_text()
        path.write_text(whole)
    path.unlink()
    assert ablate(*sweep)[1]["verdict"] == UNDETECTED and report()["look"]["number"] == 1


@pytest.mark.parametrize("lost", ["failed", "interrupted"])
def test_only_the_arms_that_lack_a_run_wait_for_it(command, lost):
    made_up("out", {"a": BASE, "b": shifted(-1), "c": [*shifted(-1, 7), lost]})
    assert said(command) == ["better", None]
    alone = stats.ttest_rel(shifted(-1), BASE).pvalue
    assert report()["arms"][1]["difference"]["p"] / alone == pytest.approx(2 * 5 / 4)  # two arms, and a look at 4%


def test_a_seed_that_only_one_arm_has_leaves_the_design_incomplete(command):
    made_up("out", {"a": BASE, "b": shifted(-1, 7)})
    assert said(command) == [None] and report()["arms"][1]["withheld"] == "b has no run with seed=7"


def test_effects_wait_for_every_arm_of_the_grid(ablate, command):
    last = ablate("norm=rms,layer", "activation=relu,gelu", "seeds=2", IN_PROCESS)[-1]
    assert all(effect["verdict"] for effect in report()["groups"][0]["effects"])
    edit(last["runs"][0]["folder"], status="failed")
    assert said(command)[-1] is None
    assert [effect["verdict"] for effect in report()["groups"][0]["effects"]] == [None] * 3


@pytest.mark.parametrize(
    ("seconds", "odd", "reason"),
    [
        (None, {"precision": "bfloat16"}, "differ in precision"),
        (None, {"stopped": "by hand"}, "stopped early"),
        (None, {"metrics": {}}, "without val_loss"),
        (60, {"threads": 8}, "no equal budget"),
        (60, {"crowded": True}, "no equal budget"),
        (60, {"compiled": True}, "no equal budget, since some runs were compiled, and others eager"),
        (None, {"threads": 8, "crowded": True, "compiled": True}, None),
    ],
)
def test_a_run_that_had_other_conditions_withholds_the_verdict(command, seconds, odd, reason):
    made_up("out", {"a": BASE, "b": shifted(-1)})
    sweep = Sweep.read(Path("out"))
    for arm in sweep.arms:
        arm.settings["train.seconds"] = seconds
        edit(arm.runs[0].folder, precision="float32", threads=1)
    sweep.write(Path("out"))
    edit(sweep.arms[1].runs[0].folder, **odd)
    assert said(command) == [None if reason else "better"]
    assert reason is None or reason in report()["arms"][1]["withheld"]


def test_a_budget_of_time_can_compare_compiling_with_not_compiling(command):
    made_up("out", {"a": BASE, "b": shifted(-1)})
    sweep = Sweep.read(Path("out"))
    for arm, compiled in zip(sweep.arms, [False, True], strict=True):
        arm.settings.update({"train.seconds": 60, "compile": compiled})
        for run in arm.runs:
            edit(run.folder, compiled=compiled)
    sweep.write(Path("out"))
    assert said(command) == ["better"]


@pytest.mark.parametrize(
    ("diverged", "verdict", "p"), [(1, UNDETECTED, 1), (5, UNDETECTED, 2 / 2**5), (7, "worse", 2 / 2**7)]
)
def test_divergence_counts_against_an_arm_however_good_its_other_seeds(command, diverged, verdict, p):
    made_up("out", {"a": BASE, "b": ["diverged"] * diverged + shifted(-1)[diverged:]})
    assert said(command) == [verdict]
    assert report()["arms"][1]["difference"]["p"] == pytest.approx(min(1, p * 5 / 4), rel=1e-3)  # by the sign test
    assert not any(r"\textbf" in line for line in Path("out/report.tex").read_text().splitlines() if line[:2] == "b ")


def test_divergence_counts_against_the_baseline_too(command):
    made_up("out", {"a": ["diverged"] * 8, "b": BASE, "c": ["diverged"] * 7 + [1.0]})
    assert said(command) == ["better", None]


def test_the_tuning_seeds_choose_the_rate(command):
    rates = {1e-3: [*BASE, 2.0], 1e-2: [*shifted(-0.5), 2.1]}
    grid({"a": rates})
    command("report", "out")
    (arm,) = report()["arms"]
    assert (arm["lr"], arm["n"], arm["mean"]) == (1e-3, 8, pytest.approx(sum(BASE) / 8))


@pytest.mark.parametrize(("gain", "verdict"), [(0.5, UNDETECTED), (0.6, "better")])
def test_a_winner_must_beat_the_loser_at_the_losers_best_rate(command, gain, verdict):
    unlucky = {1e-3: [*BASE, 2.0], 1e-2: [*(loss - 0.5 for loss in BASE), 2.1]}
    grid({"a": unlucky, "b": {1e-3: [*BASE, 2.1], 1e-2: [*shifted(-gain), 2.0]}})
    assert said(command) == [verdict]


def test_a_grid_without_tuning_seeds_pays_for_its_rates(command):
    """Format 1 had none."""
    grid({"a": {1e-3: BASE, 1e-2: shifted(1)}, "b": {1e-3: BASE, 1e-2: shifted(-0.01)}}, tuning=0)
    assert said(command) == ["better"]
    arm = report()["arms"][1]
    alone = stats.ttest_rel(shifted(-0.01), BASE).pvalue
    assert (arm["lr"], arm["difference"]["p"] / alone) == (1e-2, pytest.approx(2 * 5 / 4))


def test_a_grid_over_each_seeds_own_checkpoint_runs_without_tuning_seeds(command):
    command("train", "-m", *TINY, "seed=0,1", "out=trained", IN_PROCESS)
    keys = ("pretrained=trained/${seed}", "train.steps=2", "device=cpu", "lr_grid=[1e-3,1e-2]", "seeds=2", "out=out")
    assert [run["seed"] for run in plugformer.ablate(*keys, dry_run=True, quiet=True).runs] == [0, 1, 0, 1]


def look_at(command, seeds, arms="ab"):
    """The number and the level of a look at so many seeds, in a folder that keeps its other files."""
    shutil.rmtree("out/runs", ignore_errors=True)
    made_up("out", {name: shifted(-index, seeds) for index, name in enumerate(arms)})
    command("report", "out")
    return report()["look"]["number"], pytest.approx(report()["look"]["level"])


def test_each_look_gets_a_share_of_what_the_earlier_ones_left(command):
    assert look_at(command, 3) == look_at(command, 3) == (1, 0.04)
    assert look_at(command, 6) == (2, 0.01 / 2)
    assert look_at(command, 7) == (3, 0.005 / 5)
    assert look_at(command, 3) == (1, 0.04)
    assert look_at(command, 7, "abc") == (4, 0.004 / 6)
    assert look_at(command, 4, "xy") == (1, 0.04)
    assert "look 1 at these arms" in Path("out/report.md").read_text()


def test_a_report_with_verdicts_and_no_record_was_one_look(command):
    """So it is in a folder of format 1."""
    look_at(command, 3)
    for seeds, look in ((3, (1, 0.04)), (6, (2, 0.005))):
        Path("out/looks.json").unlink()
        assert look_at(command, seeds) == look


def test_a_damaged_record_of_looks_is_not_taken_for_none(command):
    look_at(command, 3)
    Path("out/looks.json").write_text("{")
    assert "looks.json is damaged" in command("report", "out", status=2).err


def test_neither_a_dry_run_nor_another_metric_is_a_free_look(ablate, command):
    sweep = ("norm=rms,layer", IN_PROCESS)
    drawn = ablate(*sweep, "seeds=3")[1]["verdict"]
    looks = Path("out/looks.json").read_text()
    for keys, verdict in ((["seeds=3"], drawn), (["seeds=2"], None), (["seeds=3", "metric=bits_per_byte"], None)):
        assert (
            plugformer.ablate(*TINY, *sweep, *keys, "out=out", dry_run=True, quiet=True).arms[1]["verdict"] == verdict
        )
    assert drawn and Path("out/looks.json").read_text() == looks
    said(command, "metric=bits_per_byte")
    assert report()["look"] == {"number": 2, "level": pytest.approx(0.01 / 4)}
    ablate(*sweep, "seeds=4")
    assert report()["look"]["number"] == 3


def test_a_second_sweep_waits_for_the_first(command, monkeypatch):
    waiting = Event()
    monkeypatch.setattr(
        "plugformer.workflows.session.Terminal.note", lambda _, text: "Waiting" in text and waiting.set()
    )

    def first_sweep(holding):
        with sweep_lock(Path("out"), print):
            holding.set()
            return waiting.wait(60), results(), Path("out/sweep.json").exists()

    with ThreadPoolExecutor() as threads:
        first = threads.submit(first_sweep, holding := Event())
        holding.wait()
        command("ablate", *TINY, "seeds=1", "out=out")
    assert first.result() == (True, {}, False) and len(results()) == 1


@pytest.mark.parametrize("name", ["my\N{NO-BREAK SPACE}book.txt", "a\N{ZERO WIDTH JOINER}b\tc.txt"])
def test_the_command_in_the_report_names_the_file_exactly(command, name):
    Path(name).write_text(TEXT)
    data = ("data=text", f"data.path='{name}'", "train.length=16", "train.steps=1")
    command("ablate", *MODEL, *data, "seeds=1", "out=out")
    line = Path("out/report.md").read_text("utf-8").split("```sh\n")[-1].split("\n")[0]
    words = subprocess.run(["bash", "-c", f"printf '%s\\0' {line}"], capture_output=True, check=True).stdout
    assert words.decode().split("\0")[:-1] == shlex.split(report()["arms"][0]["command"])
    command(*words.decode().split("\0")[1:-1], "out=again")
    assert json.loads(Path("again/result.json").read_text())["metrics"]["val_loss"] == report()["arms"][0]["mean"]


def test_every_runs_notes_reach_every_report(command):
    rates = {1e-3: [2.0, 2.1, 2.0], 1e-2: [3.0, "diverged", 3.0]}
    grid({"a": rates, "b": rates})
    sweep = Sweep.read(Path("out"))
    replace(sweep, notes=["Warning: planned"]).write(Path("out"))
    notes = {run.folder: f"Warning: heard{index}" for index, run in enumerate(sweep.arms[1].runs)}
    for folder, note in notes.items():
        edit(folder, notes=[note])
    texts = [command("report", "out").out]
    texts += [
        Path("out", name).read_text() for name in ("report.md", "report.html", "report.tex", "report.json", "runs.csv")
    ]
    assert all(note in text for text in texts for note in ("Warning: planned", *notes.values()))
