"""A ladder as tables of plain text."""

import shlex
from collections.abc import Iterator
from dataclasses import replace

from plugformer.sweeps.analysis.compute_multipliers import OUT_OF_REACH
from plugformer.sweeps.analysis.scaling import Fit, Ladder, LadderArm, ratios
from plugformer.sweeps.analysis.statistics import BASELINE, BETTER, WORSE, Estimate
from plugformer.sweeps.reporting.tables import STARRED, Table, Tables, budget_of, star

MARK = "\N{DAGGER}"
METHOD = (
    "A multiplier is the compute that the baseline needs to reach the arm's score, over the arm's own: above 1 is a "
    "gain. It is a geometric mean over the sizes, with a 95% interval over seeds. 'Holds' means that it differs from "
    "1 and that no change with size was detected."
)
EXTRAPOLATED = f"{MARK} marks a figure that follows the baseline's curve beyond the compute that it was run at."
DEVICE_SECONDS = "By time, a run's compute is its seconds multiplied by its number of devices."
DIFFERS = "* marks one that is shown to differ from 1."
BY = {"flops": "by FLOPs", "seconds": "by time"}


def ladder_tables(ladder: Ladder) -> list[Table]:
    """The multipliers come first."""
    budget = budget_of([rung for arm in ladder.arms for rung in arm.rungs.values()])
    tables = [_multipliers(ladder), *(_by_size(ladder, arm) for arm in ladder.arms[1:]), _sizes(ladder)]
    if len(ladder.arms) == 1:  # a baseline alone has no multipliers
        del tables[0]
    return [replace(table, budget=budget) for table in tables]


def scaling_notes(arm: LadderArm) -> Iterator[str]:
    name, flops, seconds = arm.first.arm.name, arm.fits["flops"], arm.fits["seconds"]
    if flops.declined and flops.declined == seconds.declined:
        yield f"No multiplier for {name}: {flops.declined}."
        return
    for cost, fit in arm.fits.items():
        if fit.declined:
            yield f"No multiplier {BY[cost]} for {name}: {fit.declined}."
        elif far := [size for size in fit.sizes if fit.at(size)[0].mean is None]:
            yield f"The multiplier {BY[cost]} for {name} leaves out {'; '.join(far)}, where {OUT_OF_REACH}."


def _multipliers(ladder: Ladder) -> Table:
    rows, notes = [[ladder.arms[0].first.arm.name, "1", BASELINE, "", "", "1"]], list[str]()
    for arm in ladder.arms[1:]:
        flops, seconds = arm.fits["flops"], arm.fits["seconds"]
        cells = [_overall(flops), flops.overall.verdict, flops.trend, _ratio(flops.slope), _overall(seconds)]
        rows.append([arm.first.arm.name, *(cell or "" for cell in cells)])
        notes += scaling_notes(arm)
    means = [0.0, *(arm.fits["flops"].overall.mean for arm in ladder.arms[1:])]
    known = {row: mean for row, mean in enumerate(means) if mean is not None}
    best = {(max(known, key=known.__getitem__), 1)} if len(known) > 1 else set()
    if any(MARK in cell for row in rows for cell in row[1:]):
        notes.append(EXTRAPOLATED)
    if ladder.spans_devices:
        notes.append(DEVICE_SECONDS)
    notes.append(METHOD)
    columns = ("arm", BY["flops"], "verdict", "trend", "change per 10\N{MULTIPLICATION SIGN} FLOPs", BY["seconds"])
    title = f"Compute multipliers for {ladder.groups[0].group.metric}"
    table = Table(title, columns, rows, notes, (0, 2, 3), [arm.first for arm in ladder.arms], "multipliers", best)
    brief = [
        [name, f"{by_flops}*" if verdict in (BETTER, WORSE) else by_flops, trend, by_time]
        for name, by_flops, verdict, trend, _, by_time in rows
    ]
    brief_columns = ("arm", BY["flops"], "trend", BY["seconds"])
    compact = replace(table, columns=brief_columns, rows=brief, words=(0, 2), notes=[*notes, DIFFERS])
    return replace(table, compact=compact)


def _by_size(ladder: Ladder, arm: LadderArm) -> Table:
    tables = Tables(ladder.groups[0])
    rows = [
        [_values(size), tables.figure(rung.difference, "+") + star(rung), *(_ratio(*arm.fits[c].at(size)) for c in BY)]
        for size, rung in arm.rungs.items()
    ]
    notes = [STARRED]
    if any(fit.extrapolated for fit in arm.fits.values()):
        notes.append(EXTRAPOLATED)
    columns = (_keys(arm.first.arm.size), "difference", "multiplier", BY["seconds"])
    title = f"{arm.first.arm.name} against {ladder.arms[0].first.arm.name} at each size"
    return Table(title, columns, rows, notes, kind="by-size")


def _sizes(ladder: Ladder) -> Table:
    tables, rungs = Tables(ladder.groups[0]), ladder.arms[0].rungs
    forms = {"parameters": ",.0f", "tokens": ",.0f", "flops": ".2e", "seconds": ",.1f"}
    rows = []
    for size, rung in rungs.items():
        costs = rung.costs | rung.spent
        cells = (format(costs[key], form) if key in costs else "" for key, form in forms.items())
        rows.append([_values(size), tables.figure(rung.quality), *cells])
    columns = (_keys(next(iter(rungs))), ladder.groups[0].group.metric, "parameters", "tokens", "FLOPs", "seconds")
    return Table("The baseline at each size", columns, rows, kind="sizes")


def _keys(size: str) -> str:
    """For the size `dim=64 depth=2`, this is `dim, depth`."""
    return ", ".join(override.partition("=")[0] for override in shlex.split(size))


def _values(size: str) -> str:
    """For the size `dim=64 depth=2`, this is `64, 2`."""
    return ", ".join(override.partition("=")[2] for override in shlex.split(size))


def _overall(fit: Fit) -> str:
    return _ratio(fit.overall, fit.extrapolated)


def _ratio(found: Estimate, extrapolated: bool = False) -> str:
    """A multiplier with its confidence interval, as in `1.50 [1.20, 1.90]`."""
    mean, low, high = map(_number, ratios(found))
    text = f"{mean} [{low}, {high}]" if low else mean
    return text + MARK if extrapolated else text


def _number(ratio: float | None) -> str:
    if ratio is None:
        return ""
    return f"{ratio:.2f}" if ratio < 100 else f"{ratio:.2g}"
