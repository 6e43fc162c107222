"""Published models against transformers, in float32."""

import json
from pydoc_data.topics import topics

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import plugformer
from plugformer.data.pixels import read_image
from plugformer.inference.conversation import Conversation
from plugformer.inference.prediction import Item, Predictor
from support import assert_close
from support.peers import both

pytestmark = pytest.mark.hub

TEXTS = ["translate English to German: The old bridge, in Köln, is closed.", "Once upon a time"]
CHAT = "HuggingFaceTB/SmolLM2-135M-Instruct"


def pair(name, auto):
    theirs = getattr(transformers, auto).from_pretrained(name, dtype=torch.float32)
    return plugformer.load(name), theirs, transformers.AutoTokenizer.from_pretrained(name)


def encoded(ours, tokenizer):
    """Their batch, once our tokenizer is known to give the same ids."""
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    for text in (*TEXTS, ' "${x}", ёж 😀\n'):
        assert ours.tokenizer.prepare(text).ids == tokenizer(text)["input_ids"]
    given = dict(tokenizer(TEXTS, padding=True, padding_side="right", return_tensors="pt"))
    return {key: value for key, value in given.items() if key != "token_type_ids" or ours.embedding.segment_count}


@pytest.mark.parametrize(
    ("name", "auto"),
    [
        ("openai-community/gpt2", "AutoModelForCausalLM"),
        (CHAT, "AutoModelForCausalLM"),
        ("EleutherAI/pythia-70m", "AutoModelForCausalLM"),
        ("google-t5/t5-small", "AutoModelForSeq2SeqLM"),
    ],
)
def test_generators(name, auto):
    ours, theirs, tokenizer = pair(name, auto)
    given = encoded(ours, tokenizer)
    target = {"decoder_input_ids": given["input_ids"][:, :4]} if ours.reads_source else {}
    assert_close(*both(ours, theirs, given | target), 1e-4)
    prompt = ours.tokenizer.prompt(TEXTS[0 if ours.reads_source else 1])
    for beams in (1, 4):
        decoding = plugformer.component("decoding", "beam", beams=4) if beams > 1 else None
        expected = theirs.generate(torch.tensor([prompt]), max_new_tokens=8, num_beams=beams, do_sample=False)
        (result,) = ours.generate([prompt], 8, decoding=decoding)
        assert result.tokens == expected[0, 1 if ours.reads_source else len(prompt) :].tolist()


@pytest.mark.parametrize(
    ("name", "auto", "item", "read", "expected"),
    [
        (
            "google-bert/bert-base-uncased",
            "AutoModelForMaskedLM",
            Item("Paris is the <mask> of France."),
            lambda result: result["masks"][0][0]["token"],
            "capital",
        ),
        (
            "dslim/bert-base-NER",
            "AutoModelForTokenClassification",
            Item("😀 Angela Merkel flew to Düsseldorf."),
            lambda result: [(e["label"], e["start"], e["end"]) for e in result["entities"]],
            [("PER", 2, 15), ("LOC", 24, 34)],
        ),
        (
            "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
            "AutoModelForSequenceClassification",
            Item("A dull, lifeless film."),
            lambda result: result["label"],
            "NEGATIVE",
        ),
        (
            "sentence-transformers/all-MiniLM-L6-v2",
            "AutoModel",
            Item("A man plays the guitar.", "A man is playing a guitar."),
            lambda result: result["similarity"] > 0.9,
            True,
        ),
    ],
    ids=["masks", "entities", "classes", "similarity"],
)
def test_encoders(name, auto, item, read, expected, tmp_path):
    ours, theirs, tokenizer = pair(name, auto)
    assert_close(*both(ours, theirs, encoded(ours, tokenizer)), 1e-4)
    framed, their_pair = ours.tokenizer.prepare(*TEXTS), tokenizer(*TEXTS, return_token_type_ids=True)
    assert (framed.ids, framed.segments) == (their_pair["input_ids"], their_pair["token_type_ids"])
    assert read(next(Predictor(ours)([item]))) == expected
    if item.pair:
        plugformer.export(ours, tmp_path)
        assert transformers.AutoTokenizer.from_pretrained(tmp_path)(*TEXTS) == tokenizer(*TEXTS)


def test_modernbert_on_a_text_longer_than_its_window():
    ours, theirs, tokenizer = pair("answerdotai/ModernBERT-base", "AutoModelForMaskedLM")
    encoded(ours, tokenizer)
    given = dict(tokenizer([topics["class"][:1500], TEXTS[0]], padding=True, return_tensors="pt"))
    assert given["input_ids"].shape[1] > 300
    assert_close(*both(ours, theirs, given), 1e-4)
    (result,) = Predictor(ours)([Item("The capital of France is [MASK].")])
    assert result["masks"][0][0]["token"].strip() == "Paris"


def test_vit(tmp_path):
    name, path = "google/vit-base-patch16-224", tmp_path / "noise.png"
    Image.fromarray(np.random.default_rng(0).integers(256, size=(60, 300, 3), dtype=np.uint8)).save(path)
    ours, theirs = plugformer.load(name), transformers.ViTForImageClassification.from_pretrained(name)
    pixels = transformers.ViTImageProcessorPil.from_pretrained(name)(Image.open(path), return_tensors="pt")
    assert_close(read_image(path, ours.embedding.image_format)[None], pixels["pixel_values"])
    assert_close(*both(ours, theirs, dict(pixels)), 1e-4)
    assert ours.head.labels == tuple(theirs.config.id2label[index] for index in range(1000))


def test_chat_follows_the_template_and_keeps_its_cache():
    conversation = Conversation(plugformer.load(CHAT, "max_new_tokens=16"), system="Be brief.")
    conversation.reply("My name is Zoe. Say hi.")
    reply = conversation.reply("What is my name?")
    tokenizer = transformers.AutoTokenizer.from_pretrained(CHAT)
    prompt = tokenizer.apply_chat_template(conversation.messages[:-1], add_generation_prompt=True)["input_ids"]
    assert conversation.memory.tokens[: len(prompt)] == prompt
    assert reply.cached > len(prompt) - 20 and "Zoe" in reply.text


def test_eval_gives_the_perplexity_of_transformers(cli, tmp_path):
    name, text = "openai-community/gpt2", "The old bridge was closed for eleven years, and then it opened again."
    (tmp_path / "text.txt").write_text(text)
    found = json.loads(cli("eval", f"pretrained={name}", "--input", "text.txt", "--json").out)
    ids = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt")["input_ids"]
    loss = transformers.AutoModelForCausalLM.from_pretrained(name)(ids, labels=ids).loss
    assert found["perplexity"] == pytest.approx(loss.exp().item(), rel=1e-4)
