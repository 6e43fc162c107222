"""What researchers do to a model's layers, and models that between them hold every registered part."""

import torch
from torch import nn
from torch.nn.utils import parametrize, prune

from plugformer.composition.overrides import quoted
from plugformer.conformance.selection import option_sets
from plugformer.registry.discovery import installed
from plugformer.registry.kinds import KINDS

MODEL_KINDS = ("attention", "modifier", "positional", "norm", "activation", "feedforward", "block", "embedding", "head")
NEEDS = {
    "attention=lstm": ["positional=none"],
    "attention=rnn": ["positional=none"],
    "embedding=token": ["embedding.segments=2"],
    "embedding=patch": ["architecture=encoder_only", "head=classifier"],
    "head=classifier": ["head.transform=tanh", "architecture=encoder_only"],
    "head=pooled": ["architecture=encoder_only"],
}


def every_part(folder):
    """Overrides for each registered part, with each of its sets of options."""
    (vectors := folder / "vectors.txt").write_text("1 3\nthe 1 2 3\n")
    needs = NEEDS | {"embedding=word2vec": [f"embedding.path={quoted(vectors)}", "embedding.width=3", "head.tied=true"]}
    yield ["architecture=encoder_decoder"]
    for kind in MODEL_KINDS:
        for name, entry in installed()[kind].items():
            choice = KINDS[kind].choosing(name)
            for options in option_sets(KINDS[kind].key_for(name), entry):
                yield [choice, *options, *needs.get(choice, [])]


def layers_with_weights(model):
    """By path. A container, such as a ParameterList, is never called in any model."""
    own = {path: m for path, m in model.named_modules() if next(m.parameters(recurse=False), None) is not None}
    return {path: m for path, m in own.items() if type(m).forward is not nn.Module.forward}


class Adapter(nn.Module):
    """A low-rank addition to a layer, as people write LoRA by hand."""

    def __init__(self, base):
        super().__init__()
        self.base, table = base, isinstance(base, nn.Embedding)
        inputs, outputs = base.weight.shape if table else base.weight.shape[::-1]
        self.down = nn.Embedding(inputs, 2) if table else nn.Linear(inputs, 2, bias=False)
        self.up = nn.Linear(2, outputs, bias=False)
        self.to(base.weight)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))

    def merged(self):
        change = self.down.weight @ self.up.weight.T if isinstance(self.base, nn.Embedding) else None
        return self.base.weight + (self.up.weight @ self.down.weight if change is None else change)


class AdapterWithWeight(Adapter):
    """As peft's, it shows the weight of its base, which leaves the addition out."""

    @property
    def weight(self):
        return self.base.weight


class Tanh(nn.Module):
    def forward(self, weight):
        return weight.tanh()


def wrap(model, path, cls=Adapter):
    model.set_submodule(path, adapter := cls(model.get_submodule(path)))
    return adapter


SURGERY = {
    "watch": lambda model, path: model.get_submodule(path).register_forward_hook(lambda *_: None),
    "hook": lambda model, path: model.get_submodule(path).register_forward_hook(lambda m, x, out: out * 0.5),
    "prune": lambda model, path: prune.l1_unstructured(model.get_submodule(path), "weight", 0.5),
    "prune for good": lambda model, path: prune.remove(SURGERY["prune"](model, path), "weight"),
    "parametrise": lambda model, path: parametrize.register_parametrization(
        model.get_submodule(path), "weight", Tanh()
    ),
    "wrap": wrap,
}


@torch.no_grad()
def greedy_by_full_passes(model, prompt, count):
    source = {"source": torch.tensor([prompt], device=model.device)} if model.reads_source else {}
    ids = [model.start_token] if source else list(prompt)
    for _ in range(count):
        ids.append(int(model(torch.tensor([ids], device=model.device), **source).logits[0, -1].argmax()))
    return ids[-count:]
