"""From the labels in a file to a head's outputs."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any
from unicodedata import normalize

from plugformer.composition.spec import Tree
from plugformer.data.readers.records import as_number
from plugformer.registry.contracts.data import Example
from plugformer.registry.errors import ConfigError, InputError


@dataclass(frozen=True)
class Labels:
    names: list[str]
    """The head's outputs."""
    ids: dict[str, int]
    """The index in `names` of each label, as the data spells it after `label_text`."""
    notes: list[str]

    @classmethod
    def of(cls, found: Sequence[tuple[str, str]], training_size: int, base: Tree | None) -> "Labels":
        """`found` holds each label with its file and line, the training ones first.

        A pretrained head keeps its labels if the data's are among them, in any letter case, or are their positions.
        """
        places = dict(reversed(found))  # where each label first occurs
        names = sorted(places, key=lambda name: (as_number(name) is None, as_number(name) or 0, name))
        spellings: dict[str, str] = {}
        for name, _ in Counter(name for name, _ in found).most_common():
            if (usual := spellings.setdefault(name.casefold().removesuffix("."), name)) != name:
                raise InputError(f"{places[name]}: the label {name!r} looks like {usual!r}. Use one spelling.")
        head = (base or {}).get("head")
        stored = [str(name) for name in head.get("labels", ())] if isinstance(head, dict) else []
        positions = {name.casefold(): index for index, name in enumerate(stored)}
        if all(name.casefold() in positions for name in names):
            return cls(stored, {name: positions[name.casefold()] for name in names}, [])
        numbered = {str(index): index for index in range(len(stored))}
        positional = places.keys() <= numbered.keys() and not any(map(str.isdigit, stored))
        if positional and (len(names) == len(stored) or not training_size):
            meanings = ", ".join(f"{name} as {stored[int(name)]}" for name in names[:5])
            return cls(stored, numbered, [f"Labels are read as positions among the model's own: {meanings}."])
        trained = {name for name, _ in found[:training_size]}
        if training_size and found[training_size:] and not trained & {name for name, _ in found[training_size:]}:
            name, where = found[training_size]
            raise InputError(f"{where}: no validation label, such as {name!r}, is among the training labels.")
        unseen = [name for name in names if name not in trained and training_size]
        notes = [f"{len(unseen)} label(s) occur in validation alone, such as {unseen[0]!r}."] if unseen else []
        if "-1" in names and "0" in names:
            notes.append("The label -1 is a class like any other here. If it means unlabelled, remove those rows.")
        return cls(names, {name: index for index, name in enumerate(names)}, notes)

    def check(self, model: Any, pools: bool, usual: str) -> None:
        if list(model.head.labels) != self.names or model.head.pools != pools:
            raise ConfigError(f"head={model.spec.head.name} does not give this task's labels. Use head={usual}.")


def label_text(value: object, where: str) -> str:
    """1, 1.0 and 1,0 are one label."""
    if not isinstance(value, str | int | float):
        raise InputError(f"{where}: a label is one word or number, not {str(value)[:60]}.")
    text = normalize("NFKC", str(value)).strip()
    number = None if text.isdigit() else as_number(text)
    return str(int(number)) if number is not None and number.is_integer() else text


def class_labels(
    found: Sequence[tuple[object, str]], training_size: int, base: Tree | None
) -> tuple[Labels, list[int]]:
    """The labels of a task with one class for each example, and each example's id."""
    named = [(label_text(value, where), where) for value, where in found]
    distinct = len({name for name, _ in named})
    if distinct > max(20, len(named) // 2):
        raise InputError(
            f"{named[0][1]}: {named[0][0][:40]!r} is one of {distinct:,} labels in {len(named):,} examples, so this "
            "is hardly a column of classes. Choose the columns with data.columns=[...]."
        )
    non_numeric = [(name, where) for name, where in named if as_number(name) is None]
    few = max(1, len(named) // 100)
    if non_numeric and len(non_numeric) <= few and few < len(named) // 4:
        name, where = non_numeric[0]
        raise InputError(
            f"{where}: the label {name[:40]!r} is not a number, as the others are. Mend it, or set "
            "data.header=true if that line is a header."
        )
    labels = Labels.of(named, training_size, base)
    if len(labels.names) < 2:
        raise InputError(f"Every example has the label {labels.names[0]!r}, so there is nothing to tell apart.")
    return labels, [labels.ids[name] for name, _ in named]


def refuse_unlabelled(names: Sequence[str], ids: list[int], examples: Sequence[Example], training_size: int) -> None:
    """Refuse a -1 that is in validation alone, or that stands beside 0, 1 and 2 with no -2 to make a scale of them."""
    if not {"-1", "0"} <= set(names) or (index := names.index("-1")) not in ids or not training_size:
        return
    if (first := ids.index(index)) >= training_size or ("2" in names and "-2" not in names):
        raise InputError(
            f"{examples[first].where}: the label -1 seems to mean unlabelled, and would be scored as a class. Remove "
            f"the {ids.count(index):,} such row(s), or add task.minus_one=true if it is one."
        )
