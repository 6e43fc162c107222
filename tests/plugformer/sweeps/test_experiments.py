import pytest

from support.sweeps import report


@pytest.mark.parametrize(("name", "runs"), [("demo", 9), ("warmup", 12), ("gated", 16), ("recall", 9)])
def test_each_bundled_experiment_can_start(command, name, runs):
    assert f"{runs} to run" in command("ablate", f"experiment={name}", "--dry-run").out


def test_alibi_extrapolates_in_a_smaller_demo(command):
    smaller = ("dim=32", "depth=1", "train.steps=80", "train.length=16", "eval.lengths=[64]", "data.validation=0.02")
    command("ablate", "experiment=demo", "positional=sinusoidal,alibi", *smaller, "metric=val_loss@64", "out=out")
    alibi = report()["arms"][1]
    assert alibi["verdict"] == "better"
    assert alibi["mean"] == pytest.approx(alibi["metrics"]["val_loss"]["mean"], abs=0.05)
