"""Carrying a checkpoint's weights into a composition that may differ from the one they were trained in."""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from plugformer.checkpoints.format import tensors_of
from plugformer.components.architectures import Model
from plugformer.components.attention.softmax import SoftmaxAttention
from plugformer.components.embeddings import Patch
from plugformer.components.heads import LanguageHead
from plugformer.components.positional.absolute import Learned
from plugformer.components.weights import Linear, Table
from plugformer.composition.spec import Tree
from plugformer.registry.contracts.parts import Embedding


@dataclass(frozen=True)
class Conversion:
    source: str
    how: str
    apply: Callable[[Tensor], Tensor]
    """It may give fewer rows than the target has. The rest are drawn anew."""


@dataclass(frozen=True)
class Transfer:
    """What becomes of each weight, by its `state_dict` name."""

    kept: tuple[str, ...]
    converted: dict[str, Conversion]
    new: tuple[str, ...]
    dropped: tuple[str, ...]

    @classmethod
    def between(cls, old: Model, new: Model) -> "Transfer":
        """A weight is kept if its name and shape are unchanged and no conversion applies. Only shapes are read."""
        before, after = tensors_of(old), tensors_of(new)
        usable = {name for name in before if not (name.startswith("embedding.") and brings_weights(old, new))}
        converted = {
            name: conversion
            for rule in (_vocabulary, _positions, _grouped_heads, _labels)
            for name, conversion in rule(old, new)
            if name in after and conversion.source in usable
        }
        alike = {name for name in after if name in usable and before[name].shape == after[name].shape}
        kept = tuple(name for name in after if name in alike and name not in converted)
        used = alike | {conversion.source for conversion in converted.values()}
        fresh = tuple(name for name in after if name not in alike and name not in converted)
        return cls(kept, converted, fresh, tuple(name for name in before if name not in used))

    @property
    def changes(self) -> bool:
        return bool(self.converted or self.new or self.dropped)

    def to_data(self) -> Tree:
        converted = {name: conversion.how for name, conversion in self.converted.items()}
        return {"kept": list(self.kept), "converted": converted, "new": list(self.new), "dropped": list(self.dropped)}

    def __str__(self) -> str:
        counts = ", ".join(f"{len(names)} {fate}" for fate, names in self.to_data().items())
        converted = [f"{name} ({conversion.how})" for name, conversion in self.converted.items()]
        fates = {"converted": converted, "new, untrained": self.new, "dropped": self.dropped}
        return "\n".join([counts, *(f"  {fate}: {name}" for fate, names in fates.items() for name in _folded(names))])


def uses_init(transfer: Transfer, old: Model, new: Model) -> bool:
    """Whether any weight, or any row of one, is left as the model's `init` draws it."""
    before, after = tensors_of(old), tensors_of(new)
    grown = [name for name, c in transfer.converted.items() if len(c.apply(before[c.source])) < len(after[name])]
    drawn = {f"{path}.weight" for path, m in new.named_modules() if isinstance(m, Linear | Table) and m.std is None}
    return not drawn.isdisjoint([*transfer.new, *grown])


def brings_weights(old: Model, new: Model) -> bool:
    """Whether the embedding is swapped for one that has its own source of weights."""
    return type(new.embedding) is not type(old.embedding) and type(new.embedding).prime is not Embedding.prime


def _folded(names: Iterable[str]) -> Iterator[str]:
    """The names that differ only in their layer, on one line."""
    groups: dict[str, list[str]] = {}
    for name in names:
        groups.setdefault(re.sub(r"\.layers\.\d+\.", ".layers.*.", name), []).append(name)
    for pattern, members in groups.items():
        yield members[0] if len(members) == 1 else f"{pattern} in {len(members)} layers"


Conversions = Iterator[tuple[str, Conversion]]


def _rows(source: str, before: int, after: int) -> Conversion:
    how = f"first {min(before, after):,} rows kept" + (f", {after - before:,} new" if after > before else "")
    return Conversion(source, how, lambda tensor: tensor[:after])


def _vocabulary(old: Model, new: Model) -> Conversions:
    """A table that grows or shrinks keeps its rows, and a head that is untied starts as a copy of the table."""
    before, after = tensors_of(old), tensors_of(new)
    for name in ("embedding.tokens.weight", "embedding.segments.weight", "head.output.weight", "head.bias"):
        if name in before and name in after and len(before[name]) != len(after[name]):
            yield name, _rows(name, len(before[name]), len(after[name]))
    if isinstance(old.head, LanguageHead) and isinstance(new.head, LanguageHead) and old.head.output is None:
        copy = Conversion("embedding.tokens.weight", "copied from the embedding", lambda t: t[: new.spec.vocab_size])
        yield "head.output.weight", copy


def _positions(old: Model, new: Model) -> Conversions:
    """Learned positions keep their rows. Those of an image are resampled to its new grid of patches."""
    previous, first, second = dict(old.named_modules()), old.embedding, new.embedding
    for path, module in new.named_modules():
        if isinstance(module, Learned) and isinstance(was := previous.get(path), Learned):
            name, rows = f"{path}.table.weight", module.table.num_embeddings
            if (
                isinstance(first, Patch)
                and isinstance(second, Patch)
                and (first.grid, first.length) != (second.grid, second.length)
            ):
                yield name, Conversion(name, "resampled to the new grid", partial(_regrid, first, second, rows))
            elif was.table.num_embeddings != rows:
                yield name, _rows(name, was.table.num_embeddings, rows)


def _regrid(old: Patch, new: Patch, rows: int, table: Tensor) -> Tensor:
    leading = int(old.class_token is not None)
    grid = table[leading : old.length].T.reshape(1, -1, *old.grid)
    patches = F.interpolate(grid, new.grid, mode="bicubic")[0].flatten(1).T
    return (patches if new.class_token is None else torch.cat([table[:1] * leading, patches]))[:rows]


def _grouped_heads(old: Model, new: Model) -> Conversions:
    """Each new key and value head is the mean of those that its query heads had (Ainslie et al. 2023)."""
    previous = dict(old.named_modules())
    for path, module in new.named_modules():
        if isinstance(module, SoftmaxAttention) and isinstance(was := previous.get(path), SoftmaxAttention):
            before, after, queries = was.heads.key_value, module.heads.key_value, module.heads.query
            if before != after and (was.heads.query, was.heads.key_width) == (queries, module.heads.key_width):
                how = f"{before} heads {'pooled' if after < before else 'repeated'} to {after}"
                for name in (f"{path}.{part}.{leaf}" for part in ("key", "value") for leaf in ("weight", "bias")):
                    yield name, Conversion(name, how, partial(_regroup, before, after, queries))


def _regroup(before: int, after: int, queries: int, tensor: Tensor) -> Tensor:
    per_query = tensor.reshape(before, -1).repeat_interleave(queries // before, 0)
    return per_query.view(after, queries // after, -1).mean(1).view(-1, *tensor.shape[1:])


def _labels(old: Model, new: Model) -> Conversions:
    """The same labels in another order keep their own rows."""
    before, after = old.head.labels, new.head.labels
    if before != after and sorted(before) == sorted(after):
        order = [before.index(label) for label in after]
        for path, module in new.head.named_modules(prefix="head"):
            if getattr(module, "role", None) == "head":
                for name in (f"{path}.weight", f"{path}.bias"):
                    yield name, Conversion(name, "rows reordered by label", lambda tensor: tensor[order])
