"""An ablation's table, for the terminal and as files."""

import csv
import io
import json
from collections.abc import Sequence
from pathlib import Path

from rich.table import Table
from rich.text import Text

from plugformer.composition.spec import Tree
from plugformer.storage import write_json, write_text
from plugformer.sweeps.launch import Cell
from plugformer.sweeps.statistics import interval, verdicts
from plugformer.training.runs import RESULT

COLUMNS = ("arm", "n", "val_loss", "95% interval", "verdict", "parameters")


def summarise(arms: Sequence[tuple[list[str], dict[int, Cell]]]) -> Tree:
    """Each arm's overrides and cells by seed, to the report. Only completed runs count towards a mean."""
    runs = [
        {seed: json.loads((cell.folder / RESULT).read_text("utf-8")) for seed, cell in cells.items()}
        for _, cells in arms
    ]
    losses = [{s: r["metrics"]["val_loss"] for s, r in arm.items() if r["status"] == "completed"} for arm in runs]
    rows = []
    for (overrides, _), results, completed, verdict in zip(arms, runs, losses, verdicts(losses), strict=True):
        mean, low, high = interval(list(completed.values()))
        kept = ("status", "parameters", "seconds", "error")
        its_runs = [
            {"seed": s, "val_loss": completed.get(s), **{k: r.get(k) for k in kept}} for s, r in results.items()
        ]
        figures = {"n": len(completed), "mean": mean, "ci_low": low, "ci_high": high, "verdict": verdict}
        rows.append({"overrides": overrides, **figures, "runs": its_runs})
    return {"metric": "val_loss", "arms": rows}


def write(report: Tree, folder: Path) -> None:
    write_json(folder / "report.json", report)
    rows = [
        COLUMNS,
        ["---"] * len(COLUMNS),
        *([cell.replace("|", r"\|") for cell in _row(arm)] for arm in report["arms"]),
    ]
    write_text(folder / "report.md", "".join(f"| {' | '.join(row)} |\n" for row in rows))
    runs = [{"arm": _name(arm), **run} for arm in report["arms"] for run in arm["runs"]]
    writer = csv.DictWriter(text := io.StringIO(), list(runs[0]))
    writer.writeheader()
    writer.writerows(runs)
    write_text(folder / "runs.csv", text.getvalue())


def table(report: Tree) -> Table:
    shown = Table(*COLUMNS, caption="Nats per token over the validation split; lower is better.")
    for arm in report["arms"]:
        shown.add_row(*map(Text, _row(arm)))
    return shown


def _name(arm: Tree) -> str:
    return " ".join(arm["overrides"]) or "(as given)"


def _row(arm: Tree) -> list[str]:
    lost = [run["status"] for run in arm["runs"] if run["status"] != "completed"]
    parameters = next((run["parameters"] for run in arm["runs"] if run["parameters"]), None)
    return [
        _name(arm),
        f"{arm['n']}" + "".join(f", {lost.count(status)} {status}" for status in sorted(set(lost))),
        "" if arm["mean"] is None else f"{arm['mean']:.4f}",
        "" if arm["ci_low"] is None else f"{arm['ci_low']:.4f} to {arm['ci_high']:.4f}",
        arm["verdict"] or "",
        "" if parameters is None else f"{parameters:,}",
    ]
