import plugformer
from plugformer.inference.text import TextStream


def test_a_character_is_written_only_when_it_is_whole():
    pieces, tokenizer = [], plugformer.component("tokenizer", "byte")
    stream = TextStream(tokenizer, tokenizer.encode("ё"), pieces.append)
    tokens = tokenizer.encode("aя😀ж")[:-1]  # the generation ends inside its last character
    for token in tokens:
        stream.add([token])
    assert (stream.finish(tokens), pieces) == ("aя😀", ["a", "я", "😀"])
