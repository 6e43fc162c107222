"""Reading any folder of runs as a sweep, such as one from `train -m` or a shell loop."""

import json
import re
from dataclasses import replace
from pathlib import Path

from plugformer.composition.overrides import key_of
from plugformer.composition.spec import Tree
from plugformer.identity.metrics import metrics_of
from plugformer.identity.runs import arm_settings, changed_inputs, have_other_versions, significant_overrides
from plugformer.registry.errors import CheckpointError, InputError
from plugformer.stored.format_1 import implied_identities
from plugformer.stored.formats import NewerFormat
from plugformer.stored.runs import RESULT, RUN, read_record
from plugformer.sweeps.manifest import MANIFEST, Arm, Run, Sweep
from plugformer.sweeps.outcomes import Outcome


def sweep_in(folder: Path) -> Sweep:
    """The folder's `sweep.json` or, without one, the sweep that its runs make up."""
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder. Name the out= folder of `plugformer ablate` or `train -m`.")
    return Sweep.read(folder) if (folder / MANIFEST).exists() else _from_runs(folder)


def _from_runs(folder: Path) -> Sweep:
    """Runs that differ only in seed are one arm. The first, counting 2 before 10, is the baseline."""
    paths = {file.parent.relative_to(folder).as_posix() for name in (RESULT, RUN) for file in folder.rglob(name)}
    arms: dict[tuple[str, int], Arm] = {}
    firsts: dict[str, list[Tree]] = {}  # by their settings and code, the first record of each arm
    notes = []
    for path in sorted(paths, key=_natural_order):
        if (record := _record(folder / path)) is None:
            notes.append(f"{path} was left out: it holds no readable record of a run.")
            continue
        found = _arm(record)
        identity = [found.settings, record.get("plugins"), record["plugin_code"]]
        alike = firsts.setdefault(key := json.dumps(identity, sort_keys=True), [])
        variant = next((i for i, first in enumerate(alike) if _ran_alike(first, record)), len(alike))
        if variant == len(alike):
            alike.append(record)
        arm = arms.setdefault((key, variant), found)
        run = Run(record["seed"], path)
        if (earlier := next((each for each in arm.runs if each.seed == run.seed), None)) is None:
            arm.runs.append(run)
            continue
        if Outcome.read(folder / path).finished and not Outcome.read(folder / earlier.folder).finished:
            arm.runs[arm.runs.index(earlier)], run, earlier = run, earlier, run
        notes.append(f"{run.folder} was left out: it repeats {earlier.folder}, seed and all.")
    if not arms:
        raise InputError(f"{folder} holds no runs. Name the out= folder of `plugformer ablate` or `train -m`.")
    return Sweep(arms=_named(_with_identities(list(arms.values()))), notes=notes)


def _ran_alike(one: Tree, other: Tree) -> bool:
    return not (changed_inputs(one, other) or have_other_versions(one, other))


def _natural_order(name: str) -> list[int | str]:
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", name))]


def _record(folder: Path) -> Tree | None:
    for name in (RESULT, RUN):
        try:
            record = read_record(folder / name)
        except NewerFormat:
            raise
        except CheckpointError:
            continue
        if record is not None and {"overrides", "seed", "run", "model", "data_hash", "metric_names"} <= record.keys():
            return record
    return None


def _arm(record: Tree) -> Arm:
    run = record["run"]
    return Arm(
        name="",
        overrides=[],
        runs=[],
        settings=arm_settings(record["model"], run, record["data_hash"]),
        metrics=metrics_of(record["metric_names"], run["eval"]["lengths"], record["harness_metrics"]),
        tokenizer=json.dumps([run["tokenizer"], run["pretrained"], record["model"]["vocab_size"]]),
        identities=record["metric_identities"] or {},
        costs=record.get("costs", {}),
        command=[text for text in significant_overrides(record["overrides"]) if key_of(text) != "seed"],
    )


def _with_identities(arms: list[Arm]) -> list[Arm]:
    """If any run recorded no metric identities, all go by their settings, so that they can still be compared."""
    if all(arm.identities.keys() >= arm.metrics.keys() for arm in arms):
        return arms
    return [replace(arm, identities=implied_identities(arm.settings, arm.tokenizer, list(arm.metrics))) for arm in arms]


def _named(arms: list[Arm]) -> list[Arm]:
    """Name each arm by those of its overrides that not all the arms have."""
    common = set.intersection(*(set(arm.command) for arm in arms))
    differences = [[text for text in arm.command if text not in common] for arm in arms]
    names = [" ".join(own) or "baseline" for own in differences]
    return [
        replace(
            arm,
            name=name if names.count(name) == 1 else f"{name} ({arm.runs[0].folder})",
            overrides=own,
            levels={key_of(text): text for text in own},
        )
        for arm, own, name in zip(arms, differences, names, strict=True)
    ]
