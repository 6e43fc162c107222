"""One corpus, as people save it in each format, gives the same documents and the same loss."""

import bz2
import gzip
import json
import lzma
import random
from pathlib import Path

import datasets
import numpy as np
import pandas
import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest

import plugformer
from plugformer.data.readers import json_files
from support.runs import json_lines, trained, write

pytestmark = pytest.mark.usefixtures("workplace")
TEXTS = [f'Row {n}: "naïve" [text], {{with}} \\ and\n{"more " * (n % 7)}\N{GRINNING FACE}' for n in range(40)]
RECORDS = [{"id": n, "text": text, "meta": {"text": "not this"}} for n, text in enumerate(TEXTS)]
LINES = "".join(json.dumps(record) + "\n" for record in RECORDS).encode()
TABLE = pyarrow.Table.from_pylist(RECORDS)


def zstd(content):
    """In two frames, as parallel compressors write it."""
    return b"".join(pyarrow.compress(part, "zstd", asbytes=True) for part in (content[:99], content[99:]))


def shards(path):
    path.mkdir()
    for number in range(4):
        pyarrow.parquet.write_table(TABLE.slice(10 * number, 10), path / f"part-{number}.snappy.parquet")
    for name in ("_SUCCESS", "README.md", ".part-0.crc"):
        write(path / name, "x")


def saved_dataset(path):
    datasets.Dataset.from_list(RECORDS).save_to_disk(path, num_shards=2)
    datasets.load_from_disk(path).map(lambda row: {"text": "changed"})  # leaves a cache beside the data
    assert list(path.glob("cache-*.arrow"))


def as_bytes(content):
    return lambda path: path.write_bytes(content)


FORMS = {
    "a.jsonl.gz": as_bytes(gzip.compress(LINES)),
    "a.JSON.GZ": as_bytes(gzip.compress(b"\xef\xbb\xbf" + LINES.replace(b"\n", b"\r\n\r\n"))),
    "a.jsonl.zst": as_bytes(zstd(LINES)),
    "a.jsonl.bz2": as_bytes(bz2.compress(LINES)),
    "a.jsonl.xz": as_bytes(lzma.compress(LINES)),
    "a.csv.gz": lambda path: pandas.DataFrame(RECORDS).to_csv(path),
    "array.json": as_bytes(json.dumps(RECORDS).encode()),
    "array.jsonl": as_bytes(json.dumps(RECORDS).encode()),
    "indented.json": as_bytes(b"\n" + json.dumps(RECORDS, indent=2, ensure_ascii=False).encode() + b"\r\n"),
    "texts.json": as_bytes(json.dumps(TEXTS).encode()),
    "wrapped.json": as_bytes(json.dumps({"version": 1, "data": RECORDS}, indent=1).encode()),
    "jq.json": as_bytes("\n".join(json.dumps(record, indent=2) for record in RECORDS).encode()),
    "a.parquet": lambda path: pyarrow.parquet.write_table(TABLE, path, row_group_size=7),
    "pandas.parquet": lambda path: pandas.DataFrame({"Body": TEXTS}, index=list(TEXTS)).to_parquet(path),
    "a.feather": lambda path: pyarrow.feather.write_feather(TABLE, path),
    "shards.parquet": shards,
    "saved.arrow": saved_dataset,
}


def reader(name):
    return "csv" if "csv" in name else "jsonl" if "json" in name.lower() else "parquet"


def read(name, *fields, **options):
    data = plugformer.component("data", options.pop("data", None) or reader(name), path=name, **options)
    return [example.values for example in data.read(data.sides[0], fields)]


@pytest.mark.parametrize("name", FORMS)
def test_each_form_gives_the_documents(name):
    FORMS[name](Path(name))
    assert read(name, "text") == [(text,) for text in TEXTS]


def test_jsonl_gzip_and_parquet_give_the_same_loss_and_are_compared():
    Path("a.jsonl").write_bytes(LINES)
    names = ["a.jsonl", "a.jsonl.gz", "a.parquet"]
    for name in names[1:]:
        FORMS[name](Path(name))
    first, *others = (trained(f"data={reader(name)}", f"data.path={name}") for name in names)
    for other in others:
        for key in ("metrics", "curve", "metric_identities"):
            assert other.result[key] == first.result[key]
    scores = [
        plugformer.evaluate(f"pretrained={first.folder}", "allow_overlap=true", input=name)["val_loss"]
        for name in names
    ]
    assert len(set(scores)) == 1


def test_a_pattern_names_files_and_text_may_be_compressed():
    Path("b-1.txt.gz").write_bytes(gzip.compress(Path("text.txt").read_bytes()))
    assert trained("data=text", "data.path=b-*.gz").metrics == trained().metrics


@pytest.mark.parametrize("seed", range(20))
def test_an_array_is_read_whole_wherever_its_chunks_end(seed, monkeypatch):
    draw = random.Random(seed)
    items = [draw.choice([*RECORDS, 12345678, "a, ]", [1, [2]]]) for _ in range(12)]
    write("a.json", json.dumps([RECORDS[0], *items], indent=draw.choice([None, 1])))
    monkeypatch.setattr(json_files, "CHUNK", draw.randint(2, 60))
    expected = [item if isinstance(item, dict | list) else [item] for item in [RECORDS[0], *items]]
    assert [record for _, record in json_files.records_in(Path("a.json"))] == expected


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_nested_keys(name):
    rows = [{"id": n, "translation": {"de": f"d{n}", "en": f"e{n}"}, "answers": [f"a{n}"]} for n in range(3)]
    json_lines("a.jsonl", rows)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), "a.parquet")
    assert read(name, "source", "target", columns=["translation.en", "Translation.DE"])[2] == ("e2", "d2")
    assert read(name, "text", "label", columns=["answers.0", "id"])[1] == ("a1", 1)
    with pytest.raises(plugformer.InputError, match=r"nested keys are translation\.de, translation\.en"):
        read(name, "source", "target")
    with pytest.raises(plugformer.InputError, match=r"Did you mean 'translation\.en'"):
        read(name, "text", columns=["translation.enn"])


def parquet_bytes():
    pyarrow.parquet.write_table(TABLE, sink := pyarrow.BufferOutputStream())
    return sink.getvalue().to_pybytes()


@pytest.mark.parametrize(
    ("data", "name", "content", "message"),
    [
        *((data, "a", parquet_bytes(), "data=parquet reads") for data in ("text", "jsonl", "csv", "tokens", "conll")),
        ("text", "train.bin", np.arange(300, dtype="u2").tobytes(), "data=tokens"),
        ("text", "a.txt", gzip.compress(LINES), r"ends in \.gz"),
        ("jsonl", "a.csv", b"text,label\nhi,1\n", "data=csv"),
        ("jsonl", "a.txt", b"Once upon a time\n", "data=text"),
        ("csv", "a.jsonl", LINES, "data=jsonl"),
        ("csv", "a.xlsx", b"PK\x03\x04\x00\x00", "save the sheet as CSV"),
        ("parquet", "a.jsonl", LINES, "data=jsonl"),
        ("parquet", "a.parquet", b"version https://git-lfs", "git lfs pull"),
        ("parquet", "a.parquet", parquet_bytes()[:-20], "damaged or cut short"),
        ("tokens", "a.txt", LINES, "holds text"),
        ("jsonl", "a.jsonl.gz", gzip.compress(LINES)[:-30], "cannot be read"),
        ("jsonl", "a.jsonl.gz", LINES, "Not a gzipped file"),
        ("jsonl", "a.jsonl.zst", zstd(LINES)[:-30], "cannot be read"),
        ("jsonl", "a.jsonl.gz", gzip.compress(b'{"text": "a"}\n{"text": "\xe9"}'), "line 2, is not UTF-8"),
        ("jsonl", "a.json", b'[\n{"text": "a"},\n{"text": "b"}\n{"text": "c"}]', "line 4 .*a comma is missing"),
        ("jsonl", "a.json", b'[\n{"text": "a"},\n{"text":\n b}]', "line 4 is not valid JSON"),
        ("jsonl", "a.json", b'[\n{"text": "a"},\n{"text": "b"}', "not closed"),
        ("jsonl", "a.json", b'[\n{"text": "a"}]\n[{"text": "b"}]', "more follows the array"),
        ("jsonl", "a.jsonl", b'{"messages": [{"role": "user"}]}\n' * 2, "task=chat"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_another_format_or_a_damaged_file_is_told_the_cause(data, name, content, message):
    Path(name).write_bytes(content)
    with pytest.raises(plugformer.InputError, match=message):
        keys = {"tokens": ["vocab_size=65536"], "conll": ["task=tag"]}.get(data, [])
        trained(f"data={data}", f"data.path={name}", *keys)


def test_a_partitioned_dataset_has_the_columns_in_its_folders_names():
    pandas.DataFrame({"text": ["a", "b"], "label": ["very good", "bad"]}).to_parquet("a", partition_cols=["label"])
    assert read("a", "text", "label") == [("b", "bad"), ("a", "very good")]


def test_eval_reads_a_table_as_the_run_did_and_says_so():
    pandas.DataFrame({"text": TEXTS, "body": TEXTS[::-1]}).to_csv("a.csv", index=False)
    run = trained("data=csv", "data.path=a.csv", "data.columns=[body]")
    notes = " ".join(plugformer.evaluate(f"pretrained={run.folder}", input="a.csv")["notes"])
    assert "text from column body" in notes
    assert 'data.columns=["body"]' in notes
    adjusted = trained(f"pretrained={run.folder}", "data.validation=0.05").result["run"]["data"]
    assert adjusted == run.result["run"]["data"] | {"validation": 0.05}
