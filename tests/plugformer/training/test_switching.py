"""An optimizer that trains at one point and is scored at another, as schedule-free ones are."""

import pytest
import torch

import plugformer
from plugformer.conformance import LawBroken, checks
from support.runs import TINY, assert_same_weights, log_of, weights

RUN = (*TINY, "task=copy", "task.examples=4", "train.length=8", "optimizer=free", "schedule=constant", "train.warmup=0")
BETA = 0.9


class ScheduleFreeSGD(torch.optim.Optimizer):
    """Gradients are taken at y = (1 - BETA) z + BETA x, where x is the mean of the iterates z (Defazio et al. 2024)."""

    def __init__(self, parameters, lr):
        super().__init__(parameters, {"lr": lr, "training": False})
        self.count = 0

    def train(self):
        self._switch(True, 1 - BETA)

    def eval(self):
        self._switch(False, 1 - 1 / BETA)

    @torch.no_grad()
    def _switch(self, training, towards_z):
        (group,) = self.param_groups
        for y in group["params"] if group["training"] != training else ():
            y.lerp_(self.state[y].get("z", y), towards_z)
        group["training"] = training

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        assert group["training"]
        self.count += 1
        for y in group["params"]:
            z, share = self.state[y].setdefault("z", y.clone()), 1 / self.count
            y.lerp_(z, share).add_(y.grad, alpha=group["lr"] * (BETA * (1 - share) - 1))
            z.sub_(y.grad, alpha=group["lr"])


@pytest.fixture(autouse=True)
def made(registry, workplace):
    optimizers = []

    class Free(plugformer.Optimizer):
        default_lr = 0.5

        def create(self, parameters, lr):
            optimizers.append(ScheduleFreeSGD([each.parameter for each in parameters.named], lr))
            return optimizers[-1:]

    plugformer.register("optimizer", "free", Free)
    return optimizers


def train(*overrides, **keywords):
    return plugformer.train(*RUN, *overrides, quiet=True, **keywords)


def test_the_mean_of_the_iterates_is_scored_and_saved(made):
    iterates = []

    class Keep(plugformer.Callback):
        def on_step(self, run, figures):
            iterates.append({name: made[-1].state[p]["z"].clone() for name, p in run.model.named_parameters()})

    run = train("train.steps=4", "out=a", callbacks=Keep())
    for name, parameter in run.model.named_parameters():
        mean = torch.stack([each[name] for each in iterates]).mean(0)
        torch.testing.assert_close(weights("a")[name], mean)
        torch.testing.assert_close(parameter.detach(), mean)
    assert plugformer.evaluate("pretrained=a", quiet=True)["val_loss"] == pytest.approx(run.metrics["val_loss"])


@pytest.mark.parametrize("event", ["on_step", "on_validation"])
def test_validating_saving_and_resuming_change_nothing(event):
    def interrupt(self, run, figures):
        if run.step == 2:
            raise KeyboardInterrupt

    short = train("train.steps=2", "out=short")
    train("train.steps=4", "out=plain")
    watched = "train.steps=4", "eval.every=1", "train.save_every=1", "out=a"
    with pytest.raises(KeyboardInterrupt):
        train(*watched, callbacks=type("Interrupt", (plugformer.Callback,), {event: interrupt})())
    assert_same_weights("a", "short")
    train(*watched, "resume=true")
    assert_same_weights("a", "plain")
    assert [r["val_loss"] for r in log_of("a") if "val_loss" in r][1] == short.metrics["val_loss"]


def test_the_check_fails_an_optimizer_whose_state_is_not_saved(monkeypatch):
    (check,) = [c for c in checks("optimizer=free", "task=copy", "task.examples=2") if c.law.name == "resuming"]
    assert check() is None
    create = ScheduleFreeSGD.__init__

    def with_tensor_count(self, parameters, lr):
        create(self, parameters, lr)
        self.count = torch.tensor(0)

    monkeypatch.setattr(ScheduleFreeSGD, "__init__", with_tensor_count)
    with pytest.raises(LawBroken, match="when resumed after step 2"):
        check()
