"""Files that are named as splits are read as those splits, by every reader, and other names mean nothing."""

import gzip
import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import plugformer
from plugformer.registry.contracts.data import passages
from support.runs import job, json_lines, table, write

pytestmark = pytest.mark.usefixtures("workplace")


def folder(names, top="d"):
    """Each file holds its own name."""
    for name in names:
        write(f"{top}/{name}", f"<{name}>")
        if name.lower().endswith(".gz"):
            Path(top, name).write_bytes(gzip.compress(f"<{name}>".encode()))


def files_read(path="d", **options):
    texts = plugformer.component("data", "text", path=path, documents="file", **options).texts()
    return [sorted(passage.text[1:-1] for passage in passages(text)) for text in texts]


@pytest.mark.parametrize(
    ("training", "validation", "unread"),
    [
        (["train.txt"], ["test.txt"], []),
        (["TRAIN.TXT"], ["Test.txt"], ["README.md", "LICENSE", "prepare.py", "meta.json"]),
        (["train.txt.gz"], ["dev.txt.GZ"], ["test.txt.gz"]),
        (["wiki.train.raw"], ["wiki.valid.raw"], ["wiki.test.raw"]),
        (["train-00000-of-00002.txt", "train-00001-of-00002-3d4cd8309a71d403.txt"], ["test-00000-of-00001.txt"], []),
        (["train/a.txt", "train/test.txt"], ["val/train.txt"], ["test/c.txt"]),
        (["de/train.txt", "en/train.txt"], ["de/valid.txt", "en/valid.txt"], []),
        (["training/train.txt"], ["training/test.txt"], []),
        (["eng.train"], ["eng.testa"], ["eng.testb"]),
        (["trainSet.txt"], ["test data.txt"], []),
        (["train.txt"], ["dev_matched.txt", "dev_mismatched.txt"], ["test_matched.txt"]),
        (["a_train.txt"], ["b_val.txt"], []),
        (["trainfile.txt"], ["testfile.txt"], []),
        (["owt_train.txt"], ["wiki_val.txt"], []),
        (["my tales (train).txt"], ["my tales (eval).txt"], ["my tales (test).txt"]),
    ],
)
@pytest.mark.parametrize("path", ["d", "d/*"])
def test_names_are_honoured(training, validation, unread, path):
    folder([*training, *validation, *unread])
    assert files_read(path) == [training, validation]


@pytest.mark.parametrize(
    "names",
    [
        ["The Great Train Robbery.txt", "a test of faith.txt"],
        ["The_Great_Train_Robbery.txt", "a_test_of_faith.txt"],
        ["Emma.txt", "The Great Train Robbery.txt", "a test of faith.txt"],
        ["Emma.txt", "Night_Train.txt", "Acid_Test.txt", "contest.txt", "Val McDermid/1979.txt"],
        ["Emma.txt", "Train.txt", "A Test of Faith.txt"],
        ["train-0.txt", "train-1.txt"],
        ["test-0.txt", "test-1.txt"],
        ["train.py", "test.py", "model.py", "test_model.py"],
    ],
)
def test_other_names_are_no_splits(names):
    folder(names)
    training, validation = files_read()
    assert (sorted(training + validation), len(validation)) == (sorted(names), 1)


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (["train.txt", "test.txt", "extra.txt"], "extra.txt is named for no one split"),
        (["train.txt", "test.txt", "train_val.txt"], "train_val.txt is named for no one split"),
        (["train/a.txt", "test/a.txt", "unsup/a.txt"], "unsup/a.txt is named for no one split"),
        (["corpus.txt", "val.txt"], "corpus.txt is named for no one split"),
        (["en/corpus.txt", "en/test.txt", "de/corpus.txt"], "corpus.txt is named for no one split"),
        (["wiki.txt", "wiki_test.txt"], "wiki.txt is named for no one split"),
        (["val.txt", "test.txt"], "no file is named as training data"),
    ],
)
def test_what_is_ambiguous_is_refused(names, cause):
    folder(names)
    with pytest.raises(plugformer.InputError, match=f"named as held-out data, but .*{cause}"):
        files_read()
    assert sorted(name for side in files_read(as_is=True) for name in side) == sorted(names)


def test_other_keys_never_bring_the_test_split_in():
    folder(["train-0.txt", "train-1.txt", "val.txt", "test.txt"])
    folder(["corpus.txt", "val.txt"], "e")
    training = ["train-0.txt", "train-1.txt"]
    assert files_read(validation=0.5) == [training[:1], training[1:]]
    assert files_read(validation=1.0) == [[], ["val.txt"]]  # as `eval` asks
    assert files_read(validation_path="e/corpus.txt") == [training, ["corpus.txt"]]
    assert files_read(validation_path="d") == [training, ["val.txt"]]
    assert files_read(validation_path="d/train-1.txt") == [training[:1], training[1:]]
    assert files_read("e", validation_path="e/val.txt") == [["corpus.txt"], ["val.txt"]]


def arrow_table(split):
    return pytest.importorskip("pyarrow").table({"text": [split], "label": ["x"]})


def saved_by_datasets(split):
    table = arrow_table(split)
    write("d/dataset_dict.json", "{}")
    write(f"d/{split}/state.json", json.dumps({"_data_files": [{"filename": "data-00000-of-00001.arrow"}]}))
    with pytest.importorskip("pyarrow").ipc.new_stream(f"d/{split}/data-00000-of-00001.arrow", table.schema) as file:
        file.write_table(table)


WRITERS = {
    "jsonl": lambda split: write(f"d/{split}.jsonl", json.dumps({"text": split, "label": "x"})),
    "json": lambda split: write(f"d/{split}.json", json.dumps([{"text": split, "label": "x"}])),
    "csv": lambda split: write(f"d/{split}.csv", f"text,label\n{split},x\n"),
    "tsv": lambda split: write(f"d/{split}/part-0.tsv", f"label\ttext\nx\t{split}\n"),
    "conll": lambda split: write(f"d/en_ewt-ud-{split}.conll", f"{split} x\nagain y\n"),
    "parquet": lambda split: pytest.importorskip("pyarrow.parquet").write_table(
        arrow_table(split), f"d/{split}-00000-of-00001.parquet"
    ),
    "arrow": saved_by_datasets,
    "images": lambda split: write(f"d/{split}/x/{split}.png", ""),
}


@pytest.mark.parametrize("reader", WRITERS)
def test_every_reader_of_examples_goes_by_the_names(reader):
    write("d/README.md", "About the data.")
    for split in ("train", "validation", "test"):
        WRITERS[reader](split)
    fields = {"conll": ("words", "tags"), "images": ("image", "label")}.get(reader, ("text", "label"))
    [training], [validation] = plugformer.component("data", reader, path="d").examples(fields)
    assert "train" in str(training.values[0]) and "validation" in str(validation.values[0])
    assert training.values[1][0] == validation.values[1][0] == "x"


@pytest.mark.parametrize("reader", ["csv", "jsonl", "parquet"])
def test_a_table_whose_rows_are_marked_as_several_splits_is_refused(reader):
    def source(*splits, **options):
        rows = [{"text": f"row {n}", "Split": split, "label": "ab"[n % 2]} for n, split in enumerate(splits * 5)]
        if reader == "parquet":
            arrow, parquet = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
            parquet.write_table(arrow.Table.from_pylist(rows), "a")
        elif reader == "csv":
            table("a", [["My reviews"], rows[0], *(row.values() for row in rows)], ",")
        else:
            json_lines("a", rows)
        return plugformer.component("data", reader, path="a", **options)

    for read in (lambda data: data.examples(("text", "label")), lambda data: data.texts()):
        with pytest.raises(plugformer.InputError, match="mixes training and test rows"):
            read(source("train", "TEST"))
        for other, as_is in (("train", False), ("bus", False), ("test", True)):
            assert [len(list(side)) for side in read(source("train", other, as_is=as_is))] == [9, 1]


def test_token_files_validate_on_the_test_split_if_there_is_no_other():
    Path("d").mkdir()
    np.save("d/train.npy", np.arange(50))
    np.save("d/test.npy", np.arange(50, 99))
    training, validation = plugformer.component("data", "tokens", path="d").tokens()
    assert (training[:].tolist(), validation[:].tolist()) == ([*range(50)], [*range(50, 99)])


@pytest.mark.parametrize(
    ("names", "labels"),
    [
        (["train/1.png", "valid/2.png", "test/3.png"], [["test", "train", "valid"]]),
        (["train/train/1.png", "train/car/2.png", "test/train/3.png"], [["car", "train"], ["train"]]),
        (["nut/train/1.png", "bolt/train/2.png", "nut/test/3.png"], [["bolt", "nut"], ["nut"]]),
    ],
)
def test_an_images_class_is_not_its_split(names, labels):
    folder(names)
    data = plugformer.component("data", "images", path="d")
    assert [[example.values[1] for example in data.read(side, ("image", "label"))] for side in data.sides] == labels


def test_a_folder_trains_as_its_files_do_when_they_are_given_by_name():
    write("d/train.txt", "abcd " * 60)
    write("d/test.txt", "dcba " * 20)
    given = job("data=text", "data.path=d/train.txt", "data.validation_path=d/test.txt")
    by_name = job("data=text", "data.path=d")
    mixed = job("data=mixture", "data.sources.a.path=d").task.parts["a"][0]
    for task in (by_name.task, mixed):
        assert task.batch(0, 0, 4)["inputs"].equal(given.task.batch(0, 0, 4)["inputs"])
        assert next(task.validation(4))["targets"].equal(next(given.task.validation(4))["targets"])
    assert "d: training on d/train.txt, and validating on d/test.txt." in by_name.notes
    assert not [note for note in by_name.notes if note.startswith("Warning")]


@pytest.mark.parametrize(("reader", "held_out"), [("text", "val"), ("tokens", "val"), ("tokens", "test")])
def test_each_reading_of_a_folder_has_its_own_fingerprint(reader, held_out):
    folder(["train.bin", f"{held_out}.bin"])
    one, other = (plugformer.component("data", reader, path="d", as_is=as_is) for as_is in (False, True))
    assert one.fingerprint() != other.fingerprint()


class Listed(plugformer.ExampleData):
    def examples(self, fields):
        rows = [plugformer.Example((f"{n}.png", n % 2), "") for n in range(4)]
        return rows[:2], rows[2:]


@pytest.mark.parametrize("keys", [("data=csv", "data.path=a.csv", "data.validation=0.25"), ("data=listed",)])
def test_the_images_that_a_source_names_are_in_the_hash(keys):
    plugformer.register("data", "listed", Listed)
    write("a.csv", "image,label\n" + "".join(f"{n}.png,{n % 2}\n" for n in range(4)))
    hashes = []
    for shade in (10, 10, 20):
        for n in range(4):
            Image.new("L", (4, 4), n or shade).save(f"{n}.png")
        hashes.append(job("task=image", *keys).data_hash)
    assert hashes[0] == hashes[1] != hashes[2]
