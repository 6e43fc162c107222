"""A finished run, resumed with more steps, is the run that had so many from the start."""

import shutil
from pathlib import Path

import pytest

import plugformer
from plugformer.training.folder import claim
from support.runs import assert_same_weights, result, trained

pytestmark = pytest.mark.usefixtures("workplace")
KEPT = ("train.warmup=2", "train.extendable=true", "dropout=0.1")


@pytest.mark.parametrize(
    "keys", [[], ["optimizer=muon", "schedule.decay=0.25"], ["schedule=constant"], ["schedule=inverse_sqrt"]]
)
def test_it_equals_an_unbroken_run_however_often_it_is_extended(keys):
    for steps in (12, 13, 30):
        extended = trained(*KEPT, *keys, f"train.steps={steps}", "eval.every=4", "out=a", "resume=true")
        unbroken = trained("train.warmup=2", "dropout=0.1", *keys, f"train.steps={steps}", "eval.every=4")
        assert_same_weights("a", unbroken.folder)
        for key in ("curve", "validations", "best", "tokens", "metrics"):
            assert extended.result[key] == unbroken.result[key]
    assert result("a/before-extension/steps-12")["steps"] == 12
    scored = plugformer.evaluate("pretrained=a/before-extension/steps-13")["val_loss"]
    assert scored == pytest.approx(result("a/before-extension/steps-13")["metrics"]["val_loss"])


def test_only_the_steps_from_the_decay_on_are_taken_again():
    class Counter(plugformer.Callback):
        def on_start(self, run):
            starts.append(run.step)

    starts = []
    for steps in (20, 40):
        trained(*KEPT, "schedule.decay=0.25", f"train.steps={steps}", "out=a", "resume=true", callbacks=[Counter()])
    assert starts == [0, 16]  # the rate of step 15, counted from 0, is the last at the peak


def test_an_extension_that_is_cut_off_can_be_asked_for_again(monkeypatch):
    trained(*KEPT, "train.steps=12", "out=a")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(claim, "write_json", lambda *_: 1 / 0)
        trained(*KEPT, "train.steps=20", "out=a", "resume=true")
    trained(*KEPT, "train.steps=20", "out=a", "resume=true")
    assert_same_weights("a", trained(*KEPT, "train.steps=20").folder)
    assert result("a/before-extension/steps-12")["status"] == "completed"


def test_a_run_that_breaks_off_just_before_its_decay_still_keeps_that_state():
    class Breaker(plugformer.Callback):
        def on_step(self, run, figures):
            assert run.step != 16

    keys = *KEPT, "schedule.decay=0.25", "train.steps=20", "out=a", "resume=true"
    with pytest.raises(AssertionError):
        trained(*keys, callbacks=[Breaker()])
    trained(*keys)
    assert Path("a/before-decay/step-16").is_dir()


def test_what_cannot_be_extended_is_refused_and_loses_nothing():
    for keys, message in [([], r"Add train\.warmup=0"), (["train.warmup=1", "schedule=cosine"], "schedule=cosine")]:
        with pytest.raises(plugformer.ConfigError, match=message):
            trained("train.extendable=true", *keys)
    before = trained(*KEPT, "train.steps=12", "out=a").result
    for keys, message in [(["train.steps=11"], "steps was 12"), (["train.steps=20", "seed=1"], "seed was 0")]:
        with pytest.raises(plugformer.ConfigError, match=message):
            trained(*KEPT, *keys, "out=a", "resume=true")
    shutil.rmtree("a/before-decay")
    with pytest.raises(plugformer.ConfigError, match=r"only if it had train\.extendable=true"):
        trained(*KEPT, "train.steps=20", "out=a", "resume=true")
    assert result("a") == before
    assert Path("a/checkpoint").is_dir()
