"""generate, chat and predict, on tiny models."""

import io
import json

import pytest
import torch
from PIL import Image

import plugformer
from plugformer.cli.main import main
from support import small
from support.peers import byte_tokenizer, tiny

ODD = "a, \"b\" 'c' ${x} [d]=e \\ Привет 😀"
LABELS = {"id2label": {0: "O", 1: "B-X", 2: "I-X"}}


@pytest.fixture
def model(tmp_path):
    """Saves a model with a tokenizer as `model`, and returns both."""

    def make(architecture, **settings):
        theirs = tiny(architecture, tmp_path / "model", vocab_size=260, **settings)
        return theirs, byte_tokenizer(tmp_path / "model", framed="Causal" not in architecture)

    return make


def results(cli, command, *arguments):
    return [json.loads(line) for line in cli(command, "pretrained=model", "--json", *arguments).out.split("\n")[:-1]]


def batch(tokenizer, *texts):
    return tokenizer(*texts, return_tensors="pt", return_token_type_ids=len(texts) > 1)


@pytest.mark.parametrize("decoding", ["greedy", "beam"])
@pytest.mark.parametrize("architecture", ["LlamaForCausalLM", "T5ForConditionalGeneration"])
def test_a_prompt_arrives_unchanged_and_streams_the_same_text(cli, model, architecture, decoding):
    theirs, tokenizer = model(architecture)
    arguments = ("max_new_tokens=9", f"decoding={decoding}", "--prompt", ODD)
    (result,), given = results(cli, "generate", *arguments), batch(tokenizer, ODD)
    expected = theirs.generate(**given, max_new_tokens=9, num_beams=4 if decoding == "beam" else 1)[0].tolist()
    before = "" if theirs.config.is_encoder_decoder else ODD
    assert (result["prompt"], result["tokens"]) == (ODD, expected[len(ODD.encode()) if before else 1 :])
    assert cli("generate", "pretrained=model", *arguments).out == f"{before}{result['text']}\n"


def test_a_file_as_people_save_it_gives_its_lines(cli, model, tmp_path):
    model("LlamaForCausalLM")
    (tmp_path / "in.txt").write_bytes("\ufeffone\r\n\r\nёж\r\nthree".encode())
    found = results(cli, "generate", "max_new_tokens=3", "--input", "in.txt", "--prefix", "x ", "--batch-size", 2)
    alone = [results(cli, "predict", "max_new_tokens=3", "--prompt", f"x {p}")[0] for p in ("one", "ёж", "three")]
    assert [result["tokens"] for result in found] == [result["tokens"] for result in alone]
    assert (
        results(cli, "generate", "max_new_tokens=1", "--input", "in.txt", "--whole")[0]["prompt"] == "one\n\nёж\nthree"
    )


def test_a_model_without_a_tokenizer_takes_ids(cli, tmp_path):
    plugformer.save(ours := small("max_new_tokens=4"), tmp_path / "model")
    expected = " ".join(map(str, ours.generate([[5, 6]])[0].tokens))
    assert cli("generate", "pretrained=model", "--prompt", "5, 6").out == expected + "\n"
    assert "no tokenizer" in cli("generate", "pretrained=model", "--prompt", "hello", status=2).err
    assert "no chat template" in cli("chat", "pretrained=model", status=2).err
    swept = results(cli, "generate", "-m", "decoding=greedy,beam", "--prompt", "5")
    assert [result["overrides"] for result in swept] == ["decoding=greedy", "decoding=beam"]


def test_chat_reads_turns_from_standard_input(cli, model, monkeypatch):
    model("LlamaForCausalLM")
    expected = results(cli, "chat", "max_new_tokens=4", "--prompt", "hi", "--prompt", "ёж")
    monkeypatch.setattr("sys.stdin", io.StringIO("hi\r\n\nёж\n"))
    assert cli("chat", "pretrained=model", "max_new_tokens=4").out == "".join(f"{r['text']}\n" for r in expected)


def test_redirected_text_is_utf8_whatever_the_code_page(cli, model, monkeypatch):
    """As on Windows, where pipes and files get cp1252."""
    model("LlamaForCausalLM")
    arguments, out, err = ["chat", "pretrained=model", "max_new_tokens=2", "--json"], io.BytesIO(), io.BytesIO()
    streams = {"stdin": io.BytesIO("\ufeff你好 世界\n".encode()), "stdout": out, "stderr": err}
    streams = {name: io.TextIOWrapper(raw, "cp1252", write_through=True) for name, raw in streams.items()}
    with monkeypatch.context() as patch:
        for name, stream in streams.items():
            patch.setattr(f"sys.{name}", stream)
        assert (main(arguments), main(["世界"])) == (0, 2)
    assert json.loads(out.getvalue().decode())["prompt"] == "你好 世界"
    assert "'世界' is not a command" in err.getvalue().decode()


def test_masks(cli, model):
    theirs, tokenizer = model("BertForMaskedLM")
    (result,) = results(cli, "predict", "--prompt", "a[MASK]b<mask>", "--top", 3)
    expected = theirs(**batch(tokenizer, "a<mask>b<mask>")).logits[0, [2, 4]].softmax(-1).topk(3)
    assert [[candidate["id"] for candidate in mask] for mask in result["masks"]] == expected.indices.tolist()
    assert result["masks"][1][0]["score"] == pytest.approx(expected.values[1, 0].item(), rel=1e-4)
    assert "mask 2" in cli("predict", "pretrained=model", "--prompt", "[MASK][MASK]").out
    assert "Put [MASK]" in cli("predict", "pretrained=model", "--prompt", "a", status=2).err


def test_classes_of_texts_and_pairs(cli, model, tmp_path):
    theirs, tokenizer = model("BertForSequenceClassification", **LABELS)
    (tmp_path / "in.tsv").write_text("one\ta second text\n")
    found = results(cli, "predict", "--prompt", ODD, "--input", "in.tsv", "--pairs")
    for result, texts in zip(found, [[ODD], ["one", "a second text"]], strict=True):
        score, label = theirs(**batch(tokenizer, *texts)).logits[0].softmax(-1).max(0)
        assert (result["label"], result["score"]) == (LABELS["id2label"][int(label)], pytest.approx(score.item(), 1e-4))
    assert "--pairs" in cli("predict", "pretrained=model", "--input", "in.tsv", status=2).err


def test_a_long_text_is_refused_unless_it_may_be_cut(cli, model, caplog):
    model("BertForSequenceClassification")
    assert "102 tokens" in cli("predict", "pretrained=model", "--prompt", "a" * 100, status=2).err
    cut, whole = results(cli, "predict", "--prompt", "a" * 100, "--prompt", "a" * 62, "--truncate")
    assert cut["score"] == pytest.approx(whole["score"]) and "left out" in caplog.text


def test_entities(cli, model, tmp_path):
    theirs, _ = model("BertForTokenClassification", **LABELS)
    theirs.classifier.bias.data[1] = 100
    theirs.save_pretrained(tmp_path / "model")
    (result,) = results(cli, "predict", "--prompt", "😀 ёж, 北京")
    assert [(e["start"], e["end"]) for e in result["entities"]] == [(0, 1), (2, 4), (4, 5), (6, 7), (7, 8)]
    assert "X  ёж  [2:4]" in cli("predict", "pretrained=model", "--prompt", "😀 ёж").out


def test_similarity(cli, model):
    theirs, tokenizer = model("BertModel")
    vectors = [theirs(**batch(tokenizer, text)).last_hidden_state[0].mean(0) for text in ("cat", "a kitten")]
    expected = pytest.approx(torch.cosine_similarity(*vectors, 0).item(), abs=1e-5)
    assert results(cli, "predict", "--prompt", "cat", "--pair", "a kitten")[0]["similarity"] == expected
    _, second = results(cli, "predict", "--prompt", "cat", "--prompt", "a kitten")
    assert (second["similarity"], second["vector"]) == (expected, pytest.approx(vectors[1].tolist(), abs=1e-4))


def test_images(cli, tmp_path):
    theirs = tiny("ViTForImageClassification", tmp_path / "model", **LABELS)
    (tmp_path / "photos").mkdir()
    Image.new("RGB", (20, 10), "white").save(tmp_path / "photos/a.PNG")
    (tmp_path / "photos/notes.txt").touch()
    (result,) = results(cli, "predict", "--input", "photos")
    assert result["score"] == pytest.approx(theirs(torch.ones(1, 3, 8, 8)).logits.softmax(-1).max().item(), rel=1e-4)
    assert results(cli, "predict", "--input", "photos/a.PNG") == [result]
    assert "not an image" in cli("predict", "pretrained=model", "--input", "photos/notes.txt", status=2).err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["generate", "pretrained=model"], "no prompt"),
        (["generate", "--prompt", "a"], "pretrained="),
        (["generate", "pretrained=model", "--prompt", "a"], "plugformer predict"),
        (["generate", "pretrained=model", "--input", "missing.txt"], "missing.txt"),
        (["chat", "pretrained=model"], "decoder-only"),
        (["predict", "pretrained=model", "--prompt", "a\udcff"], "not UTF-8"),
        (["predict", "pretrained=model", "--prompt", "a", "--pair", "b"], "A pair would do nothing"),
        (["predict", "pretrained=model", "--prompt", "a", "train.lr=1"], "would do nothing"),
        (["predict", "pretrained=model", "--prompt", "a", "decoding=beam"], "decoding=beam would do nothing"),
    ],
)
def test_mistakes(cli, model, arguments, message):
    model("BertForMaskedLM")
    assert message in cli(*arguments, status=2).err


def test_a_head_that_was_never_trained_predicts_nothing(cli, model):
    model("LlamaForCausalLM")
    keys = "pretrained=model", "head=classifier", "head.labels=[bad,good]"
    assert "model has no trained head." in cli("predict", *keys, "--prompt", "a", status=2).err
    asked = "max_new_tokens=3", "--prompt", "a"
    with_bias, plain = results(cli, "generate", "head.bias=true", *asked), results(cli, "generate", *asked)
    assert with_bias[0]["tokens"] == plain[0]["tokens"]
