"""`pretrained=RUN` means the run's final model, which a run that crashed, stopped or diverged does not have."""

import math
import os
import signal

import pytest
import torch

import plugformer
from support.runs import trained

pytestmark = pytest.mark.usefixtures("workplace")


class Ends(plugformer.Callback):
    def __init__(self, how):
        self.how = how

    def on_step(self, run, values):
        if run.step == 3:
            self.how(run)


def crash(run):
    raise RuntimeError("out of memory")


def interrupt(run):
    os.kill(os.getpid(), signal.SIGINT)


@torch.no_grad()
def diverge(run):
    for weight in run.model.parameters():
        weight.fill_(math.nan)


def end_by(how, *keys):
    try:
        trained("out=run", *keys, callbacks=Ends(how))
    except (Exception, KeyboardInterrupt):
        assert how is not diverge


@pytest.mark.parametrize(
    ("how", "fate"), [(crash, "has crashed"), (interrupt, "was interrupted after 3 steps"), (diverge, "diverged")]
)
def test_an_unfinished_run_is_refused_unless_its_checkpoint_is_named(cli, caplog, how, fate):
    end_by(how, "train.save_every=2", "eval.every=2")
    for command in (
        "eval",
        "train train.steps=1",
        "ablate train.steps=0 positional=rope,none",
        "generate --prompt a",
        "predict --prompt a",
        "export out=exported",
    ):
        name, *keys = command.split()
        message = cli(name, "pretrained=run", *keys, status=2).err
        assert fate in message and "name run/checkpoint or run/best" in message
    if how is interrupt:
        plugformer.load("run")
        assert fate in caplog.text
    else:
        with pytest.raises(plugformer.CheckpointError, match=fate):
            plugformer.load("run")
    cli("describe", "pretrained=run")
    for source in ("run/checkpoint", "run/best"):
        assert math.isfinite(plugformer.evaluate(f"pretrained={source}", quiet=True)["val_loss"])
    assert trained("pretrained=run/checkpoint").result["run"]["data"]["path"] == "text.txt"


def test_a_run_that_diverged_before_any_save_says_so():
    end_by(diverge)
    with pytest.raises(plugformer.CheckpointError, match=r"diverged.*It saved none"):
        plugformer.evaluate("pretrained=run")


def test_a_resumed_run_and_one_that_stopped_early_are_finished():
    end_by(interrupt)
    resumed = trained("out=run", "resume=true")
    stopped = trained("out=early", callbacks=Ends(lambda run: run.stop("it is good enough")))
    for run in (resumed, stopped):
        scored = plugformer.evaluate(f"pretrained={run.folder}", quiet=True)
        assert scored["val_loss"] == pytest.approx(run.metrics["val_loss"])
