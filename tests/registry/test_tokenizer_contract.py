import pytest

import plugformer

TEXT = "the cat, ёж 😀 \N{REPLACEMENT CHARACTER} sat"


@pytest.fixture(params=["char", "byte", "bpe"])
def tokenizer(request):
    made = plugformer.component("tokenizer", request.param)
    made.fit([TEXT * 3], [])
    return made


def test_there_are_no_special_tokens_until_they_are_reserved(tokenizer):
    size = tokenizer.vocab_size
    assert tokenizer.prepare(TEXT).ids == tokenizer.prompt(TEXT) == tokenizer.encode(TEXT)
    assert tokenizer.special("eos") is None
    with pytest.raises(plugformer.InputError, match="pairs"):
        tokenizer.prepare("the", "cat")
    assert [tokenizer.reserve(role) for role in ("eos", "mask", "eos")] == [size, size + 1, size]
    assert (tokenizer.total_size, tokenizer.special_ids) == (size + 2, {size, size + 1})


def test_a_pair_is_framed(tokenizer):
    start, separator, eos = map(tokenizer.reserve, ("start", "separator", "eos"))
    first, second, encoding = tokenizer.encode("the"), tokenizer.encode("cat"), tokenizer.prepare("the", "cat")
    assert encoding.ids == [start, *first, separator, *second, eos]
    assert encoding.segments == [0] * (len(first) + 2) + [1] * (len(second) + 1)
    assert (tokenizer.prompt("the"), tokenizer.text(encoding.ids)) == ([start, *first], "thecat")


def test_offsets_tile_the_text(tokenizer):
    mask, text = tokenizer.reserve("mask"), f"{TEXT}[MASK]{TEXT}"
    encoding = tokenizer.prepare(text, offsets=True)
    assert "".join(text[start:end] for start, end in dict.fromkeys(encoding.offsets)) == text
    assert encoding.offsets[encoding.ids.index(mask)] == (len(TEXT), len(TEXT) + 6)


@pytest.mark.parametrize(
    ("first", "second", "expected"), [("abcdef", "uv", "abcuv"), ("a", "uvwxyz", "auvwx"), ("abcd", "uvwx", "abcuv")]
)
def test_cutting_shortens_the_longer_text_and_keeps_the_framing(first, second, expected):
    tokenizer = plugformer.component("tokenizer", "byte")
    _, eos = map(tokenizer.reserve, ("separator", "eos"))
    cut = tokenizer.prepare(first, second).cut(7)
    assert (tokenizer.text(cut.ids), len(cut.segments), cut.ids[-1]) == (expected, 7, eos)
