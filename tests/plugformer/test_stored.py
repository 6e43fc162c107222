"""Folders that each stored format has written must open in every later release. Never edit those in tests/stored."""

import json
import shutil
from pathlib import Path

import pytest

STORED = Path(__file__).parents[1] / "stored"


@pytest.fixture(params=sorted(folder.name for folder in STORED.iterdir()), autouse=True)
def stored(request, tmp_path):
    shutil.copytree(STORED / request.param, tmp_path, dirs_exist_ok=True)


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
