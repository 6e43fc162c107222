"""A document has the same tokens in training, scoring and prompting. Expected losses come from transformers."""

import io
import json
import math
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers

import plugformer
from plugformer.data.corpora import text_corpus
from plugformer.data.corpora.packing import pack_split
from plugformer.registry.contracts.data import Passage
from support.peers import byte_tokenizer, tiny
from support.runs import job, result, write

BOS, EOS = 0, 2
T = ("dim=32", "depth=1", "heads=2", "train.lr=1e-2", "device=cpu")
PAIRS = list(zip("abcdefgh", "STUVWXYZ", strict=True))
CHATS = [f"<s>u:{'hi ' * (n % 5)}{n}</s><s>a:so {n * n}</s>" + "<s>u:and?</s><s>a:no</s>" * (n % 2) for n in range(30)]


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PLUGFORMER_CACHE", str(tmp_path / "cache"))


def rows(texts, name="rows.jsonl"):
    return write(name, "".join(json.dumps({"text": text}) + "\n" for text in texts))


def llama(layout=None):
    theirs = tiny("LlamaForCausalLM", "llama", vocab_size=260, max_position_embeddings=512)
    return theirs, byte_tokenizer("llama", layout=layout)


@torch.no_grad()
def surprise(theirs, documents):
    """The summed loss and the number of targets, with each document alone."""
    framed = list(map(torch.tensor, documents))
    total = sum(F.cross_entropy(theirs(ids[None, :-1]).logits[0], ids[1:], reduction="sum") for ids in framed)
    return float(total), sum(len(ids) - 1 for ids in framed)


def scored(cli, source, *keys):
    return json.loads(cli("eval", f"pretrained={source}", "device=cpu", "--json", *keys).out)


def answers(cli, source, prompts, *keys):
    arguments = [word for prompt in prompts for word in ("--prompt", prompt)]
    lines = cli(*keys[:1] or ["generate"], f"pretrained={source}", "--json", *keys[1:], *arguments).out.splitlines()
    return [json.loads(line)["text"] for line in lines]


@pytest.mark.parametrize("cached", [False, True])
@pytest.mark.parametrize("length", [64, 100, 2000])
@pytest.mark.parametrize(("layout", "opening"), [(None, [EOS]), ("<s> $A", []), ("$A </s>", [EOS])])
def test_rows_that_hold_eos_are_scored_whole(cli, monkeypatch, layout, opening, length, cached):
    """The rows start with a BOS and end with an EOS of their own, and neither is doubled."""
    monkeypatch.setattr(text_corpus, "CACHED_ABOVE", 10 if cached else 10**6)
    theirs, tokenizer = llama(layout)
    total, count = surprise(theirs, [[*opening, *tokenizer.encode(t, add_special_tokens=False)] for t in CHATS])
    found = scored(cli, "llama", "--input", rows(CHATS), f"train.length={length}", "train.batch_size=3")
    assert found["val_loss"] == pytest.approx(total / count, rel=1e-5)
    assert found["bits_per_byte"] == pytest.approx(total / math.log(2) / len("".join(CHATS)), rel=1e-5)


def test_a_long_document_is_cut_from_its_own_start(cli):
    theirs, tokenizer = llama("<s> $A")
    texts = ["ab", "a long document of many tokens", "c"]
    framed = [[*tokenizer.encode(text), EOS] for text in texts]
    total, count = surprise(theirs, [ids[at : at + 9] for ids in framed for at in range(0, len(ids) - 1, 8)])
    found = scored(cli, "llama", "--input", rows(texts), "train.length=8")
    assert found["val_loss"] == pytest.approx(total / count, rel=1e-5)


def test_bos_is_fed_and_is_never_a_target(cli):
    theirs, tokenizer = llama("<s> $A")
    total, count = surprise(theirs, [tokenizer.encode(sentence := "The one sentence.")])
    found = scored(cli, "llama", "--input", write("one.txt", sentence))
    assert (count, found["val_loss"]) == (len(sentence), pytest.approx(total / count, rel=1e-5))
    assert found["bits_per_byte"] == pytest.approx(total / math.log(2) / len(sentence), rel=1e-5)

    keys = ("tokenizer=huggingface", "tokenizer.source=llama", "train.length=16", "allow_overlap=true")
    batch = job(*keys, "data=jsonl", f"data.path={rows(['ab', 'cde'] * 20)}").task.batch(0, 0, 50)
    assert BOS not in batch["targets"] and EOS in batch["targets"]
    assert torch.equal(batch["documents"], (batch["inputs"] == BOS).cumsum(1))
    assert torch.equal(batch["targets"] == plugformer.IGNORED, batch["inputs"] == EOS)
    stream = job(*keys, "data=text", f"data.path={write('book.txt', sentence * 200)}").task.batch(0, 0, 4)
    assert stream["inputs"][0, 0] == BOS and BOS not in stream["targets"]


def test_masked_modelling_finds_no_boundary_by_value():
    llama()
    keys = ("task=mlm", "tokenizer=huggingface", "tokenizer.source=llama", "train.length=500", "data.validation=0.2")
    (batch,) = job(*keys, "data=jsonl", f"data.path={rows(CHATS)}").task.validation(1)
    assert int(batch["documents"].max()) == 6 + 1  # the EOS that closes the last one stands alone


def test_a_model_tuned_on_conversations_answers_them_here_and_in_transformers(cli):
    llama()
    rows([f"<s>u:{a}</s><s>a:{a.upper()}</s>" for a, _ in PAIRS] * 20)
    keys = ("tokenizer=huggingface", "tokenizer.source=llama", "data=jsonl", "data.path=rows.jsonl")
    cli("train", *T, *keys, "train.length=36", "train.steps=250", "allow_overlap=true", "out=run")
    assert [answers(cli, "run", [a], "chat")[0] for a, _ in PAIRS] == list("ABCDEFGH")
    cli("export", "pretrained=run", "out=exported")
    ours, theirs = plugformer.load("run").tokenizer, transformers.AutoTokenizer.from_pretrained("exported")
    turn = [{"role": "user", "content": "a"}]
    assert ours.chat(turn)[:2] == [EOS, BOS]
    assert theirs.apply_chat_template(turn, return_dict=False) == ours.chat(turn)
    assert theirs.encode("a") == ours.prompt("a") == plugformer.load("exported").tokenizer.prompt("a")


def test_a_prompt_opens_as_the_documents_did(cli):
    rows([f"{a} gives {b}." for a, b in PAIRS] * 75)
    cli("train", *T, "data=jsonl", "data.path=rows.jsonl", "train.steps=200", "allow_overlap=true", "out=run")
    assert answers(cli, "run", "abcdefgh") == [f" gives {b}." for _, b in PAIRS]
    cli("export", "pretrained=run", "out=exported")
    theirs = transformers.AutoTokenizer.from_pretrained("exported")
    assert theirs.encode("a") == plugformer.load("run").tokenizer.prompt("a")


def test_documents_after_a_stream_give_the_model_its_opening_and_its_end(cli):
    write("book.txt", "".join(f"ab {n}\n" for n in range(200)))
    cli("train", *T, "data=text", "data.path=book.txt", "train.steps=2", "out=first")
    again = ("pretrained=first", "data.path=book.txt", "data.documents=line", "device=cpu")
    cli("train", *again, "train.steps=2", "out=second")
    model = plugformer.load("second")
    assert model.tokenizer.prompt("") == [model.eos] == [model.tokenizer.special("eos")]
    cli("train", *again, "train.steps=0", "out=untrained")
    assert plugformer.load("untrained").tokenizer.prompt("") == []


@pytest.mark.parametrize("source", ["llama", pytest.param("google/flan-t5-small", marks=pytest.mark.hub)])
def test_a_prompt_is_not_closed(cli, source):
    llama("$A </s>")
    write("book.txt", "one two three four five six seven eight " * 100)
    keys = ("tokenizer=huggingface", f"tokenizer.source={source}", "data=text", "data.path=book.txt")
    cli("train", *T, *keys, "train.length=48", "train.batch_size=8", "train.steps=150", "allow_overlap=true", "out=run")
    (text,) = answers(cli, "run", ["one two three four"], "generate", "max_new_tokens=21")
    assert text.startswith(" five six seven eight")


@pytest.mark.hub
def test_smollm2_scores_conversations_as_transformers_does(cli):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    theirs = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    turns = [[{"role": "user", "content": a}, {"role": "assistant", "content": b}] for a, b in PAIRS[:3]]
    texts = tokenizer.apply_chat_template(turns, tokenize=False)
    total, count = surprise(theirs, [[EOS, *tokenizer.encode(text), EOS] for text in texts])
    assert scored(cli, name, "--input", rows(texts))["val_loss"] == pytest.approx(total / count, rel=1e-4)


def test_a_token_cache_of_the_older_form_is_not_reused(monkeypatch):
    monkeypatch.setattr(text_corpus, "CACHED_ABOVE", 10)
    keys = ("data=jsonl", f"data.path={rows(CHATS)}")
    with monkeypatch.context() as patch:
        patch.setattr(text_corpus, "FORMAT", 1)
        job(*keys)
    job(*keys)
    assert sorted(json.loads(path.read_text())["format"] for path in Path("cache").rglob("corpus.json")) == [1, 2]


def test_training_further_draws_new_batches_and_prints_its_settings(cli):
    cli("train", *T, "train.length=16", "train.steps=2", "out=0")
    for index in (1, 2):
        printed = cli("train", f"pretrained={index - 1}", "train.steps=2", "device=cpu", f"out={index}").err
        assert ("train.length=16, train.lr=0.0001 (it had 0.01)" in printed) == (index == 1)
        assert "train.length=16" in printed and "train.lr=0.0001" in printed
    assert [result(index)["earlier_runs"] for index in "012"] == [0, 1, 2]
    # With a rate too small to matter, the same batches would give the same losses.
    cli("train", *T, "train.steps=2", "train.lr=1e-12", "out=a")
    cli("train", "pretrained=a", "train.steps=2", "train.lr=1e-12", "device=cpu", "out=b")
    cli("train", "pretrained=b/checkpoint", "train.steps=2", "train.lr=1e-12", "device=cpu", "out=c")
    assert len({round(result(name)["curve"][0][1], 4) for name in "abc"}) == 3


def test_only_the_eos_that_ends_a_document_stands_for_its_closing_one():
    llama()
    tokenizer = plugformer.load("llama").tokenizer
    a, b = tokenizer.encode("ab")

    def packed(*passages):
        files = io.BytesIO(), io.BytesIO()
        pack_split([Passage(*each) for each in passages], tokenizer, [], "H", files, check_lossless=False)
        return list(memoryview(files[0].getvalue()).cast("H"))

    assert packed(("a</s>", True), ("b</s>", False), ("b", True)) == [EOS, a, EOS, b, EOS, b, EOS]
    assert packed(("a</s>", False), ("b</s>", False)) == [a, EOS, b, EOS]  # a stream has no closing token


def test_a_stored_run_that_doubled_eos_goes_on_so(cli):
    theirs, tokenizer = llama("<s> $A")
    data = "data=jsonl", f"data.path={rows(CHATS[:20])}", f"data.validation_path={rows(CHATS[20:], 'held.jsonl')}"
    keys = "pretrained=llama", *data, "train.steps=0", "train.length=100", "device=cpu", "out=old"
    cli("train", *keys, "task.second_eos=true", "task.replacement=true", "data.as_is=true", "allow_overlap=true")
    for name in ("run.json", "result.json"):
        record = json.loads((path := Path("old", name)).read_text())
        del record["run"]["task"]["second_eos"], record["pinned_settings"]
        path.write_text(json.dumps(record | {"format": 1, "notes": ["Warning: 30 document(s) end in EOS already."]}))
    total, count = surprise(theirs, [[*tokenizer.encode(t, add_special_tokens=False), EOS] for t in CHATS[20:]])
    assert scored(cli, "old")["val_loss"] == pytest.approx(total / count, rel=1e-5)
    cli("train", *keys, "resume=true")


def test_an_older_checkpoint_of_a_hub_model_goes_by_its_run_or_admits_a_guess(cli, caplog):
    llama("<s> $A")
    cli("train", "pretrained=llama", "data=jsonl", f"data.path={rows(CHATS)}", "train.steps=1", "out=run")
    description = json.loads((path := Path("run/checkpoint/plugformer.json")).read_text())
    assert description.pop("trained_opening") == [BOS]
    path.write_text(json.dumps(description | {"format": 1}))
    assert plugformer.load("run").tokenizer.prompt("") == [EOS] and "trained_opening" not in caplog.text
    moved = Path("run/checkpoint").rename("moved").resolve()
    assert plugformer.load(moved).tokenizer.prompt("") == [BOS] and '"trained_opening": [2]' in caplog.text
