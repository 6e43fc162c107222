"""From a command line and its experiment to arms: a full grid, one factor at a time, or named arms."""

import json
import math
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from plugformer.composition.files import SLOTS
from plugformer.composition.overrides import key_of, parse, quoted, root_of
from plugformer.composition.spec import kind_of
from plugformer.composition.sweep import SWEEP_ROOTS, SweepSpec
from plugformer.identity.runs import PROBLEM_ROOTS, dotted
from plugformer.registry.catalog import Registry
from plugformer.registry.errors import ConfigError
from plugformer.registry.kinds import LISTS
from plugformer.registry.limits import MOST_JOBS
from plugformer.sweeps.designing.grid import last_of_each_key

WHOLE_SWEEP = ("seed", "out", "overwrite", "resume", "hydra", *SWEEP_ROOTS)
"""Keys that no arm may set for itself."""
LIST_HINTS = {"seeds": "It counts the seeds; list them as seed={}.", "lr_grid": "Write lr_grid=[{}]."}

Factor = dict[str, list[str]]
"""The overrides of each level, by its label. The first level is the baseline's."""


@dataclass(frozen=True)
class Variant:
    """An arm that has yet to be checked."""

    levels: dict[str, str]
    """The label of its level of each factor."""
    own: list[str]
    """The overrides that its levels stand for."""
    shared: list[str]
    """The overrides that have one value in the whole sweep."""
    problems: set[str]
    """The factors that choose its task or data."""
    unnamed: set[str]
    """The factors that its name leaves out."""
    size: str = ""
    """Its rung of the ladder."""

    @property
    def name(self) -> str:
        return " ".join(label for factor, label in self.levels.items() if factor not in self.unnamed) or "baseline"

    @property
    def overrides(self) -> list[str]:
        return last_of_each_key([*self.shared, *self.own])


def refuse_swept_settings(axes: Mapping[str, list[str]]) -> None:
    for key, texts in axes.items():
        if len(texts) > 1 and key != "seed" and root_of(texts[0]) in WHOLE_SWEEP:
            values = ",".join(text.partition("=")[2] for text in texts)
            hint = f"Write {key}=[{{}}]." if key.startswith("ladder.") else LIST_HINTS.get(key, "")
            raise ConfigError(f"{key} takes one value in ablate. {hint.replace('{}', values)}".strip())


def variants(axes: Mapping[str, list[str]], spec: SweepSpec, registry: Registry) -> list[Variant]:
    """Named arms are one factor, named tasks another, and each key with several values one more."""
    shared = [texts[0] for texts in axes.values() if len(texts) == 1 and root_of(texts[0]) not in WHOLE_SWEEP]
    named = {key: _named(key, entries) for key, entries in (("tasks", spec.tasks), ("arms", spec.arms)) if entries}
    swept = {key: {text: [text] for text in texts} for key, texts in axes.items() if len(texts) > 1 and key != "seed"}
    _refuse_clashes(named, swept, shared)
    factors = named | swept
    problems = {key for key in factors if key == "tasks" or key.partition(".")[0] in PROBLEM_ROOTS}
    compared, first = factors.keys() - problems, _first_levels(factors)
    found = []
    for levels in _combinations(factors, problems, spec.design == "grid"):
        unnamed = set(problems) if compared else set()
        unchanged = {key for key in compared if levels[key] == first[key]}
        if spec.design != "grid" and unchanged != compared:  # an arm is named by its one change
            unnamed |= unchanged
        own = [text for key, label in levels.items() for text in factors[key][label]]
        found.append(Variant(levels, own, shared, problems, unnamed))
    if not spec.ladder:
        return _where_options_fit(found, registry)
    rungs = _rungs(spec.ladder, {key_of(text) for variant in found for text in variant.overrides})
    _refuse_too_many(len(rungs) * len(found))
    return [variant for rung in rungs for variant in _where_options_fit([_at_rung(rung, v) for v in found], registry)]


def _rungs(ladder: Mapping[str, Any], taken: set[str]) -> list[dict[str, str]]:
    """The overrides of each size, by key."""
    lists = dotted(ladder)
    for key, values in lists.items():
        if not isinstance(values, list) or len(values) < 2:
            raise ConfigError(f"ladder.{key} needs a list of two values or more, as in ladder.dim=[32,64,128].")
        if key.partition(".")[0] in (*WHOLE_SWEEP, "experiment"):
            raise ConfigError(f"ladder.{key}: {key} belongs to the whole sweep, and cannot differ by size.")
        if key in taken:
            raise ConfigError(f"{key} is set by ladder.{key}, and also outside the ladder. Keep one of the two.")
    if len({len(values) for values in lists.values()}) > 1:
        counts = ", ".join(f"ladder.{key} has {len(values)}" for key, values in lists.items())
        raise ConfigError(f"A ladder's lists are zipped, so each needs one value for every size: {counts}.")
    rows = zip(*lists.values(), strict=True)
    rungs = [{key: f"{key}={_literal(value)}" for key, value in zip(lists, row, strict=True)} for row in rows]
    if twice := [rung for rung in rungs if rungs.count(rung) > 1]:
        raise ConfigError(f"The ladder has the size {' '.join(twice[0].values())} twice. List each once.")
    return rungs


def _at_rung(rung: dict[str, str], variant: Variant) -> Variant:
    levels, own = variant.levels | rung, [*variant.own, *rung.values()]
    problems, unnamed = variant.problems | {*rung}, variant.unnamed | {*rung}
    return Variant(levels, own, variant.shared, problems, unnamed, shlex.join(rung.values()))


def with_distinct_names(compared: list[Variant]) -> list[Variant]:
    """Arms that are compared although their task or data differs need that difference in their names."""
    varying = {key for key in compared[0].problems if len({variant.levels.get(key) for variant in compared}) > 1}
    return [replace(variant, unnamed=variant.unnamed - varying) for variant in compared]


def _refuse_too_many(arms: int) -> None:
    if arms > MOST_JOBS:
        raise ConfigError(f"These overrides make {arms:,} arms, and the limit is {MOST_JOBS:,}.")


def _first_levels(factors: dict[str, Factor]) -> dict[str, str]:
    return {key: next(iter(factor)) for key, factor in factors.items()}


def _combinations(factors: dict[str, Factor], problems: set[str], grid: bool) -> Iterator[dict[str, str]]:
    """Each arm's levels: a full grid, or one change at a time. In both, every arm runs on every task."""
    crossed = {key: factor for key, factor in factors.items() if grid or key in problems}
    changes = [{}, *({key: label} for key in factors if key not in crossed for label in list(factors[key])[1:])]
    _refuse_too_many(math.prod(map(len, crossed.values())) * len(changes))
    first = _first_levels(factors)
    for labels, change in product(product(*crossed.values()), changes):
        yield first | dict(zip(crossed, labels, strict=True)) | change


def _named(key: str, entries: Mapping[str, Any]) -> Factor:
    factor = {str(name): _overrides(f"{key}.{name}", entry) for name, entry in entries.items()}
    for name, texts in factor.items():
        for text in texts:
            if root_of(text) in WHOLE_SWEEP or root_of(text) == "experiment":
                raise ConfigError(f"{key}.{name} sets {text}, which belongs to the whole sweep. Move it to the top.")
            if parse(text).is_sweep_override():
                raise ConfigError(f"{key}.{name} gives {text} several values. Name one entry for each.")
    return factor


def _overrides(path: str, entry: Any) -> list[str]:
    """An entry is nested keys, a list of overrides, or a line of them."""
    if entry is None or isinstance(entry, Mapping):
        return [f"{key}={_literal(value)}" for key, value in dotted(entry or {}).items()]
    if isinstance(entry, list) and all(isinstance(text, str) for text in entry):
        return entry
    try:
        if isinstance(entry, str):
            return shlex.split(entry)
    except ValueError as error:
        raise ConfigError(f"{path}: {entry} cannot be read ({error}). Give a list of overrides.") from None
    raise ConfigError(f"{path}: {entry} is not valid. Give keys, as in {{norm: layer}}, or a list like [norm=layer].")


def _literal(value: Any) -> str:
    """A value from YAML, written in Hydra's override grammar."""
    if isinstance(value, list):
        return f"[{','.join(map(_literal, value))}]"
    if not isinstance(value, str):
        return repr(value) if isinstance(value, float) else json.dumps(value)
    reads_as_itself = re.fullmatch(r"[\w./:-]+", value, re.ASCII) and parse(f"k={value}").value() == value
    return value if reads_as_itself else quoted(value)


def _refuse_clashes(named: dict[str, Factor], swept: dict[str, Factor], shared: Sequence[str]) -> None:
    taken = dict.fromkeys(swept, "is swept")
    for key, factor in named.items():
        keys = [{key_of(text) for text in texts} for texts in factor.values()]
        if clashes := set.union(*keys) & taken.keys():
            clash = min(clashes)
            raise ConfigError(f"{clash} is set under {key} and also {taken[clash]}. Keep one, or add {key}=null.")
        for text in shared:
            if all(key_of(text) in own for own in keys):
                raise ConfigError(f"{text} would do nothing: all the {key} set {key_of(text)}. Leave it out.")
        taken |= dict.fromkeys(set.union(*keys), f"under {key}")


def _where_options_fit(found: list[Variant], registry: Registry) -> list[Variant]:
    """In `pattern=full,local pattern.window=8,16`, the window is for the arms whose pattern has one."""
    misfits = [_inapplicable_overrides(variant, registry) for variant in found]
    used = {text for v, unfit in zip(found, misfits, strict=True) for text in v.overrides if text not in unfit}
    kept: dict[tuple[tuple[str, str], ...], Variant] = {}
    for variant, unfit in zip(found, misfits, strict=True):
        # A value that no arm can use stays, to be refused.
        gone = set(map(key_of, unfit & used)) & {*variant.levels, *map(key_of, variant.shared)}
        levels = {factor: label for factor, label in variant.levels.items() if factor not in gone}
        own, shared = ([text for text in texts if key_of(text) not in gone] for texts in (variant.own, variant.shared))
        kept.setdefault(tuple(levels.items()), replace(variant, levels=levels, own=own, shared=shared))
    return list(kept.values())


def _inapplicable_overrides(variant: Variant, registry: Registry) -> set[str]:
    """Its overrides of options that the component it names does not have, or of a component that it turns off."""
    given = {key_of(text): text for text in variant.overrides}
    unfit = set()
    for key, text in given.items():
        slot, _, option = key.rpartition(".")
        if slot in given and (kind := slot.rpartition(".")[2]) in SLOTS and option != "name":
            entry = registry[kind_of(kind)].get(str(parse(given[slot]).value()))
            if entry is not None and option not in entry.options:
                unfit.add(text)
        in_list = slot.rpartition(".")[0].rpartition(".")[2] in LISTS  # as in modifiers.NAME.OPTION
        if slot in given and in_list and not parse(given[slot]).value():
            unfit.add(text)  # it would turn on again what this arm turns off
    return unfit
