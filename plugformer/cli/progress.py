"""One training run as the terminal shows it."""

from pathlib import Path

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from plugformer.cli.shared import console
from plugformer.composition.spec import Tree
from plugformer.training.job import Job
from plugformer.training.runs import train


def train_with_progress(job: Job, folder: Path, label: str) -> Tree:
    """A bar on a terminal, and one line at the end."""
    if not job.ranks.leads:
        return train(job, folder)
    title, latest = TextColumn("{task.description}", markup=False), TextColumn("{task.fields[loss]}")
    columns = title, BarColumn(), MofNCompleteColumn(), latest, TimeRemainingColumn()
    screen = console(stderr=True)
    with Progress(
        *columns, console=screen, transient=True, refresh_per_second=2, disable=not screen.is_terminal
    ) as bar:
        task = bar.add_task(label, total=job.run.train.steps, loss="")
        result = train(job, folder, lambda done, loss: bar.update(task, completed=done, loss=f"loss {loss:.3f}"))
    figures = "".join(f"{name} {value:.4f}, " for name, value in result["metrics"].items() if value is not None)
    outcome = figures if result["status"] == "completed" else "diverged (try a lower train.lr), "
    active = result.get("costs", {}).get("active_parameters", result["parameters"])
    size = f"{result['parameters']:,} parameters" + f" ({active:,} active)" * (active != result["parameters"])
    print(f"{label}: {outcome}{size}, {result['seconds']:.1f} s", flush=True)
    if ranges := _ranges(result.get("part_figures", {})):
        print(f"{label}: at the last step, {ranges}", flush=True)
    return result


def _ranges(figures: Tree) -> str:
    """What the parts reported, from the lowest to the highest over the layers."""
    by_name: dict[str, list[float]] = {}
    for key, value in figures.items():
        if value is not None:
            by_name.setdefault(key.partition("/")[2], []).append(value)
    ends = {name: dict.fromkeys(f"{end:.2f}" for end in (min(found), max(found))) for name, found in by_name.items()}
    return ", ".join(f"{name} {' to '.join(texts)}" for name, texts in ends.items())
