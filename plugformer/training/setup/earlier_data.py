"""Reading again the data that a model's earlier runs trained on, where its checkpoint does not say enough of it."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from plugformer.composition.spec import Choice, Tree
from plugformer.data.corpora.overlap import FORMAT
from plugformer.data.corpora.text_corpus import cache_folder
from plugformer.identity.hashing import digest
from plugformer.identity.sketch import Sketch, bounded
from plugformer.registry.catalog import Registry
from plugformer.registry.contracts.data import Data, ExampleData
from plugformer.registry.contracts.importer import Pretrained
from plugformer.registry.errors import PlugformerError
from plugformer.stored.runs import run_beside
from plugformer.training.setup.splits import Splits
from plugformer.utils.storage import read_json, write_json


@dataclass(frozen=True)
class EarlierData:
    """The data that the records of `start`'s runs name. `data` and `splits` are those of the present run."""

    start: Pretrained
    data: Choice | None
    splits: Splits
    registry: Registry

    def sketches(self) -> tuple[tuple[Sketch, ...], bool]:
        """For a checkpoint that has none. The second value is whether all the data was found."""
        found = [self._reopened(record) for record in self.records() if record["run"]["data"]]
        sketches = bounded(sketch for splits in found if splits is not None for sketch in splits.trained_on())
        return sketches, None not in found and self._has_every_record()

    def search(self, probe: Sketch, data_hash: str) -> tuple[list[Sketch], bool]:
        """For each run, those of the hashes in `probe` that it trained on, and whether all the data was found.

        The probe is of the validation data of `data_hash`, which a run on the same data has kept out of training.
        """
        runs = (record for record in self.records() if record["run"]["data"])
        found = [self._hits(r, probe) for r in runs if r["data_hash"] != data_hash or r["run"]["allow_overlap"]]
        return [hits for hits in found if hits is not None], None not in found and self._has_every_record()

    def _hits(self, record: Tree, probe: Sketch) -> Sketch | None:
        """It takes a pass over the data, so the outcome for a large corpus is cached."""
        key = digest(FORMAT, record["data_hash"], record["run"]["allow_overlap"], probe.to_data())
        entry = cache_folder() / key / "trained_on.json"
        with suppress(OSError, ValueError, KeyError, TypeError):  # it is missing or damaged
            return Sketch.from_data(read_json(entry))
        if (splits := self._reopened(record)) is None:
            return None
        if not splits.text.is_large:
            return splits.trained_among(probe)
        logging.getLogger("plugformer").info("Looking for the validation data in an earlier run's corpus.")
        hits = splits.trained_among(probe)
        entry.parent.mkdir(parents=True, exist_ok=True)
        write_json(entry, hits.to_data())
        return hits

    def _has_every_record(self) -> bool:
        return len(list(self.records())) == self.start.earlier_runs

    def records(self) -> Iterator[Tree]:
        """Those of the runs that trained the model, the latest first, as far as they are still there."""
        source: str | None = self.start.source
        runs, visited = self.start.earlier_runs, set()
        while runs and source not in visited and (record := run_beside(source)) is not None:
            visited.add(source)
            if record["run"]["train"]["steps"]:
                runs -= 1
                yield record
            source = record["run"]["pretrained"]

    def _reopened(self, record: Tree) -> Splits | None:
        """Files that have moved may be those of the present run. The hash in the record says if they are."""
        before: Tree = record["run"]["data"]
        now = {} if self.data is None else self.data.to_data()
        moved = before | {key: path for key, path in now.items() if key.endswith("path") and path and before.get(key)}
        for options in (before, moved) if moved != before else (before,):
            with suppress(PlugformerError, OSError):
                if (splits := self._read(record, options)) is not None:
                    return splits
        return None

    def _read(self, record: Tree, options: Tree) -> Splits | None:
        """None unless `options` give the data that the run had. Examples are read with the present run's fields."""
        reader = self.registry["data"].find(options["name"])
        source: Data = reader.create(reader.check({key: v for key, v in options.items() if key != "name"}, "data"))
        reads_text = self.registry["task"].find(record["run"]["task"]["name"]).cls.file_data == "text"
        splits = Splits(source, None, trains=True, allow_overlap=record["run"]["allow_overlap"])
        if as_text := reads_text or not all(isinstance(data, ExampleData) for data in splits.sources.values()):
            splits.text.was_read = True
        for fields in () if as_text else self.splits.examples.fields:
            splits.examples.read(fields)
        return splits if source.fingerprint() in (None, record["data_hash"]) else None
