"""One training run as the terminal shows it."""

from collections.abc import Sequence
from pathlib import Path

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from plugformer.composition.spec import Tree
from plugformer.registry.contracts.callback import Callback
from plugformer.training.job import Job
from plugformer.training.loop import train
from plugformer.training.setup.budgets import length_notes
from plugformer.workflows.session import Terminal


def train_with_progress(job: Job, folder: Path, terminal: Terminal, callbacks: Sequence[Callback]) -> Tree:
    """A bar on a terminal, and one line at the end."""
    if not job.ranks.leads:
        return train(job, folder, callbacks=callbacks)
    title, latest = TextColumn("{task.description}", markup=False), TextColumn("{task.fields[loss]}")
    columns = title, BarColumn(), MofNCompleteColumn(), latest, TimeRemainingColumn()
    screen = terminal.console(stderr=True)
    shown = (screen.is_terminal or screen.is_jupyter) and not terminal.quiet
    with Progress(*columns, console=screen, transient=True, refresh_per_second=2, disable=not shown) as bar:
        task = bar.add_task("train", total=job.run.train.steps, loss="")

        def watch(done: int, loss: float) -> None:
            bar.update(task, completed=done, loss=f"loss {loss:.3f}")

        result = train(job, folder, watch, callbacks=callbacks)
    figures = "".join(f"{name} {value:.4f}, " for name, value in result["metrics"].items() if value is not None)
    outcome = figures if result["status"] == "completed" else "diverged (try a lower train.lr), "
    active = result.get("costs", {}).get("active_parameters", result["parameters"])
    size = f"{result['parameters']:,} parameters" + f" ({active:,} active)" * (active != result["parameters"])
    terminal.say(f"train: {outcome}{size}, {result['seconds']:.1f} s")
    if "divergence" in result:
        terminal.say(f"train: {result['error']}")
    if job.run.train.seconds is not None:  # its steps were not known before
        for note in length_notes(job.task, job.run, result["steps"]):
            terminal.note(note)
    if "stopped" in result:
        terminal.say(f"train: stopped after {result['steps']:,} steps: {result['stopped']}")
    if ranges := _ranges(result.get("part_figures", {})):
        terminal.say(f"train: at the last step, {ranges}")
    return result


def _ranges(figures: Tree) -> str:
    """What the parts reported, from the lowest to the highest over the layers."""
    by_name: dict[str, list[float]] = {}
    for key, value in figures.items():
        if value is not None:
            by_name.setdefault(key.partition("/")[2], []).append(value)
    ends = {name: dict.fromkeys(map(_short, (min(found), max(found)))) for name, found in by_name.items()}
    return ", ".join(f"{name} {' to '.join(texts)}" for name, texts in ends.items())


def _short(figure: float) -> str:
    return f"{figure:.2g}" if 0 < abs(figure) < 0.1 else f"{figure:.2f}"
