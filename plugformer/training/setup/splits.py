"""The data as a run's task gets it: with its validation data kept out of training, and with sketches of both."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from plugformer.data.corpora.overlap import TextGuard
from plugformer.data.readers.copies import telling_keys, without_held_out
from plugformer.identity.sketch import Sketch
from plugformer.registry.contracts.data import Data, Example, ExampleData, Mixture
from plugformer.registry.contracts.tokenizer import Tokenizer

EXAMPLES = "examples"
"""The unit of the sketches of examples."""
Examples = tuple[Sequence[Example], Sequence[Example]]


class Splits:
    """Stands between a source and its task, whichever plugins they come from. The task is given `data`.

    Only a run that `trains`, and does not `allow_overlap`, loses any training data. Validation data never changes.
    """

    def __init__(self, source: Data, tokenizer: Tokenizer | None, *, trains: bool, allow_overlap: bool) -> None:
        parts = source.parts() if isinstance(source, Mixture) else {"": (source, 1.0)}
        self.sources = {name: data for name, (data, _) in parts.items()}
        self.text = TextGuard(self.sources, tokenizer, trains=trains, allow_overlap=allow_overlap)
        self.examples = ExampleGuard(self.sources, trains=trains, allow_overlap=allow_overlap)
        guarded = {name: self._guarded(name, data) for name, data in self.sources.items()}
        guarded_parts = {name: (guarded[name], share) for name, (_, share) in parts.items()}
        self.data = _stand_in(source, parts=guarded_parts.copy) if isinstance(source, Mixture) else guarded[""]

    def notes(self) -> list[str]:
        return [*self.text.notes(), *self.examples.notes]

    def trained_on(self) -> list[Sketch]:
        """Of the training data that the task has read."""
        return [*self.text.trained_on(), *(Sketch.of(EXAMPLES, keys) for keys in self.examples.training_keys)]

    def trained_among(self, probe: Sketch) -> Sketch:
        """Those of its hashes that are in the training data. For text, this takes a pass over all of it."""
        batches = self.examples.training_keys if probe.unit == EXAMPLES else self.text.training_hashes(like=probe)
        hits = [hashes[np.isin(hashes, probe.hashes)] for hashes in batches]
        return Sketch.of(probe.unit, np.concatenate([probe.hashes[:0], *hits]), probe.limit)

    def held_out(self, like: Iterable[Sketch]) -> Iterator[tuple[str, Sketch]]:
        """Sketches of the validation data that the task has read, with their sources' names, to compare with `like`."""
        yield from self.examples.held_out
        yield from self.text.held_out(sketch for sketch in like if sketch.unit != EXAMPLES)

    def _guarded(self, name: str, data: Data) -> Data:
        methods = {"fingerprint": data.fingerprint, **self.text.methods_for(name)}
        if isinstance(data, ExampleData):
            methods["examples"] = partial(self.examples.splits, name)
        return _stand_in(data, **methods)


class ExampleGuard:
    """Gives each source's examples, without the training examples that any of the sources holds out."""

    def __init__(self, sources: Mapping[str, Data], *, trains: bool, allow_overlap: bool) -> None:
        self.sources = {name: data for name, data in sources.items() if isinstance(data, ExampleData)}
        self.trains, self.allow_overlap = trains, allow_overlap
        self.notes: list[str] = []
        self.training_keys: list[Any] = []
        self.held_out: list[tuple[str, Sketch]] = []
        self.fields: dict[tuple[str, ...], dict[str, Examples]] = {}
        """Each choice of fields that was read, with every source's examples."""

    def splits(self, name: str, fields: Sequence[str]) -> Examples:
        if (fields := tuple(fields)) not in self.fields:
            self.read(fields)
        training, held_out = self.fields[fields][name]
        return copy.copy(training), copy.copy(held_out)  # a task may sort or shuffle them in place

    def read(self, fields: tuple[str, ...]) -> None:
        found = {name: data.examples(fields) for name, data in self.sources.items()}
        held_keys = {name: _keys(held_out, fields) for name, (_, held_out) in found.items()}
        self.held_out += [(name, Sketch.of(EXAMPLES, keys)) for name, keys in held_keys.items()]
        all_held_out = [example for _, held_out in found.values() for example in held_out]
        for name, (training, held_out) in found.items() if self.trains else ():
            if self.allow_overlap:
                keys = _keys(training, fields)
            else:
                kept, notes = without_held_out(training, all_held_out, fields)
                found[name] = kept if len(kept) < len(training) else training, held_out
                self.notes += [f"{name}: {note}" if name else note for note in notes]
                # Repeats that are no leak in this run are none when its model is scored again.
                keys = np.setdiff1d(_keys(kept, fields), np.concatenate(list(held_keys.values())))
            self.training_keys.append(keys)
        self.fields[fields] = found


def _keys(examples: Sequence[Example], fields: tuple[str, ...]) -> Any:
    return np.frombuffer(b"".join(telling_keys(examples, fields)), "<u8")


def _stand_in(source: Data, **methods: Callable[..., Any]) -> Data:
    """A copy with other methods. They read `source`, so what that notes on itself meanwhile is copied over."""
    other = copy.copy(source)

    def call(method: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        result = method(*arguments, **keywords)
        vars(other).update({name: value for name, value in vars(source).items() if name not in methods})
        return result

    vars(other).update({name: partial(call, method) for name, method in methods.items()})
    return other
