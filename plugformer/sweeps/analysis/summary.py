"""What a sweep's runs show, before any formatting."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from statistics import fmean, median

from plugformer.composition.run import BUDGETS
from plugformer.composition.spec import Tree
from plugformer.sweeps.analysis.statistics import (
    BASELINE,
    Contrast,
    Estimate,
    Finding,
    estimate,
    factorial_effects,
    t_tests,
)
from plugformer.sweeps.groups import Group, group_arms
from plugformer.sweeps.manifest import Arm, Run, Sweep
from plugformer.sweeps.outcomes import COMPLETED, DIVERGED, Outcome


@dataclass(eq=False)
class ArmSummary:
    """One arm's runs over all seeds and learning rates, and its paired difference from the baseline."""

    arm: Arm
    group: Group
    runs: list[tuple[Run, Outcome]]
    baseline: Arm
    difference: Finding = field(default_factory=Finding)

    @cached_property
    def lr(self) -> float | None:
        """The tuned learning rate: of those that complete the most seeds, the one with the best mean."""

        def merit(rate: float | None) -> tuple[int, float]:
            scores = self._scores(rate, self.group.metric).values()
            return len(scores), fmean(scores or [0]) * (1 if self.group.higher_is_better else -1)

        return max(self.rates, key=merit)

    @property
    def rates(self) -> list[float | None]:
        return list(dict.fromkeys(run.lr for run, _ in self.runs))

    @cached_property
    def counted(self) -> list[tuple[Run, Outcome]]:
        """The runs at the tuned learning rate."""
        return [(run, outcome) for run, outcome in self.runs if run.lr == self.lr]

    @cached_property
    def completed(self) -> list[Outcome]:
        return [outcome for _, outcome in self.counted if outcome.status == COMPLETED]

    @cached_property
    def scores(self) -> dict[int, float]:
        return self._scores(self.lr, self.group.metric)

    @cached_property
    def quality(self) -> Estimate:
        return estimate(list(self.scores.values()))

    @cached_property
    def costs(self) -> dict[str, float]:
        """The costs that follow from its spec, and the medians of those that its runs measured."""
        found: dict[str, list[float]] = {}
        for outcome in self.completed:
            for key, value in outcome.measured.items():
                if value is not None:
                    found.setdefault(key, []).append(value)
        return {key: median(values) for key, values in found.items()} | self.arm.costs

    @cached_property
    def notes(self) -> list[str]:
        """What the plan and the runs said about its data and its model."""
        from_runs = (note for _, outcome in self.runs for note in outcome.result.get("notes", ()))
        return list(dict.fromkeys([*self.arm.notes, *from_runs]))

    @property
    def budget(self) -> tuple[float, float] | None:
        """The steps and the tokens that its completed runs trained for."""
        return (self.spent["steps"], self.spent["tokens"]) if {"steps", "tokens"} <= self.spent.keys() else None

    @cached_property
    def spent(self) -> dict[str, float]:
        """The median steps, tokens, FLOPs and seconds of its completed runs."""
        runs = [outcome.spent for outcome in self.completed]
        known = {key: [its for run in runs if (its := run[key]) is not None] for key in (runs[0] if runs else ())}
        return {key: median(values) for key, values in known.items() if values}

    @property
    def stated_budget(self) -> str | None:
        """The override that stands in for `train.steps`."""
        given = ((key, self.arm.settings.get(f"train.{key}")) for key in BUDGETS)
        return next((f"train.{key}={value:g}" for key, value in given if value is not None), None)

    @property
    def verdict(self) -> str | None:
        return BASELINE if self.arm is self.baseline else self.difference.verdict

    @property
    def changes(self) -> dict[str, Tree]:
        """Each resolved setting that is not the baseline's. A side that lacks the key is left out."""
        sides = {"baseline": self.baseline.settings, "arm": self.arm.settings}
        pairs = {
            key: {side: settings[key] for side, settings in sides.items() if key in settings}
            for key in sorted({*sides["baseline"], *sides["arm"]})
        }
        return {key: pair for key, pair in pairs.items() if pair.get("baseline") != pair.get("arm")}

    @property
    def command(self) -> str:
        """The command line that repeats the arm's first run."""
        rate = [] if self.lr is None else [f"train.lr={self.lr!r}"]
        return shlex.join(["plugformer", "train", *self.arm.command, *rate, f"seed={self.runs[0][0].seed}"])

    def estimate(self, metric: str, rate: float | None = None) -> Estimate:
        return estimate(list(self._scores(rate or self.lr, metric).values()))

    def _scores(self, rate: float | None, metric: str) -> dict[int, float]:
        return {run.seed: o.metrics[metric] for run, o in self.runs if run.lr == rate and metric in o.metrics}


@dataclass
class GroupSummary:
    """Arms that can be compared with each other. The first is their baseline."""

    group: Group
    arms: list[ArmSummary]
    effects: list[tuple[list[str], Finding]] = field(default_factory=list)

    @property
    def lengths(self) -> dict[int, str]:
        """The group's metric at each of `eval.lengths`, or else its loss."""
        named = [metric.partition("@") for arm in self.arms for metric in arm.arm.metrics]
        bases = [self.group.metric.partition("@")[0], *(["val_loss"] if self.same_tokens else [])]
        for base in bases:
            if lengths := {int(length) for name, _, length in named if length and name == base}:
                return {length: f"{base}@{length}" for length in sorted(lengths)}
        return {}

    @property
    def same_tokens(self) -> bool:
        """Whether the arms' validation losses are over the same tokens, and so can be compared."""
        return len({arm.arm.identity("val_loss") for arm in self.arms}) == 1


@dataclass
class Summary:
    sweep: Sweep
    arms: list[ArmSummary]
    groups: list[GroupSummary]

    @property
    def whole(self) -> bool:
        """Whether every run completed, except those that diverged at a learning rate which was not chosen."""
        return all(
            outcome.status == COMPLETED or (outcome.status == DIVERGED and run.lr != arm.lr)
            for arm in self.arms
            for run, outcome in arm.runs
        )


def summarise(sweep: Sweep, folder: Path, metric: str | None = None) -> Summary:
    """Read a sweep's runs, and test each arm against its baseline.

    For the Holm correction, all those tests are one family, across tasks. A grid's factorial effects are another.
    """
    arms: dict[int, ArmSummary] = {}
    groups = []
    for group in group_arms(sweep.arms, metric or sweep.metric):
        for i in group.members:
            runs = [(run, Outcome.read(folder / run.folder)) for run in sweep.arms[i].runs]
            arms[i] = ArmSummary(sweep.arms[i], group, runs, sweep.arms[group.members[0]])
        groups.append(GroupSummary(group, [arms[i] for i in group.members]))
    _test_against_baselines(groups)
    _test_factorial_effects(groups)
    return Summary(sweep, [arms[i] for i in sorted(arms)], groups)


def _test_against_baselines(groups: Sequence[GroupSummary]) -> None:
    pairs = [(arm, group_summary.arms[0]) for group_summary in groups for arm in group_summary.arms[1:]]
    family = [Contrast.of([(1, arm.scores), (-1, base.scores)], arm.group.higher_is_better) for arm, base in pairs]
    for (arm, _), finding in zip(pairs, t_tests(family, counts_seeds=True), strict=True):
        arm.difference = finding


def _test_factorial_effects(groups: Sequence[GroupSummary]) -> None:
    found = [
        (group_summary, levels, contrast)
        for group_summary in groups
        for levels, contrast in factorial_effects(
            [(a.arm.levels, a.scores) for a in group_summary.arms], group_summary.group.higher_is_better
        )
    ]
    for (group_summary, levels, _), finding in zip(found, t_tests([contrast for *_, contrast in found]), strict=True):
        group_summary.effects.append((levels, finding))
