"""`seed` governs NumPy's generator and Python's, as it does PyTorch's."""

import random

import numpy as np
import pytest
import torch

import plugformer
from plugformer.components.seeds import generator_states, stream
from support.runs import TINY, assert_same_weights, weights

RUN = (*TINY, "task=shuffled", "norm=shaken", "train.steps=4", "train.batch_size=2", "train.length=8")


def noise():
    return np.random.rand() + random.random()


@pytest.fixture(autouse=True)
def draws(registry, workplace):
    """What the parts have drawn, by where."""
    drawn = {}

    def draw(where):
        drawn.setdefault(where, []).append(value := noise())
        return value

    class Shaken(torch.nn.Module):
        def __init__(self, dim: int):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.full((dim,), 1 + draw("built")))

        def forward(self, x):
            return self.weight * x * (1 + draw("step" if self.training else "validation"))

    class Shuffled(registry["task"]["copy"].cls):
        def __init__(self, length: int):
            super().__init__(length, examples=4)
            self.offset = int(1e6 * draw("data"))

        def batch(self, seed, step, size):
            return super().batch(self.offset, int(1e6 * draw("batch")), size)

        def validation(self, size):
            return (super(Shuffled, self).batch(0, int(1e6 * draw("held out")), size) for _ in range(2))

    plugformer.register("norm", "shaken", Shaken)
    plugformer.register("task", "shuffled", Shuffled)
    return drawn


def train(*overrides, **keywords):
    noise()  # the caller's own draws must not matter
    return plugformer.train(*RUN, *overrides, quiet=True, **keywords)


def test_draws_follow_the_seed_and_all_seeds_share_their_data(draws):
    drawn = []
    for index, seed in enumerate((0, 0, 1)):
        draws.clear()
        train(f"seed={seed}", f"out={index}")
        drawn.append(dict(draws))
    assert drawn[0] == drawn[1]
    assert_same_weights("0", "1")
    differs = {where for where in draws if drawn[0][where] != drawn[2][where]}
    assert differs == {"built", "step", "validation", "batch"} and draws.keys() - differs == {"data", "held out"}


def test_a_constructors_draws_follow_the_seed():
    def first(seed):
        return plugformer.build("dim=16", "depth=1", "norm=shaken", f"seed={seed}").decoder.final_norm.weight[0]

    assert first(0) == first(0) != first(1)


def test_the_callers_generators_are_left_as_they_were():
    before = generator_states()
    plugformer.train(*RUN, "out=a", quiet=True)
    plugformer.evaluate("pretrained=a", quiet=True)
    assert generator_states() == before


def test_a_run_resumes_to_the_same_weights_and_score():
    class Interrupt(plugformer.Callback):
        def on_step(self, run, figures):
            if run.step == 2:
                raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train("out=a", callbacks=Interrupt())
    assert train("out=a", "resume=true").metrics == train("out=b", "eval.every=1").metrics
    assert_same_weights("a", "b")


def test_a_recomputed_layer_draws_what_it_drew_before():
    train("out=a")
    train("out=b", "train.activation_checkpointing=true")
    torch.testing.assert_close(weights("a"), weights("b"))


def test_a_sweeps_runs_equal_single_runs(each_executor):
    runs = plugformer.multirun(*RUN, "threads=1", "seed=0,1,2", "out=a", quiet=True)
    assert [run.metrics for run in runs] == [train(f"seed={n}", f"out={n}", "threads=1").metrics for n in range(3)]


def test_generation_follows_its_seed():
    model = plugformer.build("dim=16", "depth=1", "norm=shaken")
    scores = [model.generate([[1, 2]], 3, seed=seed)[0].score for seed in (0, 0, 1)]
    assert scores[0] == scores[1] != scores[2]


def test_numpy_does_not_repeat_pytorchs_draws():
    with stream("any"):
        ours, theirs = torch.randint(2**16, (64,)).tolist(), (np.frombuffer(np.random.bytes(512), np.uint32) % 2**16)
    assert len(set(ours) & set(theirs.tolist())) < 4
