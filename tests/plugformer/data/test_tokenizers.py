import json

import pytest

import plugformer

TEXT = "The naïve cat's 2 hats,\n\tand  Кошка 🙂. " * 3


def fitted(name, **options):
    tokenizer = plugformer.component("tokenizer", name, **options)
    tokenizer.fit(iter([TEXT]), iter(["§ held out"]))
    return tokenizer


@pytest.mark.parametrize("name", ["char", "byte", "bpe"])
def test_text_comes_back_unchanged(name):
    tokenizer = fitted(name)
    for text in (TEXT, "§ held out", ""):
        ids = tokenizer.encode(text)
        assert tokenizer.decode(ids) == text
        assert all(0 <= token < tokenizer.vocab_size for token in ids)


@pytest.mark.parametrize("name", ["char", "byte", "bpe", "word"])
def test_state_is_json_and_offsets_cover_the_text(name):
    tokenizer, other = fitted(name), plugformer.component("tokenizer", name)
    other.restore(json.loads(json.dumps(tokenizer.state())))
    encoding = other.prepare(TEXT, offsets=True)
    assert encoding.ids == tokenizer.encode(TEXT)
    assert len(encoding.offsets) == len(encoding.ids)
    covered = {index for start, end in encoding.offsets for index in range(start, end)}
    assert covered >= {index for index, character in enumerate(TEXT) if not character.isspace()}


def test_an_unknown_character_is_named():
    with pytest.raises(plugformer.InputError, match=r"'Z'.*tokenizer=byte"):
        fitted("char").encode("Z")


def test_byte_pairs_are_learnt_from_the_training_split_alone():
    tokenizer = fitted("bpe")
    assert len(tokenizer.encode(" Кошка")) == 1
    assert len(tokenizer.encode(" held")) > 2
    assert fitted("bpe", size=260).vocab_size == 260


def test_words_beyond_the_vocabulary_share_a_token():
    tokenizer = fitted("word", lowercase=True)
    assert tokenizer.decode(tokenizer.encode("THE cat's held, hats")) == " the cat's <unk> , hats"
