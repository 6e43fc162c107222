"""Text is read without replacement: each token once before any comes again."""

import json
import random
from collections import Counter
from itertools import pairwise

import pytest
import torch
from scipy.stats import chisquare

import plugformer
from plugformer.composition.config import configure
from plugformer.data.epochs import shuffled_indices, window_starts
from plugformer.training.job import Job

FIRST = 0x4E00


def distinct_text(first, count):
    """No character comes twice, so a token says where in the text it lies."""
    return "".join(chr(FIRST + first + index) for index in range(count))


def task_of(*overrides):
    return Job.prepare(configure(["dim=8", "heads=2", "depth=1", *overrides])).task


def rows_of(task, steps, size, key, seed=0):
    batches = (task.batch(seed, step, size) for step in range(steps))
    return [task.tokenizer.text(row[row >= 0].tolist()) for batch in batches for row in batch[key]]


@pytest.mark.parametrize("size", [1, 2, 3, 10, 64, 65, 1000])
def test_each_epoch_is_a_permutation(size):
    order = shuffled_indices(size, 7, 0, 3 * size).view(3, size)
    assert order.sort().values.tolist() == [list(range(size))] * 3
    assert size < 10 or not torch.equal(order[0], order[1])
    assert torch.equal(shuffled_indices(size, 7, size - 1, 2), order.flatten()[size - 1 : size + 1])


def test_every_pair_of_items_is_as_likely_to_come_first():
    firsts = Counter(tuple(shuffled_indices(7, seed, 0, 2).tolist()) for seed in range(4200))
    assert len(firsts) == 42
    assert chisquare(list(firsts.values())).pvalue > 0.001


def test_only_the_last_two_windows_of_an_epoch_repeat_anything():
    draw = random.Random(0)
    for _ in range(200):
        length = draw.randint(1, 12)
        tokens = draw.randint(length, 150)
        rows = tokens // length + 1
        for starts in window_starts(tokens, length, draw.randrange(99), 0, 4 * rows).view(4, rows).tolist():
            assert {start + offset for start in starts for offset in range(length)} == set(range(tokens))
            assert all(later - start == length for start, later in pairwise(sorted(starts[:-2])))


def test_a_corpus_of_a_trillion_tokens_needs_no_table_of_its_windows():
    starts = window_starts(10**12, 1000, 0, 5 * 10**8, 64)
    assert len(set(starts.tolist())) == 64
    assert 0.3e12 < starts.double().mean() < 0.7e12


def test_one_pass_of_lm_scores_every_token_once(tmp_path):
    (tmp_path / "a.txt").write_text(distinct_text(0, 1280 + 1), "utf-8")
    (tmp_path / "b.txt").write_text(distinct_text(2000, 100), "utf-8")
    data = "data=text", f"data.path={tmp_path}/a.txt", f"data.validation_path={tmp_path}/b.txt", "train.length=16"
    rows = rows_of(task_of(*data), 20, 4, "targets")
    assert "".join(sorted(rows)) == distinct_text(1, 1280)
    assert sorted(rows) != rows != rows_of(task_of(*data), 20, 4, "targets", seed=1)
    at_random = rows_of(task_of(*data, "task.replacement=true"), 20, 4, "targets")
    assert len(set("".join(at_random))) / 1280 == pytest.approx(1 - 1 / torch.e, abs=0.08)


def test_one_pass_of_mlm_reads_every_token_once(tmp_path):
    (path := tmp_path / "a.txt").write_text(distinct_text(0, 1280), "utf-8")
    data = plugformer.component("data", "text", path=str(path), validation=0.5)
    task = plugformer.component(
        "task", "mlm", data=data, tokenizer=plugformer.component("tokenizer", "char"), length=16
    )
    batches = [task.batch(0, step, 4) for step in range(10)]
    ids = torch.cat([batch["targets"].where(batch["targets"] >= 0, batch["inputs"]) for batch in batches])
    assert "".join(sorted(task.tokenizer.decode(ids.flatten().tolist()))) == distinct_text(0, 640)


@pytest.mark.parametrize("size", [1, 5])
def test_a_mixture_reads_each_source_in_epochs_and_by_its_weight(tmp_path, size):
    overrides = ["data=mixture", "train.length=8"]
    for number, (name, weight) in enumerate({"a": 5, "b": 2, "c": 3}.items()):
        (tmp_path / f"{name}.txt").write_text(distinct_text(1000 * number, 1000), "utf-8")
        overrides += [f"data.sources.{name}.path={tmp_path}/{name}.txt", f"data.sources.{name}.weight={weight}"]
    text = "".join(rows_of(task_of(*overrides), 200 // size, size, "targets"))
    assert len(set(text)) == len(text) == 1600
    assert Counter((ord(character) - FIRST) // 1000 for character in text) == {0: 800, 1: 320, 2: 480}


def test_a_mixture_of_conversations_is_read_in_epochs(tmp_path):
    overrides = ["task=chat", "data=mixture"]
    for name in "ab":
        rows = [{"prompt": f"{name}{number}?", "completion": f"{name}{number}."} for number in range(20)]
        (tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))
        overrides.append(f"data.sources.{name}.path={tmp_path}/{name}.jsonl")
    replies = Counter(rows_of(task_of(*overrides), 24, 3, "targets"))
    assert list(replies.values()) == [2] * 36
