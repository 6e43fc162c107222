"""Mixture-of-depths and the hourglass against their formulas, and what is said of a part that looks ahead."""

import json
import math

import pytest
import torch
import torch.nn.functional as F

import plugformer
from plugformer.analysis.flop_check import doubts_about_flops
from plugformer.components.inputs import Inputs
from plugformer.components.model.forward_pass import Record
from plugformer.conformance import composition_checks
from plugformer.training.checks import probe
from support import assert_close, gradients_of, small, tokens
from support.kit import assert_laws_hold
from support.runs import TINY, job, result

pytestmark = pytest.mark.usefixtures("ideas")

NOTE = "MixtureOfDepths looks ahead in training"


def through(inner, x):
    """[tokens, dim] through the inner layers' own modules, as the layers of a plain model."""
    plain = small(f"depth={len(inner.layers)}").double().decoder
    plain.layers, plain.final_norm = inner.layers, torch.nn.Identity()
    return plain(x[None], Inputs(), Record())[0]


def assert_same(model, actual, expected):
    assert_close(actual, expected, 1e-10)
    weights = torch.randn_like(actual)
    assert_close(*(gradients_of((each * weights).sum(), model) for each in (actual, expected)), 1e-9)


@pytest.mark.parametrize("training", [True, False])
def test_mixture_of_depths_equals_its_formula(training):
    model = small("depth=1", "block=mixture_of_depths", "block.share=0.3").double().train(training)
    block, x = model.decoder.layers[0], tokens(2, 12)
    mask = torch.stack([torch.arange(12) >= 0, torch.arange(12) % 3 > 0])
    rows, loss = [], 0
    for row, real in zip(x, mask, strict=True):
        h = model.embedding(row[None, real])[0]
        scores = block.router(block.norm(h))[:, 0]
        guesses = block.predictor(F.silu(block.hidden(block.norm(h).detach())))[:, 0]
        best = torch.zeros_like(scores).index_fill(
            0, scores.argsort(descending=True, stable=True)[: math.ceil(0.3 * len(h))], 1
        )
        loss += F.binary_cross_entropy_with_logits(guesses, best, reduction="sum") / mask.sum()
        chosen = (best if training else guesses > 0).nonzero()[:, 0]
        assert 0 < len(chosen) < len(h)
        rows.append(
            h.index_add(0, chosen, scores[chosen, None].sigmoid() * (through(block.inner, h[chosen]) - h[chosen]))
        )
    out, expected = model(x, mask), model.decoder.final_norm(torch.cat(rows))
    assert_same(model, out.hidden[mask] + out.aux_loss, expected + loss)


@pytest.mark.parametrize("option", ["block.every=3", "block.boundary=7"])
def test_the_hourglass_equals_its_formula(option):
    model, x = small("depth=1", "block=hourglass", option).double(), tokens(1, 16)
    x[0, [2, 3, 11, 15]] = 7
    documents = []
    for ids in x[0].split([7, 9]):
        h = model.embedding(ids[None])[0]
        edges = [t for t in range(len(ids)) if (t % 3 == 0 if "every" in option else t == 0 or ids[t] == 7)]
        updates = through(model.decoder.layers[0].inner, h[edges]) - h[edges]
        documents.append(h + updates[[sum(edge <= t for edge in edges) - 1 for t in range(len(ids))]])
    out = model(x, documents=(torch.arange(16) >= 7).long())
    assert_same(model, out.hidden[0], model.decoder.final_norm(torch.cat(documents)))


@torch.no_grad()
def test_a_held_value_skips_padding_and_chunks_and_ends_with_its_document(registry):
    class Holding(plugformer.Block):
        final_norm = False

        def __init__(self, dim):
            super().__init__()
            self.hold = plugformer.ForwardFill(dim)

        def forward(self, x, context):
            return self.hold(context.tokens[..., None].expand_as(x).float(), context.tokens > 9, context)

    plugformer.register("block", "holding", Holding)
    model, x = small("depth=1", "block=holding"), torch.tensor([[1, 11, 2, 12, 3, 4, 5, 13, 14, 6]])
    given = {"mask": x != 12, "documents": torch.tensor([[0, 0, 0, 0, 0, 1, 1, 1, 2, 2]])}
    for size in (1, 3, 10):
        cache = model.new_cache(1, 10)
        chunks = [
            {name: t[:, at : at + size] for name, t in {"inputs": x, **given}.items()} for at in range(0, 10, size)
        ]
        held = torch.cat([model(**chunk, cache=cache).hidden[0, :, 0] for chunk in chunks])
        assert held.tolist() == [0, 11, 11, 11, 11, 0, 0, 13, 14, 14]


def test_they_obey_the_laws_beside_mhc(device):
    blocks = ("layers.0.block=hourglass", "layers.0.block.layers=1", "layers.1.block=mixture_of_depths")
    found = composition_checks(*blocks, "connections.mhc=true", "connections.canon=true", device=device)
    kept = [check for check in found if check.law.name in ("causality", "cache", "padding", "gradients")]
    assert_laws_hold(kept)


def test_looking_ahead_is_excused_only_if_declared_in_training_and_within_a_row(registry):
    class Peeking(plugformer.FeedForward):
        def __init__(self, *, declared: bool = True, always: bool = False, axis: int = 1):
            super().__init__()
            self.looks_ahead_in_training, self.always, self.axis = declared, always, axis

        def forward(self, x, context):
            return x.mean(self.axis, keepdim=True).expand_as(x) if self.training or self.always else x

    plugformer.register("feedforward", "peeking", Peeking)
    keys = ("task=copy", "train.length=8", "feedforward=peeking")
    probe(job(*keys))
    for option, fault in {
        "declared=false": "leaks the future in training mode.*looks_ahead_in_training",
        "always=true": r"leaks the future\.",
        "axis=0": "leaks between the rows of a batch in training mode",
    }.items():
        with pytest.raises(plugformer.ConfigError, match=fault):
            probe(job(*keys, f"feedforward.{option}"))


def test_its_flops_are_those_of_training():
    assert not list(doubts_about_flops(job("task=copy", "block=mixture_of_depths").blueprint, 64))


def test_every_report_says_that_it_looks_ahead(cli, workplace, no_plots, monkeypatch):
    def says(text):
        return NOTE in " ".join(text.split())

    run = (*TINY, "task=copy", "train.length=8", "train.steps=1", "train.batch_size=2")
    printed = cli("train", *run, "block=mixture_of_depths", "out=run")
    assert says(printed.out + printed.err)
    assert says(result("run")["notes"][0])
    assert says(cli("describe", "block=mixture_of_depths").out)
    assert says(json.loads(cli("describe", "block=mixture_of_depths", "--json").out)["notes"][0])
    assert says(cli("ablate", *run, "block=pre_norm,mixture_of_depths", "seeds=1", "out=sweep").out)
    reports = [path for path in (workplace / "sweep").iterdir() if path.suffix in (".md", ".html", ".tex", ".csv")]
    assert len(reports) >= 4
    assert all(says(path.read_text()) for path in [*reports, workplace / "sweep/report.json"])

    causality = composition_checks("block=mixture_of_depths", thorough=False)[:1]
    monkeypatch.setattr("plugformer.cli.check.checks", lambda *given, **named: causality)
    assert says(cli("check", "block=mixture_of_depths").out)
    assert says(json.loads(cli("check", "block=mixture_of_depths", "--json").out)[0]["notes"][0])
