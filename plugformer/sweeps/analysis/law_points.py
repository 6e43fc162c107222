"""The runs of a folder as the data points to which a scaling law is fitted."""

import json
import re
import shlex
from collections.abc import Sequence
from pathlib import Path

from plugformer.composition.overrides import as_tree
from plugformer.composition.run import Affects, keys_affecting
from plugformer.identity.runs import dotted
from plugformer.registry.errors import ConfigError, InputError, suggest
from plugformer.sweeps.analysis.arms import ArmSummary
from plugformer.sweeps.analysis.summary import summarise
from plugformer.sweeps.discovery import sweep_in

SIZE_WORDS = {"dim", "depth", "heads", "hidden", "warmup", "size", "accumulate", "every", "length"}
"""A key that ends in one of these, such as `attention.kv_heads`, may differ between sizes and budgets alone."""


def law_points(folder: Path, where: str, metric: str) -> tuple[list[float], list[float], list[float]]:
    """Each run's parameters, tokens and `metric`. Each size and budget counts at its best learning rate."""
    every = summarise(sweep_in(folder), folder).arms
    arms = _matching([arm for arm in every if not arm.completed or (arm.budget and arm.budget[1])], where)
    if not (scored := [arm for arm in arms if arm.estimate(metric).n]):
        known = {name for arm in arms for name in arm.arm.metrics}
        hint = f" that reports {metric}. {suggest(metric, known)}" if any(a.completed for a in arms) else "."
        raise InputError(f"{folder} holds no completed training run{hint}")
    if any(arm.arm.metrics.get(metric) for arm in scored):
        raise InputError(f"A scaling law is of a loss, and {metric} is better when higher.")
    _refuse_mixed(scored, metric)
    tuned: dict[str, list[ArmSummary]] = {}
    for arm in arms:
        tuned.setdefault(json.dumps(arm.arm.settings | {"train.lr": None}, sort_keys=True), []).append(arm)
    # A size and budget that has no score at all is only a point fewer, which biases no other.
    best = (_at_best_rate(alike, metric, folder) for alike in tuned.values() if any(arm in scored for arm in alike))
    runs = [outcome for arm in best for outcome in arm.completed]
    parameters, tokens = ([outcome.result[key] for outcome in runs] for key in ("parameters", "tokens"))
    return parameters, tokens, [outcome.metrics[metric] for outcome in runs]


def _at_best_rate(alike: Sequence[ArmSummary], metric: str, folder: Path) -> ArmSummary:
    """Of arms that differ only in learning rate, the best of those that trained to the end under every seed.

    The seeds that survive a divergence flatter their rate, and a run that was stopped early has not decayed its own.
    """
    for run, outcome in (each for arm in alike for each in arm.runs):
        if not outcome.finished:
            raise InputError(
                f"The run {folder / run.folder} is {outcome.status}, so the best loss at its size and budget is not "
                "known. Finish it first, or give parameters, tokens and losses as lists."
            )

    def cut_short(arm: ArmSummary) -> list[str]:
        return [run.folder for run, o in arm.counted if metric not in o.metrics or o.result.get("stopped")]

    if not (whole := [arm for arm in alike if not cut_short(arm)]):
        raise InputError(
            f"The run {folder / cut_short(alike[0])[0]} diverged, was stopped early or has no {metric}, and no other "
            "learning rate trained to the end under every seed. Add such runs at that size and budget."
        )
    return min(whole, key=lambda arm: arm.estimate(metric).mean or 0)


def _matching(arms: list[ArmSummary], where: str) -> list[ArmSummary]:
    try:
        wanted = dotted(as_tree(shlex.split(where)))
    except (ValueError, AttributeError, ConfigError):
        raise InputError(f"where={where!r} must be text with one value for each key, as in 'norm=rms'.") from None
    for key, value in wanted.items():
        if not (kept := [arm for arm in arms if _setting(arm, key) == value]) and arms:
            found = ", ".join(dict.fromkeys(str(_setting(arm, key)) for arm in arms))
            known = {name for arm in arms for name in arm.arm.settings}
            hint = f"They have: {found}." if found != "None" else suggest(key, known)
            raise InputError(f"where: no run has {key}={value}. {hint}")
        arms = kept
    return arms


def _setting(arm: ArmSummary, key: str) -> object:
    """An arm's value for `key`. Its settings leave out a few keys while those have no effect."""
    if key == "train.lr":
        return arm.completed[0].result.get("lr") if arm.completed else arm.lr or arm.arm.settings.get(key)
    if key.startswith(("modifiers.", "connections.")):
        return arm.arm.settings.get(key, False)
    return arm.arm.settings.get(key, {"parametrization": "standard", "loops": 1}.get(key))


def _has_place_for(arm: ArmSummary, key: str) -> bool:
    """A shallower model lacks the later layers, and so their settings."""
    layer, settings = re.match(r"(\w+)\.layers\.(\d+)\.", key), arm.arm.settings
    return layer is None or int(layer[2]) < int(settings.get(f"{layer[1]}.depth") or settings["depth"])


def _refuse_mixed(arms: Sequence[ArmSummary], metric: str) -> None:
    """Refuse runs that differ in more than size, budget and learning rate."""
    size_keys = (text.partition("=")[0] for arm in arms for text in shlex.split(arm.arm.size))
    free = {*keys_affecting(Affects.LENGTH, Affects.SPEED), *size_keys}
    points: dict[object, list[ArmSummary]] = {}
    for arm in arms:
        points.setdefault((arm.costs["parameters"], arm.stated_budget or arm.budget), []).append(arm)
    for key in sorted({key for arm in arms for key in arm.arm.settings} - {*free, "train.lr"}):
        follows_size = key.replace("_", ".").rpartition(".")[2] in SIZE_WORDS
        for rivals in points.values() if follows_size else [arms]:
            values = dict.fromkeys(json.dumps(_setting(a, key)).strip('"') for a in rivals if _has_place_for(a, key))
            if len(values) > 1:
                raise InputError(
                    f"These runs differ in {key} ({', '.join(values)}), and a law is of one design. Choose one, as in "
                    f"where='{key}={next(iter(values))}'."
                )
    if len({arm.arm.identity(metric) for arm in arms}) > 1:
        raise InputError(f"{metric} is not scored on the same targets in all of these runs, so no law can join them.")
