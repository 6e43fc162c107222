"""Files that could be read as something that they are not."""

import numpy as np
import pytest

import plugformer
from support.runs import job, prose, reviews, table, write

CONLLU = """# sent_id = 1
# text = Vámonos al mar
1-2	Vámonos	_	_	_	_	_	_	_	_
1	Vamos	ir	VERB	v	Mood=Imp|Number=Plur	0	root	_	_
2	nos	nosotros	PRON	p	_	1	obj	_	SpaceAfter=No
3	"	"	PUNCT	f	_	1	punct	_	_

#text = no space
1	10 000	_	NUM	z	_	0	root	_	_
1.1	es	ser	AUX	v	_	_	_	0:root	_
2	#	#	SYM	f	_	1	dep	_	_
"""
MRPC = [
    ["Quality", "#1 ID", "#2 ID", "#1 String", "#2 String"],
    *([n % 2, 700 + n, 900 + n, f'He said "yes {n} .', f"She said no {n} ."] for n in range(6)),
]


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(name, path, *fields, **options):
    source = plugformer.component("data", name, path=str(path), validation=1.0, **options)
    return [list(example.values) for example in source.examples(fields)[1]], " ".join(source.notes)


@pytest.mark.parametrize("saved", [str, lambda text: "\ufeff" + text.replace("\n", "\r\n"), "A title\n\n{}".format])
def test_conllu_gives_form_and_upos(saved):
    found, notes = read("conll", write("es.conllu", saved(CONLLU)), "words", "tags")
    assert found == [[["Vamos", "nos", '"'], ["VERB", "PRON", "PUNCT"]], [["10 000", "#"], ["NUM", "SYM"]]]
    assert "column 1 (FORM)" in notes and "column 3 (UPOS)" in notes and "Left out 2 range" in notes
    assert read("conll", "es.conllu", "words", "tags", columns=(1, 4))[0][0][1] == ["v", "p", "f"]


def test_other_numbered_columns():
    plus = write("plus", "# global.columns = ID UPOS FORM\n1\tDET\tthe\n2\tNOUN\tcat\n")
    assert read("conll", plus, "words", "tags")[0] == [[["the", "cat"], ["DET", "NOUN"]]]
    with pytest.raises(plugformer.InputError, match=r"numbers the words.*data\.columns=\[1,-1\]"):
        read("conll", write("numbered", "1 Anna B-PER\n2 came O\n\n1 So O\n2 did O\n3 I O\n"), "words", "tags")
    with pytest.raises(plugformer.InputError, match=r"UPOS\) is empty"):
        read("conll", write("bare", "1\ta\t_\t_\tDT\t_\t_\t_\t_\t_\n"), "words", "tags")


@pytest.mark.parametrize("reader", ["text", "csv", "jsonl"])
@pytest.mark.parametrize(
    "content",
    [b'{"text": "a b"}\n'.decode().encode("utf-16-le") * 99, np.arange(100, dtype=np.uint16).tobytes() * 9],
    ids=["UTF-16", "train.bin"],
)
def test_text_that_holds_nul_is_refused(tmp_path, reader, content):
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(plugformer.InputError, match="file holds NUL"):
        job(f"data={reader}", "data.path=file")


def test_a_nul_far_into_a_file_is_found():
    with pytest.raises(plugformer.InputError, match="NUL"):
        job("data=text", f"data.path={write('file', 'word ' * 200_000 + chr(0))}")


def test_records_are_read_as_prose_only_on_request_and_a_lopsided_split_is_warned_of():
    write("folder/a.txt", prose(300)[:800])
    write("folder/b.jsonl", '{"text": "row"}\n' * 50)
    with pytest.raises(plugformer.InputError, match=r"b\.jsonl as prose.*data=jsonl"):
        job("data=text", "data.path=folder")
    notes = " ".join(job("data=text", "data.path=folder", "data.as_is=true").notes)
    assert "50.0% of the text validates, where data.validation asks for 10.0%" in notes
    assert "Warning" not in " ".join(job("data=text", "data.path=folder/a.txt").notes)


@pytest.mark.parametrize("columns", [(3, 4, 0), None])
def test_mrpcs_header_is_a_header(columns):
    found, _ = read("tsv", table("mrpc.tsv", MRPC), "text", "pair", "label", columns=columns)
    assert found == [[row[3], row[4], str(row[0])] for row in MRPC[1:]]


def test_a_doubtful_first_row_suggests_data_header():
    rows = [["What was said: all of it", "Stars"], *([f"fine {n}", n % 2] for n in range(20))]
    with pytest.raises(plugformer.InputError, match=r"data\.header=true"):
        job("task=classify", "data=tsv", f"data.path={table('odd.tsv', rows)}")


@pytest.mark.parametrize("name", ["id", "ID", "idx", "tweet_id", "PhraseId", "Unnamed: 0", "url", "score"])
def test_a_column_whose_name_says_otherwise_is_not_taken_for_the_text(name):
    rows = [[name, "label"], *([100 + n, label] for n, (_, label) in enumerate(reviews(8)))]
    with pytest.raises(plugformer.InputError, match="has no text column"):
        job("task=classify", "data=csv", f"data.path={table('rows.csv', rows, ',')}")
    assert read("csv", "rows.csv", "text", "label", columns=(name, "label"))[0][0] == ["100", "pos"]


def test_nor_in_json_lines_nor_for_the_label():
    with pytest.raises(plugformer.InputError, match="has no text column"):
        read("jsonl", write("rows", '{"id": 1, "label": "pos"}\n'), "text", "label")
    with pytest.raises(plugformer.InputError, match="has no label column"):
        read("jsonl", write("rows", '{"id": 1, "text": "fine"}\n'), "text", "label")
    for text, label in (("body", "label_id"), ("valid", "stars"), ("text", "score")):
        assert read("jsonl", write("rows", f'{{"{text}": "a", "{label}": 1}}\n'), "text", "label")[0] == [["a", 1]]


def test_ids_with_no_header_are_not_the_text():
    path = table("rows.csv", [[8 + n, label] for n, (_, label) in enumerate(reviews(8))], ",")
    with pytest.raises(plugformer.InputError, match="has no text column"):
        read("csv", path, "text", "label", header=False)
    assert read("csv", path, "text", "label", header=False, columns=(0, 1))[0][0] == ["8", "pos"]


def test_a_documents_name_is_not_the_word():
    lines = "".join(f"bc/cnn_01 0 {n} {word} NN -\n" for n, word in enumerate("abcdef"))
    with pytest.raises(plugformer.InputError, match="names their document"):
        read("conll", write("onto", lines), "words", "tags")


@pytest.mark.parametrize(("value", "cause"), [("NaN", "is empty"), (r'"a\u0000b"', "holds NUL")])
def test_a_json_value_that_is_no_text(value, cause):
    path = write("rows", f'{{"text": "fine"}}\n{{"text": {value}}}\n')
    with pytest.raises(plugformer.InputError, match=f"line 2: .*{cause}"):
        read("jsonl", path, "text")
    assert read("jsonl", path, "text", skip_incomplete=True)[0] == [["fine"]]


def test_the_log_names_what_is_not_read():
    write("a.jsonl", "".join(f'{{"premise": "a", "hypothesis": "b", "label": {n}}}\n' for n in (-1, 0, 1) * 9))
    notes = " ".join(job("task=classify", "data=jsonl", "data.path=a.jsonl").notes)
    assert "Not read: hypothesis." in notes and "The label -1" in notes


def test_empty_lines_that_may_put_aligned_files_out_of_step_are_refused():
    def pairs(source, target, **options):
        files = {"source": write("a.de", source), "target": write("a.en", target)}
        _, held_out = plugformer.component("data", "pairs", **files, validation=1.0, **options).examples(("a", "b"))
        return ["".join(example.values) for example in held_out]

    gaps = "a\n\n\nb\nc\n", "A\nB\n\nC\n"
    with pytest.raises(plugformer.InputError, match=r"a\.de, line 2, and a\.en, line 3, are empty"):
        pairs(*gaps)
    assert pairs(*gaps, as_is=True) == pairs("a\n\nb\n\nc\n", "A\nB\nC\n") == ["aA", "bB", "cC"]


def test_ids_that_are_wider_than_the_given_dtype_are_refused_even_after_padding():
    np.concatenate([np.zeros(5000), np.arange(50_000) % 999]).astype("<u4").tofile("a.bin")

    def count(**options):
        return sum(map(len, plugformer.component("data", "tokens", path="a.bin", **options).tokens()))

    with pytest.raises(plugformer.InputError, match="wider numbers than uint16"):
        count(dtype="uint16")
    assert (count(dtype="uint32"), count(dtype="uint16", as_is=True)) == (55_000, 110_000)
