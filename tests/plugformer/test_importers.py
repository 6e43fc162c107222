"""An importer from another package, written against the public contract alone."""

import json
from importlib.metadata import entry_points
from pathlib import Path

import pytest
import torch

import plugformer
from plugformer.blueprint import create_model
from plugformer.composition.config import configure
from plugformer.registry.catalog import Registrar
from plugformer.registry.discovery import discover
from plugformer.registry.entries import Origin
from support import small, tokens
from support.peers import tiny


class Lists(plugformer.Pretrained):
    def __init__(self, source):
        self.source, self.stored = source, json.loads(Path(source).read_text())
        self.base = self.stored["model"]

    def tensors(self, wanted):
        return ((name, torch.tensor(values)) for name, values in self.stored["weights"].items())


class ListImporter(plugformer.Importer):
    def declines(self, source):
        return None if source.endswith(".lists") else "it is not a .lists file."

    def open(self, source):
        return Lists(source)


def test_another_package_s_importer_loads_and_swaps(tmp_path):
    registry, registrar = discover(entry_points(group="plugformer")), Registrar(Origin("lists"))
    registrar.add("importer", "lists", ListImporter)
    registry.accept(registrar)

    def load(name, *overrides):
        return create_model(configure([f"pretrained={tmp_path / name}", *overrides], registry=registry))

    model = small()
    weights = {name: tensor.tolist() for name, tensor in model.state_dict().items()}
    (tmp_path / "a.lists").write_text(json.dumps({"model": model.spec.to_data(), "weights": weights}))
    assert torch.equal(load("a.lists")(tokens(1, 5)).logits, model(tokens(1, 5)).logits)
    assert len(load("a.lists", "attention=mqa").transfer.converted) == 4
    with pytest.raises(plugformer.CheckpointError, match=r"huggingface: .*\n  lists: it is not a \.lists file"):
        load("b.other")


def test_loading_draws_no_weights(tmp_path, monkeypatch):
    theirs = tiny("GPT2LMHeadModel", tmp_path)
    for name in ("normal_", "uniform_"):
        monkeypatch.setattr(torch.Tensor, name, lambda *_, **__: pytest.fail("a weight was drawn"))
    assert torch.equal(plugformer.load(tmp_path).embedding.tokens.weight, theirs.lm_head.weight)
