"""A model of a single stream is scored on documents without the EOS that it never learnt."""

import math

import pytest
import torch
import torch.nn.functional as F

import plugformer
from plugformer.data.corpora import text_corpus
from plugformer.data.tokenizers import Bytes
from support.runs import json_lines, trained

pytestmark = pytest.mark.usefixtures("workplace")
DOCUMENTS = ["not so", "o", "to note", "one to ten"]


class Framed(Bytes):
    """It has special tokens of its own, as a hub's tokenizer does."""

    def __init__(self, *, bos: bool = False):
        self.own = {"eos": 1, "start": 2 if bos else None}

    def special(self, role):
        return self.own.get(role, super().special(role))


@pytest.fixture(autouse=True)
def documents(workplace, registry):
    plugformer.register("tokenizer", "framed", Framed)
    json_lines("documents.jsonl", [{"text": text} for text in DOCUMENTS])


@torch.no_grad()
def losses_alone(source, closing=()):
    """Of each token, with each document run through the model by itself."""
    model = plugformer.load(source)
    rows = [torch.tensor([*model.tokenizer.prompt(text), *closing]) for text in DOCUMENTS]
    return torch.cat([F.cross_entropy(model(row[None]).logits[0, :-1], row[1:], reduction="none") for row in rows])


@pytest.mark.parametrize("tokenizer", ["byte", "framed", "framed tokenizer.bos=true"])
@pytest.mark.parametrize("cached_above", [0, 10**6])
def test_each_document_is_scored_as_it_would_be_alone(monkeypatch, tokenizer, cached_above):
    monkeypatch.setattr(text_corpus, "CACHED_ABOVE", cached_above)
    trained(*f"tokenizer={tokenizer}".split(), "out=run")
    losses = losses_alone("run")
    scored = plugformer.evaluate("pretrained=run", input="documents.jsonl", quiet=True)
    assert scored["val_loss"] == pytest.approx(float(losses.mean()), rel=1e-5)
    assert scored["bits_per_byte"] == pytest.approx(float(losses.mean()) / math.log(2), rel=1e-5)
    keys = ("pretrained=run", "data=jsonl", "data.path=documents.jsonl")
    assert trained(*keys, "data.validation=1.0", "train.steps=0").metrics["val_loss"] == pytest.approx(
        scored["val_loss"], rel=1e-5
    )

    json_lines("others.jsonl", [{"text": "a b c d e f g h i j k l m n o p q r"}])
    tuned = trained(*keys, "data.path=others.jsonl", "data.validation_path=documents.jsonl", "out=tuned")
    losses = losses_alone("tuned", [tuned.model.tokenizer.special("eos")])
    scored = plugformer.evaluate("pretrained=tuned", input="documents.jsonl", quiet=True)
    assert scored["val_loss"] == pytest.approx(float(losses.mean()), rel=1e-5)


def test_a_masked_model_gets_no_new_token_either():
    trained("task=mlm", "tokenizer=byte", "out=run")
    assert text_corpus.NO_EOS in plugformer.evaluate("pretrained=run", input="documents.jsonl", quiet=True)["notes"]


def test_a_task_that_cannot_do_without_a_new_token_is_refused():
    trained("tokenizer=byte", "out=run")
    json_lines("chats.jsonl", [{"prompt": "a", "completion": "b"}])
    with pytest.raises(plugformer.ConfigError, match=r"task=chat needs 1 token\(s\) that run was never trained on"):
        plugformer.evaluate("pretrained=run", "task=chat", input="chats.jsonl")
