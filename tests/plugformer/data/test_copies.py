"""Copies of an example stay on one side of a split, and repeats that are no leak change nothing."""

import random

import pytest
import torch

import plugformer
from plugformer.data.readers.copies import example_key, without_held_out
from plugformer.registry.contracts.data import Example
from support.runs import job, json_lines, table, write

pytestmark = pytest.mark.usefixtures("workplace")
LABELLED, MESSAGES = ("text", "label"), ("messages",)


def split(rows, fields=LABELLED, **options):
    path = json_lines("a.jsonl", [dict(zip(fields, row, strict=True)) for row in rows])
    sides = plugformer.component("data", "jsonl", path=path, **options).examples(fields)
    return [[example.values for example in side] for side in sides]


def examples(rows):
    return [Example(row, f"line {number}") for number, row in enumerate(rows, 1)]


def talk(*texts):
    return ([{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)],)


def test_without_copies_the_lowest_draws_are_held_out():
    rows, draw = [(f"text {n}", n % 2) for n in range(200)], random.Random(0).random
    lowest = [row for _, row in sorted((draw(), row) for row in rows)[:20]]
    assert split(rows) == [[row for row in rows if (row in lowest) == held] for held in (False, True)]


@pytest.mark.parametrize("seed", range(10))
def test_copies_stay_on_one_side_and_nothing_is_lost(seed):
    draw = random.Random(seed)
    rows = [(f"text {n}", draw.randrange(2)) for n in range(100) for _ in range(draw.randint(1, seed + 2))]
    rows += [("spam", 0)] * 40 * (seed % 3)
    draw.shuffle(rows)
    training, validation = split(rows)
    assert {text for text, _ in training}.isdisjoint(text for text, _ in validation)
    assert sorted(training + validation) == sorted(rows)
    assert len(validation) == pytest.approx(len(rows) / 10, abs=1.5)


@pytest.mark.parametrize(
    ("fields", "one", "other", "same"),
    [
        (LABELLED, ("a  caf\u00e9 ", 0), ("a cafe\u0301", 1), True),
        (LABELLED, (12, 0), ("12", 0), True),
        (("text", "pair", "score"), ("a", "b", 1), ("a", "b", 2), True),
        (("text", "pair", "label"), ("a", "b", 1), ("a", "c", 1), False),
        (("text", "pair", "label"), ("a b", "c", 1), ("a", "b c", 1), False),
        (("source", "target"), ("a", "x"), ("a", "y"), True),
        (("source", "target"), ("a", "x"), ("b", "x"), False),
        (("words", "tags"), (["a", "b"], ["O", "O"]), ("a b", "O X"), True),
        (MESSAGES, talk("q", "a"), talk("q", "b"), True),
        (MESSAGES, talk("hi", "hello", "q", "a"), talk("hi", "hello", "r", "a"), False),
        (("question", "answer"), ("q", "a"), ("q", "b"), True),
        (
            ("label", "signal"),
            (0, torch.arange(2000)),
            (0, torch.arange(2000).where(torch.arange(2000) != 999, 0)),
            False,
        ),
    ],
)
def test_what_counts_as_a_copy(fields, one, other, same):
    assert (example_key(Example(one, ""), fields) == example_key(Example(other, ""), fields)) == same


def test_images_with_the_same_bytes_stay_on_one_side():
    for n in range(60):
        write(f"d/{'ab'[n // 30]}/{n}.png", f"picture {n % 30}")
    sides = plugformer.component("data", "images", path="d").examples(("image", "label"))
    training, validation = ({example.values[0].read_text() for example in side} for side in sides)
    assert (len(training), len(validation), len(training | validation)) == (27, 3, 30)


def test_repeated_pairs_stay_on_one_side_and_the_fingerprint_says_so():
    files = {key: write(key, "".join(f"{key} {n % 30}\n" for n in range(60))) for key in ("source", "target")}
    grouped, plain = (plugformer.component("data", "pairs", **files, as_is=as_is) for as_is in (False, True))
    for data, apart in ((grouped, True), (plain, False)):
        training, validation = ({example.values for example in side} for side in data.examples(("source", "target")))
        assert training.isdisjoint(validation) == apart
    assert grouped.fingerprint() != plain.fingerprint()


def test_a_conversation_stays_with_those_that_continue_it():
    rows = [talk(*[f"turn {turn} of {n}" for turn in range(length)]) for n in range(40) for length in (2, 4, 6)]
    training, validation = ({row[0][0]["content"] for row in side} for side in split(rows, MESSAGES))
    assert (len(training), len(validation), len(training | validation)) == (36, 4, 40)


def test_a_few_prompts_with_many_replies_are_split_by_their_replies():
    rows = [talk(f"joke about {n % 3}", f"joke {n}") for n in range(60)] * 2
    training, validation = ({row[0][1]["content"] for row in side} for side in split(rows, MESSAGES))
    assert (len(training), len(validation), len(training | validation)) == (54, 6, 60)


@pytest.mark.parametrize(("inputs", "labels"), [(1, 1), (4, 2), (26, 26)])
def test_inputs_from_a_small_set_are_split_as_they_come(inputs, labels):
    rows = [(f"input {n % inputs}", n % labels) for n in range(300)]
    training, validation = split(rows)
    assert [training, validation] == split(rows, as_is=True)
    kept, [note] = without_held_out(examples(training), examples(validation), LABELLED)
    assert (len(kept), "small set" in note) == (270, True)


def test_two_samples_of_a_small_set_are_no_leak():
    draw = random.Random(0)
    sums = [(f"{a}+{b}", (a + b) % 10) for a in range(10) for b in range(10)]
    training, validation = (examples(draw.choices(sums, k=count)) for count in (1000, 300))
    assert without_held_out(training, validation, LABELLED)[0] == training


def test_training_examples_that_validate_are_left_out():
    training = examples([("a", 0), ("b", 1), ("c", 0), ("b", 0)])
    kept, [note] = without_held_out(training, examples([("b", 0), ("d", 1)]), LABELLED)
    assert [example.values for example in kept] == [("a", 0), ("c", 0)]
    assert "Left out 2 training example(s)" in note and "line 2 has the input of line 1" in note
    assert without_held_out(training, examples([("d", 1)]), LABELLED) == (training, [])


@pytest.mark.parametrize("inputs", [2, 40])
def test_one_file_as_both_splits_is_refused(inputs):
    rows = examples([(f"input {n % inputs}", n % 2) for n in range(40)])
    with pytest.raises(plugformer.InputError, match="Every training example is in the validation data"):
        without_held_out(rows, rows, LABELLED)


@pytest.mark.parametrize(("words", "times"), [(1, 1), (1, 5), (20, 2)])
def test_a_file_full_of_copies_does_not_pass_for_a_small_set(words, times):
    rows = [(f"review{n} " * words, n % 2) for n in range(40)]
    with pytest.raises(plugformer.InputError, match="Every training example is in the validation data"):
        without_held_out(examples(rows * 5), examples(rows[::-1] * times), LABELLED)


ROWS = [(f"review {n}", "ab"[n % 2]) for n in range(50)]


class Given(plugformer.ExampleData):
    def __init__(self, *, start: int):
        self.start = start

    def examples(self, fields):
        return examples(ROWS[:40]), examples(ROWS[self.start :])


@pytest.mark.parametrize("source", ["csv", "folder", "plugin"])
def test_a_run_keeps_a_given_validation_split_out_of_training(source):
    plugformer.register("data", "given", Given)

    def training_size(start, *more):
        """The first 40 rows train, and those from `start` on validate."""
        table("d/train.csv", ROWS[:40], ",")
        table("d/Dev.csv", ROWS[start:], ",")
        keys = {
            "csv": ("data=csv", "data.path=d/train.csv", "data.validation_path=d/Dev.csv"),
            "folder": ("data=csv", "data.path=d"),
            "plugin": ("data=given", f"data.start={start}"),
        }
        return job("task=classify", *keys[source], *more).task.training_size

    assert [training_size(40), training_size(37), training_size(0, "allow_overlap=true")] == [40, 37, 40]
    with pytest.raises(plugformer.InputError, match="Every training example is in the validation data"):
        training_size(0)
