"""Ladders, from the command line to the report."""

import csv
import json
import re
from pathlib import Path

import pytest

import plugformer
from plugformer.sweeps.reporting.formats import page
from support.sweeps import DATA, report, results

BASE = ("depth=1", "heads=2", "device=cpu", *DATA, "train.batch_size=4", "out=out")
LADDER = (*BASE, "ladder.dim=[8,16,32]", "ladder.train.steps=[2,3,4]")


def stored(arm):
    return [json.loads(Path("out", run["folder"], "result.json").read_text()) for run in arm["runs"]]


def plant(worth):
    """Replace each loss by a law's, at `worth` times its FLOPs in the second arm. That arm is twice as slow."""
    for index, arm in enumerate(report()["arms"]):
        for run, result in zip(arm["runs"], stored(arm), strict=True):
            flops = result["flops"] * (worth(result["flops"]) if index % 2 else 1)
            result["metrics"]["val_loss"] = 1 + 20 * flops**-0.2 + 1e-4 * (run["seed"] * (index + 1) % 3)
            result["seconds"] = result["flops"] / 1e6 * (1 + index % 2) / result["ranks"]
            Path("out", run["folder"], "result.json").write_text(json.dumps(result))


@pytest.mark.writes_figures
def test_a_ladder(command, monkeypatch):
    given = *LADDER, "activation=swiglu,relu", "match=parameters", "parametrization=mup"
    planned = float(re.search(r"takes (\S+) FLOPs in all", command("ablate", *given, "--dry-run").out)[1])
    assert not Path("out").exists()
    command("ablate", *given)
    arms = report()["arms"]
    assert [(arm["size"], arm["verdict"] == "baseline") for arm in arms] == [
        (f"dim={dim} train.steps={steps}", first)
        for dim, steps in [(8, 2), (16, 3), (32, 4)]
        for first in (True, False)
    ]
    assert sum(result["flops"] for arm in arms for result in stored(arm)) == pytest.approx(planned, rel=0.005)
    for baseline, arm in zip(arms[::2], arms[1::2], strict=True):
        assert arm["parameters"] == pytest.approx(baseline["parameters"], rel=0.01)
        assert stored(arm)[0]["model"]["parametrization"] == {"name": "mup", "base_dim": 8, "base_heads": 2}
    assert {row["dim"] for row in csv.DictReader(Path("out/runs.csv").read_text().splitlines())} == {"8", "16", "32"}

    before = results()
    assert "6 to run and 18 already" in command("ablate", *given, "seeds=4", "--dry-run").out
    assert results() == before

    plant(lambda flops: 1.5)
    assert "holds" in command("report", "out").out
    baseline, arm = report()["scaling"]
    assert (baseline["overrides"], baseline["compute_multiplier"]) == (["activation=swiglu"], 1)
    assert (arm["overrides"], arm["trend"], arm["extrapolated"]) == (["activation=relu"], "holds", True)
    assert 1.49 < arm["ci_low"] <= arm["compute_multiplier"] <= arm["ci_high"] < 1.51
    assert arm["by_time"]["compute_multiplier"] == pytest.approx(0.75, rel=0.01)
    assert [size["extrapolated"] for size in arm["sizes"]] == [False, False, True]

    for largest in arms[-2:]:  # the same work on eight devices, in an eighth of the time
        for run, result in zip(largest["runs"], stored(largest), strict=True):
            spread = {"ranks": 8, "seconds": result["seconds"] / 8}
            Path("out", run["folder"], "result.json").write_text(json.dumps(result | spread))
    assert "number of devices" in " ".join(command("report", "out").out.split())
    assert report()["scaling"][1]["by_time"]["compute_multiplier"] == pytest.approx(0.75, rel=0.01)

    plant(lambda flops: 3 * (flops / 1e6) ** -0.2)
    monkeypatch.setattr(page, "MOST_PLOTTED_GROUPS", 1)
    command("report", "out")
    assert report()["scaling"][1]["trend"] == "fades"
    assert all("fades" in Path("out", name).read_text() for name in ("report.md", "report.tex", "report.html"))
    assert {"activation=relu", "extrapolated"} <= {
        *re.findall(">([^<]+)<", Path("out/report-figures/ladder-multipliers.svg").read_text())
    }

    monkeypatch.setattr(page, "MOST_PLOTTED_GROUPS", 0)
    plant(lambda flops: 1e-3 if flops == arms[1]["flops"] else 1.5)
    assert "the other sizes point the opposite way" in " ".join(command("report", "out").out.split())

    for status, reason in (("failed", "are in (1 failed)"), ("diverged", "would flatter it")):
        Path("out", arms[-1]["runs"][0]["folder"], "result.json").write_text(
            json.dumps({"status": status, "metrics": {}})
        )
        command("report", "out")
        assert reason in report()["scaling"][1]["declined"]

    for run in arms[-1]["runs"]:
        Path("out", run["folder"], "result.json").write_text(json.dumps({"status": "diverged", "metrics": {}}))
    assert "No multiplier for activation=relu: a curve needs 3 sizes" in command("report", "out").out
    assert [report()["scaling"][1][key] for key in ("compute_multiplier", "ci_low", "ci_high", "trend")] == [None] * 4


def test_a_rate_is_carried_up_from_the_smallest_size(command):
    given = *BASE, "ladder.dim=[16,8]", "train.steps=6", "parametrization=mup", "seeds=1", "carry_lr=true"
    assert "7 to run" in command("ablate", *given, "lr_grid=[1e-5,3e-2,1e-4]").out
    large, small = report()["arms"]
    assert [run["lr"] for run in large["runs"]] == [3e-2] == [small["lr"]] and len(results()) == 3 + 3 + 1
    assert "0 to run" in command("ablate", *given, "lr_grid=[1e-5,3e-2,1e-4]").out


def test_no_rate_is_carried_up_until_the_smallest_size_is_whole(command):
    given = *BASE, "ladder.dim=[16,8]", "train.steps=2", "seeds=1", "carry_lr=true", "lr_grid=[1e-5,3e-2]"
    broken = "--plugin", "gain.py", "norm=gain", "norm.fault=raise", "hydra/launcher=basic"
    assert "wait for their learning rate" in command("ablate", *given, *broken, status=1).out
    assert [[run["status"] for run in arm["runs"]] for arm in report()["arms"]] == [["unfinished"], ["failed"] * 4]
    Path("mended").touch()
    command("ablate", *given, *broken)
    assert [(arm["n"], arm["lr"]) for arm in report()["arms"]] == [(1, 3e-2)] * 2


def test_sizes_that_are_scored_on_other_targets_get_no_multiplier(command):
    sizes = "ladder.dim=[8,16,32]", "ladder.data.validation=[0.1,0.2,0.3]", "train.steps=1"
    command("ablate", *BASE, *sizes, "norm=rms,layer", "seeds=1")
    assert "same targets" in report()["scaling"][1]["declined"]


def test_arms_at_equal_flops_are_not_called_unequal(command):
    printed = command("ablate", *BASE, "dim=8,16", "train.flops=4e6", "seeds=1").out
    assert "At train.flops=4e+06, dim=16 trained for" in printed and "Unequal" not in printed


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["ladder.dim=[8,16]", "ladder.max_length=[8,16,32]"], "ladder.dim has 2, ladder.max_length has 3"),
        (["ladder.dim=8,16"], "Write ladder.dim=[8,16]"),
        (["ladder.dim=8"], "needs a list"),
        (["ladder.dim=[8,8]"], "dim=8 twice"),
        (["ladder.dim=[8,16]", "dim=8"], "Keep one of the two"),
        (["ladder.seeds=[2,3]"], "whole sweep"),
        (["ladder.dmi=[8,16]"], "'dim'"),
        (["ladder.dim=[8,9]"], "dim=9"),
        (["ladder.dim=[8,16]", "carry_lr=true"], "lr_grid"),
    ],
)
def test_refusals(command, overrides, message):
    assert message in command("ablate", *BASE, *overrides, status=2).err
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("overrides", "added"),
    [
        (["parametrization.base_dim=4"], {"base_dim=4", "base_heads=2", "base_depth=1"}),
        (["architecture=encoder_decoder", "encoder.depth=3"], {"base_dim=8", "base_heads=2"}),
    ],
)
def test_the_base_is_taken_only_where_the_ladder_shows_it(workplace, overrides, added):
    given = "task=reverse", "depth=1", "heads=2", "ladder.dim=[8,16]", "parametrization=completep"
    for arm in plugformer.ablate(*given, *overrides, dry_run=True, quiet=True).arms:
        assert set(re.findall(r"base_\w+=\d+", arm["command"])) == added
