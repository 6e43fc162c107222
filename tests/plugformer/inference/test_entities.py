import pytest

import plugformer
from plugformer.inference.prediction import entities


@pytest.mark.parametrize(
    ("text", "tags", "expected"),
    [
        ("Ann Lee met Bo", "B-PER I-PER O B-PER", [("Ann Lee", "PER"), ("Bo", "PER")]),
        ("Ann Lee Rome x", "B-PER B-PER I-LOC O", [("Ann", "PER"), ("Lee", "PER"), ("Rome", "LOC")]),
        ("a b c d", "B-X E-X I-X S-X", [("a b", "X"), ("c", "X"), ("d", "X")]),
        ("😀  Köln, ёж", "O B-creative-work I", [("Köln", "creative-work"), (",", "creative-work"), ("ёж", "entity")]),
        ("big red bus", "ADJ ADJ NOUN", [("big", "ADJ"), ("red", "ADJ"), ("bus", "NOUN")]),
    ],
)
def test_each_word_takes_the_tag_of_its_first_token(text, tags, expected):
    tokenizer = plugformer.component("tokenizer", "byte")
    tokenizer.reserve("start")
    encoding = tokenizer.prepare(text, offsets=True)
    starts = [index for index, character in enumerate(text) if character != " " and text[index - 1 : index] in " "]
    firsts = {encoding.offsets.index((start, start + 1)): tag for start, tag in zip(starts, tags.split(), strict=True)}
    per_token = [firsts.get(index, "B-creative-work") for index in range(len(encoding.ids))]
    found = entities(text, encoding, per_token, [0.5] * len(per_token))
    assert [(entity.text, entity.label) for entity in found] == expected
    assert all(text[entity.start : entity.end] == entity.text for entity in found)
