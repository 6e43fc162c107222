"""Sentence vectors from MiniLM for the pairs of STS-B, from text to cosines."""

import csv
from functools import partial

import torch
from contest import OURS, Contest, Entry, Setting
from transformers import AutoTokenizer, BertModel

import plugformer
from plugformer.inference.prediction import Item, Predictor

MINILM, BATCH = "sentence-transformers/all-MiniLM-L6-v2", 32
WEIGHTS = 6 * 12 * 384**2


def minilm(setting: Setting) -> list[Contest]:
    with (setting.data / "stsb/dev.csv").open(encoding="utf-8", newline="") as file:
        pairs = [row[:2] for row in csv.reader(file)]
    texts = [text for pair in pairs for text in pair]
    flops = 2 * WEIGHTS * sum(map(len, AutoTokenizer.from_pretrained(MINILM)(texts).input_ids))
    rivals = {OURS: partial(_ours, setting, pairs), "transformers": partial(_transformers, setting, texts)}
    judge = partial(_same_cosines, 1e-5 if setting.dtype == torch.float32 else 5e-2)
    targets = {"transformers": 1.5} if setting.device.type == "cpu" else {}
    return [Contest("MiniLM, STS-B", rivals, judge, targets, (len(texts), "sentences"), flops)]


def _ours(setting, pairs) -> Entry:
    """What `plugformer predict` runs."""
    predictor = Predictor(plugformer.load(MINILM).to(setting.device, setting.dtype), batch_size=BATCH)

    def turn():
        return [result["similarity"] for result in predictor([Item(*pair) for pair in pairs])]

    return Entry(turn, turn)


def _transformers(setting, texts) -> Entry:
    """Batches are sorted by length, as sentence-transformers does, so that little is padding."""
    options = {"dtype": setting.dtype, "attn_implementation": "sdpa", "add_pooling_layer": False}
    model = BertModel.from_pretrained(MINILM, **options).to(setting.device)
    tokenizer = AutoTokenizer.from_pretrained(MINILM)

    @torch.inference_mode()
    def turn():
        order = torch.tensor([len(text) for text in texts]).argsort()
        vectors = torch.empty(len(texts), model.config.hidden_size)
        for rows in order.split(BATCH):
            inputs = tokenizer([texts[row] for row in rows], padding=True, return_tensors="pt").to(setting.device)
            vectors[rows] = (model(**inputs).last_hidden_state * inputs.attention_mask[..., None]).sum(1).float().cpu()
        return torch.cosine_similarity(vectors[0::2], vectors[1::2]).tolist()

    return Entry(turn, turn)


def _same_cosines(tolerance: float, answers: dict[str, list[float]]) -> str:
    apart = float((torch.tensor(answers[OURS]) - torch.tensor(answers["transformers"])).abs().max())
    assert apart <= tolerance, f"the cosines are {apart} apart"
    return f"the cosines agree to {apart:.0e}."
