"""A model on a CPU whose attention is planned as it would be on a card."""

from contextlib import contextmanager
from dataclasses import replace

import torch

from plugformer.components.model.layer_context import LayerContext
from plugformer.plugins.sparse import flex_support
from support.cards import on_card


@contextmanager
def model_on(card, monkeypatch):
    """Yields the calls to PyTorch's fused attention."""

    def request(*arguments, plain=LayerContext._request):
        return replace(plain(*arguments), device=torch.device("cuda"))

    with monkeypatch.context() as patch, on_card(card) as calls:
        patch.setattr(LayerContext, "_request", request)
        patch.setattr(flex_support, "_outcomes", {})
        patch.setattr(flex_support, "_told", set())
        yield calls
