"""A sweep that began under an earlier release's defaults. It goes on under them as a whole, or not at all.

Its arms may get more seeds and learning rates. A new or edited arm is held to today's defaults and checks, and since it
can be compared only with its like, so are all the others.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from plugformer.composition.spec import Tree
from plugformer.identity.hashing import tokens_digest
from plugformer.identity.runs import arm_settings, why_another_run
from plugformer.registry.errors import ConfigError
from plugformer.stored.format_1_sweeps import read_the_same
from plugformer.stored.runs import RUN, read_record
from plugformer.sweeps.manifest import MANIFEST, Arm, Sweep
from plugformer.training.folder.record import describe
from plugformer.training.folder.resuming import nearest_record, pinned_note
from plugformer.training.job import Job
from plugformer.training.setup.pretrained import pretrained_digest


@dataclass(frozen=True)
class EarlierSweep:
    arms: list[Arm]
    records: dict[str, tuple[Path, Tree]]
    """One `run.json` and its contents for each folder in `runs/` where a run has begun, by that folder's name."""
    _names: dict[str, str | None] = field(default_factory=dict)

    @classmethod
    def find(cls, folder: Path) -> "EarlierSweep | None":
        """The sweep that was last run in the folder, if its runs have pinned settings."""
        arms = Sweep.read(folder).arms if (folder / MANIFEST).exists() else []
        records: dict[str, tuple[Path, Tree]] = {}
        for path in (folder / run.folder / RUN for arm in arms for run in arm.runs):
            if path.parents[1].name not in records and (record := read_record(path)) is not None:
                if record["pinned_settings"] is None:
                    return None
                records[path.parents[1].name] = path, record
        return cls(arms, records) if records else None

    def nearest(self, overrides: Sequence[str]) -> Tree:
        """The record of the run whose command is most like this one. It may be of another arm, if this has none."""
        if (nearest := nearest_record((record for _, record in self.records.values()), overrides)) is None:
            raise ConfigError("No run of the earlier sweep is like this one.")
        return nearest

    def folder_name(self, job: Job) -> str | None:
        """The folder in `runs/` whose runs differ from this job only in their seeds."""
        if (key := job.fingerprint) not in self._names:
            self._names[key] = next((name for name, its in self.records.items() if _is_same(job, *its)), None)
        return self._names[key]

    def is_continued_by(self, arms: Sequence[Arm]) -> bool:
        """Whether each of these arms is one of its own, and keeps runs if it had any."""
        begun = {_keys(arm): _folder_names([arm]) & self.records.keys() for arm in self.arms}
        kept = (
            _keys(arm) in begun and (not begun[_keys(arm)] or begun[_keys(arm)] & _folder_names([arm])) for arm in arms
        )
        return all(kept) and not _folder_names(arms).isdisjoint(self.records)

    @property
    def note(self) -> str:
        kept = pinned_note(record for _, record in self.records.values())
        return f"{kept} For results under today's, add overwrite=true once, which leaves its runs where they are."


def _is_same(job: Job, path: Path, record: Tree) -> bool:
    stored = arm_settings(record["model"], record["run"], record["data_hash"])
    if stored["compile"] == "auto" and job.run.compile is False:  # a config file's `false` is read as the default
        stored["compile"] = False
    if stored != job.settings:
        return False
    now = describe(job)
    now["run"]["seed"] = record["seed"]
    if any(record[key] != now[key] for key in ("device", "precision")):
        return False
    registry = job.config.registry
    parts = [(registry[kind].find(choice.name), choice.options) for kind, choice in job.choices]
    start = pretrained_digest(job.blueprint), job.earlier_runs, job.task.document_opening
    harness = job.harness and (job.harness.suite.targets, job.harness.length)
    return why_another_run(record, now, extends=False, scored=True) is None and read_the_same(
        path, parts, job.blueprint.outline(), registry, start, tokens_digest(job.task.tokenizer), harness
    )


def _keys(arm: Arm) -> frozenset[str]:
    """Its overrides, without the flags, whose files may have moved."""
    return frozenset(text for text in arm.command if "=" in text)


def _folder_names(arms: Iterable[Arm]) -> set[str]:
    return {PurePosixPath(run.folder).parent.name for arm in arms for run in arm.runs}
