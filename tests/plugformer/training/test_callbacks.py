"""Callbacks hear a run, may stop it, and change nothing."""

import json
from pathlib import Path

import optuna
import pytest
import torch
import wandb
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import plugformer
from support.runs import assert_same_weights, job, log_of, trained
from support.sweeps import TINY

pytestmark = pytest.mark.usefixtures("workplace")


class Listener(plugformer.Callback):
    def __init__(self, *, stop_at: int = 0, raise_at: int = 0):
        self.heard, self.stop_at, self.raise_at = [], stop_at, raise_at

    def on_start(self, run):
        self.heard.append(("start", run.step, None))

    def on_step(self, run, figures):
        self.heard.append(("step", run.step, figures))
        if run.step == self.stop_at:
            run.stop("enough")
        if run.step == self.raise_at:
            raise KeyError("mine")

    def on_validation(self, run, metrics):
        self.heard.append(("validation", run.step, metrics))

    def on_end(self, run, result):
        self.heard.append(("end", run.step, result))

    def close(self):
        self.heard.append(("close", None, None))


def test_it_hears_each_event_once_with_what_the_log_holds():
    run = trained("train.steps=3", "eval.every=2", callbacks=[listener := Listener()])
    order = [("start", 0), ("step", 1), ("step", 2), ("validation", 2), ("step", 3), ("validation", 3), ("end", 3)]
    assert [each[:2] for each in listener.heard] == [*order, ("close", None)]
    logged = [{key: line[key] for key in ("loss", "grad_norm", "lr")} for line in log_of(run.folder) if "loss" in line]
    assert [figures for event, _, figures in listener.heard if event == "step"] == logged
    assert (listener.heard[-3][2], listener.heard[-2][2]) == (run.metrics, run.result)


def test_one_that_runs_the_model_and_draws_numbers_changes_no_weight():
    class Meddler(plugformer.Callback):
        def on_step(self, run, figures):
            run.model.eval()(torch.randint(5, (2, 4))).logits.sum().backward()

    assert_same_weights(trained("dropout=0.2", callbacks=[Meddler()]).folder, trained("dropout=0.2").folder)


@pytest.mark.parametrize("keys", [[], ["eval.every=2"], ["train.steps=400"]])
def test_a_stopped_run_is_validated_once_saved_and_marked(keys):
    run = trained(*keys, callbacks=[Listener(stop_at=2)])
    assert (run.status, run.result["steps"], run.result["stopped"]) == ("completed", 2, "enough")
    assert [(line["step"], "loss" in line) for line in log_of(run.folder)][-2:] == [(2, True), (2, False)]
    assert len(run.result["validations"]) == 1
    assert plugformer.evaluate(f"pretrained={run.folder}")["val_loss"] == pytest.approx(run.metrics["val_loss"])


def test_a_registered_one_makes_an_arm_of_its_own_and_a_logger_does_not(registry):
    plugformer.register("callback", "listener", Listener)
    sweep = plugformer.ablate(*TINY, "seeds=1", "callbacks.listener=false,true", "callbacks.listener.stop_at=2")
    assert len({row["folder"] for row in sweep.runs}) == 2
    assert "stopped after 2 of 4 steps: enough" in (sweep.folder / "report.md").read_text()
    logged = plugformer.ablate(*TINY, "seeds=1", "callbacks.tensorboard=false,true", dry_run=True)
    assert len({row["folder"] for row in logged.runs}) == 1


def test_its_error_reaches_the_caller_and_loses_no_step():
    with pytest.raises(KeyError, match="mine"):
        trained("out=a", callbacks=[failing := Listener(raise_at=4)])
    trained("out=a", "resume=true", callbacks=[again := Listener()])
    assert (failing.heard[-1][0], again.heard[0][:2]) == ("close", ("start", 4))
    assert_same_weights("a", trained().folder)


def test_mistakes_are_named():
    with pytest.raises(plugformer.PluginError, match="on_step_end is never called"):
        type("Theirs", (plugformer.Callback,), {"on_step_end": lambda self: None})
    with pytest.raises(plugformer.ConfigError, match="instances"):
        trained(callbacks=[Listener])
    with pytest.raises(plugformer.ConfigError, match=r"callbacks\.wandb=true"):
        job("callback=wandb")
    with pytest.raises(plugformer.ConfigError, match="Did you mean 'project'"):
        job("callbacks.wandb.projet=a")


def test_check_fails_one_that_changes_a_weight(registry, cli):
    class Shrinker(plugformer.Callback):
        def on_step(self, run, figures):
            next(run.model.parameters()).data.mul_(0.9)

    plugformer.register("callback", "shrinker", Shrinker)
    plugformer.register("callback", "listener", Listener)
    assert "listening" in cli("check", "callback=shrinker", "data.validation=0.002", status=1).out
    assert "2 checks passed" in cli("check", "callbacks.listener=true", "data.validation=0.002").out


def test_tensorboard_gets_the_log():
    run = trained("callbacks.tensorboard=true", "train.tensorboard=true")
    events = EventAccumulator(str(run.folder / "tensorboard")).Reload().Scalars("grad_norm")
    assert [[event.step, event.value] for event in events] == run.result["grad_norms"]


def test_wandb_gets_the_log_and_a_resumed_run_keeps_its_id(monkeypatch):
    logged, log = [], wandb.Run.log
    monkeypatch.setattr(wandb.Run, "log", lambda self, data: (logged.append((self.id, data)), log(self, data)))
    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(Path("wandb-home").resolve()))
    keys = "out=a", "resume=true", "callbacks.wandb.mode=offline", "callbacks.wandb.project=trial"
    try:
        with pytest.raises(KeyError):
            trained(*keys, callbacks=[Listener(raise_at=3)])
        trained(*keys)
    finally:
        wandb.teardown()
    assert [data for _, data in logged] == json.loads(json.dumps(log_of("a")))
    (run_id,) = {its for its, _ in logged}
    written = b"".join(path.read_bytes() for path in Path("a/wandb").glob(f"offline-run-*/run-{run_id}.wandb"))
    assert all(word in written for word in (b"trial", b"grad_norm", b"val_loss", b"completed"))


def test_optuna_prunes_through_one():
    class Pruning(plugformer.Callback):
        def __init__(self, trial):
            self.trial = trial

        def on_validation(self, run, metrics):
            self.trial.report(metrics["val_loss"], run.step)
            if self.trial.should_prune():
                raise optuna.TrialPruned

    def objective(trial):
        rate = trial.suggest_float("lr", 1e-6, 1e-1)
        return trained(f"train.lr={rate}", "eval.every=2", callbacks=[Pruning(trial)]).metrics["val_loss"]

    study = optuna.create_study(pruner=optuna.pruners.MedianPruner(n_startup_trials=1))
    for rate in (1e-2, 1e-6):
        study.enqueue_trial({"lr": rate})
    study.optimize(objective, n_trials=2)
    assert [(trial.state.name, trial.last_step) for trial in study.trials] == [("COMPLETE", 6), ("PRUNED", 2)]
