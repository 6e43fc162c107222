import pytest

from plugformer.registry.contracts.parts import IGNORED
from plugformer.training.loop import train
from support.runs import job


def rows(*overrides):
    batch = job(*overrides).task.batch(0, 0, 20)
    return [{name: tensor[row].tolist() for name, tensor in batch.items()} for row in range(20)]


def test_reversal_targets_are_the_source_backwards():
    for row in rows("task=reverse"):
        source = row["source"][: sum(row["source_mask"])]
        assert [token for token in row["targets"] if token != IGNORED] == [*source[::-1], 1]
        assert row["inputs"][: len(source) + 1] == [0, *source[::-1]]


@pytest.mark.parametrize("length", [2, 9, 10])
def test_copy_scores_the_repeat_alone(length):
    half = length // 2
    for row in rows("task=copy", f"train.length={length}"):
        assert row["targets"] == [IGNORED] * (length - half) + row["inputs"][:half]
        assert row["inputs"][length - half :] == [0, *row["inputs"][: half - 1]]


def test_recall_asks_each_key_once_and_never_shows_the_answer_again():
    for row in rows("task=recall", "task.pairs=5", "train.length=30"):
        table = dict(zip(row["inputs"][0:10:2], row["inputs"][1:10:2], strict=True))
        assert len(table) == 5 and not table.keys() & set(table.values())
        assert sorted(filter(None, row["inputs"][10:])) == sorted(table)
        assert row["targets"] == [IGNORED] * 10 + [table.get(token, IGNORED) for token in row["inputs"][10:]]


@pytest.mark.parametrize(
    "task",
    [
        "task=reverse task.shortest=2 task.longest=4 task.symbols=6 positional=learned train.lr=0.005",
        "task=copy train.length=8 task.symbols=6",
    ],
)
def test_a_small_model_learns_them(task, tmp_path):
    keys = ("dim=32", "depth=2", "optimizer=muon", "train.steps=150", "train.batch_size=32", "task.examples=100")
    found = train(job(*task.split(), *keys), tmp_path)
    assert found["metrics"][found["headline"]] > 0.9


def test_parity_counts_the_ones_so_far():
    for row in rows("task=parity", "train.length=9"):
        assert row["targets"] == [row["inputs"][: i + 1].count(1) % 2 for i in range(9)]
