"""Words, BLEU and ROUGE beyond the Latin script, and tokenizers that cannot spell a text."""

import json
import unicodedata

import pytest
import sacrebleu

import plugformer
from plugformer.tasks.seq2seq import bleu_and_rouge, bleu_tokenizer_for, rouge_words
from support.runs import job, table, write

HINDI = "काला मोर नाचता"
TEXTS = {
    "zh": ["今天的天气很好。", "我们明天去北京看朋友。"],
    "char": ["今日はとても良い天気です。", "明日は友達に会いに行きます。"],
    "13a": ["काला मोर बाग में नाचता है", "A plain English sentence, with 你 in it."],
}


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(("tokenizer", "texts"), [*TEXTS.items(), ("char", ["วันนี้อากาศดีมาก"])])
def test_an_exact_translation_scores_100_in_any_script(tokenizer, texts):
    assert bleu_tokenizer_for(texts) == tokenizer
    assert bleu_and_rouge(texts, texts) == pytest.approx(dict.fromkeys(("bleu", "rouge1", "rouge2", "rougeL"), 100))


def test_bleus_tokenizer_is_an_option_and_is_printed():
    guesses, references = ["今天的天气不好。", "我们明天去上海看朋友。"], TEXTS["zh"]
    expected = sacrebleu.corpus_bleu(guesses, [references], tokenize="zh").score
    assert 0 < bleu_and_rouge(guesses, references)["bleu"] == pytest.approx(expected)
    keys = ("task=seq2seq", "data=tsv", "data.header=false", f"data.path={table('zh.tsv', [['a', references[0]]] * 9)}")
    assert "tokenizer zh" in " ".join(job(*keys).notes)
    assert "tokenizer char" in " ".join(job(*keys, "task.bleu_tokenizer=char").notes)


def test_combining_marks_belong_to_their_word():
    assert bleu_and_rouge(["काला मोर"], ["केले मारो"])["rouge1"] == 0
    assert rouge_words(unicodedata.normalize("NFD", "Crème_brûlée, 12!")) == ["crème", "brûlée", "12"]
    for text in (HINDI, "می\u200cروم كَتَبَ தமிழ்"):
        words = plugformer.component("tokenizer", "word")
        words.fit([text], [])
        restored = plugformer.component("tokenizer", "word")
        restored.restore(json.loads(json.dumps(words.state())))
        assert restored.encode(text) == words.encode(text) == [1, 2, 3]
        assert [text[start:end] for start, end in words.locate(text, [1, 2, 3])] == text.split()


def test_a_tokenizer_that_loses_text_has_no_bits_per_byte(cli):
    write("book.txt", "a b\nc d " * 100)
    keys = ("dim=16", "depth=1", "heads=2", "train.steps=0", "data=text", "data.path=book.txt", "tokenizer=word")
    whole, cut = cli("train", *keys), cli("train", *keys, "tokenizer.size=3")
    assert "bits_per_byte" not in whole.out + cut.out and "no bits_per_byte" in whole.err
    assert "unknown" not in whole.err and "50.0% of the validation tokens (20) are the tokenizer's unknown" in cut.err


def test_a_text_that_is_largely_unknown_to_a_model_is_not_scored(cli):
    """Its loss would be that of guessing one token, the unknown one."""
    keys = ("dim=16", "depth=1", "heads=2", "train.steps=1", "data=text", "tokenizer=word", "out=run")
    cli("train", *keys, f"data.path={write('book.txt', 'one two three four ' * 99)}", "allow_overlap=true")
    refused = cli("eval", "pretrained=run", "--input", write("other.txt", "un deux trois four " * 9), status=2)
    assert "75.0% of the validation tokens are the tokenizer's unknown" in refused.err
    scored = cli("eval", "pretrained=run", "--input", write("near.txt", "one two three five " * 9))
    assert "25.0% of the validation tokens (9)" in scored.err


@pytest.mark.hub
def test_a_script_that_a_published_tokenizer_lacks():
    keys = ("tokenizer=huggingface", "tokenizer.source=google/flan-t5-small")
    with pytest.raises(plugformer.InputError, match=r"(49|50)\.\d% of the validation tokens are"):
        job(*keys, "data=text", f"data.path={write('hindi.txt', f'{HINDI} ' * 200)}", "allow_overlap=true")
    rows = table("hindi.tsv", [["text", "label"], *([HINDI, n % 2] for n in range(10))])
    assert "unknown token" in " ".join(job(*keys, "task=classify", "data=tsv", f"data.path={rows}").notes)
