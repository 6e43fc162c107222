"""`train.freeze`."""

import re

import pytest
import torch

import plugformer
from plugformer.training.trainer import Trainer
from support import assert_close
from support.runs import job, trained, weights
from support.sweeps import DATA

pytestmark = pytest.mark.usefixtures("workplace")


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
@pytest.mark.parametrize(
    ("patterns", "frozen"),
    [
        ("[embedding,decoder.layers.1]", r"embedding\.|decoder\.layers\.1\."),
        ("[*.attention]", r".*\.attention\."),
        ("['decoder.layers.[0-1]']", r"decoder\.layers\.[01]\."),
        ("['*','!head','!*norm*']", r"(?!head|.*norm)"),
    ],
)
def test_just_what_is_named_stays_as_it_was(optimizer, patterns, frozen):
    keys = "depth=11", "layers.1.feedforward=moe", "layers.1.feedforward.bias_rate=0.1", f"optimizer={optimizer}"
    before = weights(trained(*keys, "train.steps=0").folder)
    after = weights(trained(*keys, "train.steps=2", f"train.freeze={patterns}").folder)
    unchanged = {name for name in before if torch.equal(before[name], after[name])}
    assert unchanged == {name for name in before if re.match(frozen, name)}


def test_the_rest_gets_the_gradients_that_it_had():
    whole, part = (Trainer(job(*DATA, f"train.freeze={patterns}")) for patterns in ("[]", "[embedding,head,*.key]"))
    for trainer in (whole, part):
        trainer.backward(trainer.job.task.batch(0, 0, 4), 0)
    for name, ours in part.model.named_parameters():
        if ours.requires_grad:
            assert_close(ours.grad, whole.model.get_parameter(name).grad)
    assert len(part.trainable) == len(whole.trainable) - 3


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (["train.freeze=[embeding]"], "Did you mean 'embedding'"),
        (["train.freeze=[attention]"], r"Did you mean '\*\.attention'"),
        (["train.freeze=[head]", "head.tied=true"], "A tied head"),
        (["train.freeze=[*]"], "nothing to train"),
        (["train.freeze=['!head']"], "takes nothing back"),
    ],
)
def test_mistakes_are_named(keys, message):
    with pytest.raises(plugformer.ConfigError, match=message):
        job(*DATA, *keys)
