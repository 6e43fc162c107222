"""Each reader gives the clean file's examples for a file as people save it, or names the file, line and cause."""

import csv
import io
import json
import re
import tracemalloc
from pathlib import Path

import pytest

import plugformer
from plugformer.data.readers import files, tables
from support.runs import write

ROWS = [
    ["a fine, warm film", "pos"],
    ['he said "no"; twice', "neg"],
    ["naïve but 可爱", "pos"],
    ["dull", "neg"],
    ["the best of the year", "pos"],
    ["1984 again", "neg"],
]
FIELDS = ("text", "label")

SAVED = {
    "clean": lambda text: text,
    "byte-order mark": lambda text: "\ufeff" + text,
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "CR": lambda text: text.replace("\n", "\r"),
    "no last newline": lambda text: text.rstrip("\n"),
    "empty lines around": lambda text: f"\n\n{text}\n \n",
}


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def source(name, text, **options):
    return plugformer.component("data", name, path=write("file", text), validation=1.0, **options)


def read(name, text, fields=FIELDS, **options):
    return [list(example.values) for example in source(name, text, **options).examples(fields)[1]]


def spreadsheet(rows, delimiter=",", **options):
    out = io.StringIO()
    csv.writer(out, delimiter=delimiter, lineterminator="\n", **options).writerows(rows)
    return out.getvalue()


TABLES = {
    "no header": ROWS,
    "header": [["text", "label"], *ROWS],
    "header case": [[" Sentence ", "LABEL"], *ROWS],
    "other order": [["label", "text"], *(row[::-1] for row in ROWS)],
    "more columns": [["id", "label", "text"], *([n, label, text] for n, (text, label) in enumerate(ROWS))],
    "index column": [["", "text", "label"], *([n, *row] for n, row in enumerate(ROWS))],
    "title": [["Reviews of 2020"], [], ["text", "label"], *ROWS],
    "padded title": [["Reviews, as exported", ""], ["", ""], ["text", "label"], *ROWS],
    "empty rows": [ROWS[0], [], ["", ""], *ROWS[1:]],
    "empty column": [[*row, ""] for row in ROWS],
    "repeated header": [["text", "label"], *ROWS[:3], ["text", "label"], *ROWS[3:]],
}


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize("layout", TABLES)
def test_tables(layout, delimiter):
    for quoting in (csv.QUOTE_MINIMAL, csv.QUOTE_ALL):
        for saved in SAVED.values():
            assert read("csv", saved(spreadsheet(TABLES[layout], delimiter, quoting=quoting))) == ROWS


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize("header", [[], [["text", "label"]]])
def test_quoted_line_breaks(delimiter, header):
    rows = [["first line\nsecond line", "pos"], *ROWS, ["one\n\ntwo", "neg"]]
    for saved in SAVED.values():
        assert read("tsv", saved(spreadsheet(header + rows, delimiter))) == rows


def test_quotes_in_a_plain_tsv_are_text():
    rows = [['"an opening quote', "pos"], ['a closing one"', "neg"], ['"so" good', "pos"]]
    assert read("tsv", "".join(f"{text}\t{label}\n" for text, label in rows)) == rows


def test_excels_delimiter_line_and_decimal_commas():
    assert read("csv", "sep=;\na, b;c;4,5\nd, e;f;0,5\n", ("text", "pair", "score")) == [
        ["a, b", "c", "4,5"],
        ["d, e", "f", "0,5"],
    ]


def test_a_word_above_numbers_is_a_header_only_if_the_row_looks_like_one():
    assert read("csv", "Kritik,Note\nso gut,1\nso fad,0\n") == [["so gut", "1"], ["so fad", "0"]]
    assert len(read("csv", "a long and tiring film,unsure\nso gut,1\nso fad,0\n")) == 3


def test_a_header_is_one_even_if_a_cell_below_repeats_its_word():
    text = "target,source\nQuelle,source\nein Hund,a dog\n"
    assert read("csv", text, ("source", "target")) == [["source", "Quelle"], ["a dog", "ein Hund"]]
    assert read("csv", spreadsheet([["text", "label"], *ROWS, ["text", "pos"]])) == [*ROWS, ["text", "pos"]]
    assert read("csv", spreadsheet([["content", "pos"], *ROWS])) == [["content", "pos"], *ROWS]


def test_columns_by_name_or_position():
    text = spreadsheet([["stars", "id", "words"], *([label, n, text] for n, (text, label) in enumerate(ROWS))])
    assert read("csv", text, columns=["Words", "stars"]) == read("csv", text, columns=[-1, 0]) == ROWS


def test_incomplete_rows_are_skipped_only_when_asked_and_are_counted():
    data = source("csv", spreadsheet([*ROWS, ["no label", ""], ["", "pos"]]), skip_incomplete=True)
    assert len(data.examples(FIELDS)[1]) == len(ROWS)
    assert "file: skipped 2 incomplete row(s)." in data.notes


@pytest.mark.parametrize("saved", SAVED)
def test_json_lines(saved):
    objects = [{"id": n, "Text": text, "label": label} for n, (text, label) in enumerate(ROWS)]
    objects[2] = {"LABEL": ROWS[2][1], "text": ROWS[2][0]}
    for records in (objects, ROWS):
        assert read("jsonl", SAVED[saved]("\n\n".join(map(json.dumps, records)) + "\n")) == ROWS


SENTENCES = [[["#win", "at", "New", "York", ","], ["O", "O", "B-place", "I-place", "O"]], [['"', "#"], ["O", "O"]]]


def conll(delimiter, between="\n"):
    if delimiter in ",;":
        return between.join(spreadsheet(zip(*sentence, strict=True), delimiter) for sentence in SENTENCES)
    lines = [[f"{word}{delimiter}{tag}\n" for word, tag in zip(*sentence, strict=True)] for sentence in SENTENCES]
    return between.join(map("".join, lines))


@pytest.mark.parametrize(
    "text",
    [
        *map(conll, ["\t", " ", "   ", ",", ";", " NN _ "]),
        conll("\t", "\t\n"),
        conll(",", ",\n"),
        conll("\t", "\n\n\n"),
        "-DOCSTART- O\n\n" + conll(" "),
        "# text = a comment\n" + conll("\t"),
        "# text = a comment\n" + conll(" "),
        "My corpus\n\nToken\tTAG\n" + conll("\t"),
    ],
)
def test_conll(text):
    for saved in SAVED.values():
        assert read("conll", saved(text), ("words", "tags")) == SENTENCES


def pairs(sources, targets, **options):
    data = plugformer.component(
        "data", "pairs", source=write("en", sources), target=write("de", targets), validation=1.0, **options
    )
    return [example.values for example in data.examples(("source", "target"))[1]]


@pytest.mark.parametrize("saved", SAVED)
def test_aligned_lines(saved):
    """Only a newline ends a line: str.splitlines would also cut at the line separator here."""
    expected = [("a dog", "ein\tHund"), ("two\u2028cats", '"zwei Katzen')]
    assert pairs(SAVED[saved]("a dog\ntwo\u2028cats\n"), 'ein\tHund\n"zwei Katzen\n') == expected
    assert pairs("a dog\n\ntwo\u2028cats\n", 'ein\tHund\n\n"zwei Katzen') == expected


def test_lines_that_may_be_out_of_step_are_refused():
    with pytest.raises(plugformer.InputError, match="en has 3 lines of text and de has 2"):
        pairs("Title\na\nb\n", "x\ny\n")
    with pytest.raises(plugformer.InputError, match="de, line 2, is empty"):
        pairs("a\nb\nc\n", "x\n\nz\n")
    assert pairs("a\nb\nc\n", "x\n\nz\n", skip_incomplete=True) == [("a", "x"), ("c", "z")]


def test_an_empty_last_line_keeps_its_place():
    sides = "a\n\nc\nd\n", "w\nx\ny\n\n"
    with pytest.raises(plugformer.InputError, match="en, line 2, is empty"):
        pairs(*sides)
    assert pairs(*sides, skip_incomplete=True) == [("a", "w"), ("c", "y")]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("csv", spreadsheet(ROWS) + "an unquoted, comma,pos\n", "file, line 7: there are 3 cells"),
        ("csv", spreadsheet(ROWS) + '"never closed,pos\nmore,neg\n', "file, line 7: a quotation mark"),
        ("csv", spreadsheet([["two\nlines", "pos"], *ROWS, ["no label"]]), "file, line 9: the label is empty"),
        ("csv", spreadsheet([["A title or a row"], *ROWS]), "file, line 1: 'A title or a row' is a title or"),
        ("csv", "text,label\ngood,1\nbad,0\nfine,1\nTotal,2\n", "file, line 5: ['Total', '2'] is a row of totals"),
        ("csv", spreadsheet([["Kritik", "Urteil"], *ROWS]), "file, line 1: ['Kritik', 'Urteil'] is unlike"),
        ("csv", spreadsheet([n, *row] for n, row in enumerate(ROWS)), "file, line 1, has 3 column(s)"),
        ("csv", "\n\n", "file holds no examples"),
        ("csv", "text,label\n", "file holds no examples"),
        ("jsonl", 'Reviews\n{"text": "a", "label": 1}\n', "file, line 1 is not valid JSON"),
        ("jsonl", '{"text": "a", "label": 1}\n{"text": "b"}\n', "file, line 2: the label is empty"),
        ("jsonl", '{"text": "\\ud83d", "label": 1}\n', "file, line 1 is not valid JSON"),
        ("jsonl", '{"a": 1, "b": 2, "c": 3}\n', "file, line 1 has 'a', 'b', 'c'"),
        ("conll", conll("\t") + "untagged\n", "file, line 9: 'untagged' does not have the 2 columns"),
        ("conll", "A title\n" + conll("\t"), "file, line 1: 'A title'"),
    ],
)
def test_faults_name_the_file_line_and_cause(name, text, message):
    with pytest.raises(plugformer.InputError, match=re.escape(message)):
        read(name, text, ("words", "tags") if name == "conll" else FIELDS)


def test_another_encoding_is_refused_with_its_line(tmp_path):
    (tmp_path / "old").write_bytes("good,pos\nnaïve,neg\n".encode("cp1252"))
    with pytest.raises(plugformer.InputError, match="old, line 2, is not UTF-8"):
        plugformer.component("data", "csv", path="old").examples(FIELDS)


def test_a_file_sorted_by_label_is_held_out_at_random():
    path = write("file", spreadsheet([f"text {n}", n // 100] for n in range(200)))
    training, held_out = plugformer.component("data", "csv", path=path).examples(FIELDS)
    assert (len(training), len(held_out), len({*training, *held_out})) == (180, 20, 200)
    assert {example.values[1] for example in held_out} == {"0", "1"}


def test_image_folders():
    for name in ["cat/1.PNG", "cat/more/2.jpg", "dog/1.png", "dog/Thumbs.db", "dog/._1.png", ".cache/3.png"]:
        write(f"pets/{name}", "")
    data = plugformer.component("data", "images", path="pets", validation=1.0)
    found = [(path.name, label) for (path, label), _ in data.examples(("image", "label"))[1]]
    assert found == [("1.PNG", "cat"), ("2.jpg", "cat"), ("1.png", "dog")]
    assert data.notes == ["pets: skipped 1 file(s) that are not images."]
    write("splits/train/cat/1.png", "")
    with pytest.raises(plugformer.InputError, match="holds splits, not classes"):
        plugformer.component("data", "images", path="splits").examples(("image", "label"))


def test_a_table_streams_however_large_it_is(monkeypatch):
    for module in (files, tables):
        monkeypatch.setattr(module, "LARGEST_FILE", 2**14)
    monkeypatch.setattr(tables, "HEAD", 2**14)
    write("a.csv", "id,text\n" + "".join(f'{n},"row {n},{" and so on" * 200}"\n' for n in range(1000)))
    data = plugformer.component("data", "csv", path="a.csv")
    tracemalloc.start()
    counts = [sum(passage.opens for passage in text) for text in data.texts()]
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert counts == [900, 100]
    assert peak < Path("a.csv").stat().st_size / 4
