"""Which arms may be compared with each other, and by what metric."""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from plugformer.composition.spec import Tree
from plugformer.registry.errors import ConfigError, suggest
from plugformer.sweeps.manifest import DATA_HASH, Arm

PROBLEM_ROOTS = ("task", "data")
"""These keys say what is measured. Arms that differ in them are never compared."""
PER_TOKEN, PER_BYTE = ("val_loss", "perplexity"), "bits_per_byte"


@dataclass(frozen=True)
class Group:
    name: str
    members: list[int]
    """Places among the sweep's arms. The first is the baseline."""
    metric: str
    higher_is_better: bool
    note: str = ""


def group_arms(arms: Sequence[Arm], wanted: str | None) -> list[Group]:
    """A task that lacks the `wanted` metric keeps its headline."""
    known = {metric for arm in arms for metric in arm.metrics}
    if wanted is not None and wanted not in known:
        hint = " Add its length to eval.lengths=[...]." if "@" in wanted else ""
        raise ConfigError(f"metric={wanted}: no arm reports that. {suggest(wanted, known)}{hint}")
    problems = _split(range(len(arms)), lambda i: json.dumps([arms[i].task, _problem(arms[i])], sort_keys=True))
    names = _names([arms[members[0]] for members in problems])
    return [
        group
        for name, members in zip(names, problems, strict=True)
        for group in _comparable(name, members, arms, wanted)
    ]


def _comparable(name: str, members: list[int], arms: Sequence[Arm], wanted: str | None) -> Iterator[Group]:
    directions = arms[members[0]].metrics
    asked = any(wanted in arms[i].metrics for i in members)
    metric = wanted if wanted and asked else next(iter(directions))
    if lacking := [arms[i].name for i in members if metric not in arms[i].metrics]:
        raise ConfigError(f"metric={metric}: the arm {lacking[0]} does not report that. Choose one that all arms do.")
    base, at, length = metric.partition("@")
    by_tokenizer = _split(members, lambda i: arms[i].tokenizer)
    if len(by_tokenizer) == 1 or base not in PER_TOKEN:
        yield Group(name, members, metric, directions[metric])
    elif (per_byte := PER_BYTE + at + length) in directions:
        yield Group(name, members, per_byte, False, f"The tokenizers differ, so {per_byte} stands in for {metric}.")
    else:
        note = f"{metric} cannot be compared across tokenizers, so each has its own baseline."
        for alike in by_tokenizer:
            yield Group(f"{name}, tokens of {arms[alike[0]].name}", alike, metric, directions[metric], note)


def _problem(arm: Arm) -> Tree:
    return {key: value for key, value in arm.settings.items() if key.partition(".")[0] in PROBLEM_ROOTS}


def _names(firsts: list[Arm]) -> list[str]:
    """Each group's task and data, with the options that tell it from others of the same task."""
    problems, names = [_problem(arm) for arm in firsts], []
    for arm, own in zip(firsts, problems, strict=True):
        rivals = [other for other in problems if other.get("task") == own.get("task")]
        keys = [key for key in PROBLEM_ROOTS if own.get(key)]
        keys += [k for k, v in own.items() if "." in k and k != DATA_HASH and any(r.get(k, v) != v for r in rivals)]
        names.append(arm.task or " ".join(f"{key}={own[key]}" for key in keys))
    return [
        name if names.count(name) == 1 else f"{name} (data {own.get(DATA_HASH, '')[:8]})".strip()
        for name, own in zip(names, problems, strict=True)
    ]


def _split(members: Sequence[int], key: Callable[[int], str]) -> list[list[int]]:
    parts: dict[str, list[int]] = {}
    for member in members:
        parts.setdefault(key(member), []).append(member)
    return list(parts.values())
