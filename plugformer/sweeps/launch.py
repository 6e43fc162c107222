"""Running many jobs through Hydra's multirun, so that its launchers apply."""

import os
import sys
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

import hydra
from omegaconf import DictConfig

from plugformer.composition.files import CONFIG_MODULE, HYDRA_VERSION, PRIMARY
from plugformer.composition.overrides import quoted
from plugformer.composition.spec import Tree
from plugformer.registry.errors import PlugformerError
from plugformer.storage import write_json
from plugformer.training.job import Job
from plugformer.training.runs import RESULT, RESULT_FORMAT
from plugformer.workspace import Workspace

Runner = Callable[[Job, Path, str], Tree]
"""Trains a job into a folder, under a label."""


@dataclass(frozen=True)
class Cell:
    """One run of a sweep."""

    label: str
    overrides: list[str]
    folder: Path


def launch(cells: Sequence[Cell], workspace: Workspace, folder: Path, runner: Runner) -> None:
    """Every cell leaves a result.json, whether it completes, diverges or fails."""
    files = workspace.files()
    chosen = [text for text in cells[0].overrides if files.selects(text)]
    arguments = [
        files.search_path(),
        *(files.selection(text) for text in chosen if all(text in cell.overrides for cell in cells)),
        f"hydra.sweep.dir={quoted(folder)}",
        "hydra.sweep.subdir=''",
        "hydra.sweeper.params=null",
        f"+cell=range({len(cells)})",
    ]

    def job(config: DictConfig) -> None:
        _run_cell(cells[config.cell], workspace, runner)

    # hydra.main reads sys.argv, and prints a traceback and exits unless it is told to raise.
    with (
        files.own_hydra(),
        patch.object(sys, "argv", ["plugformer", "--multirun", *arguments]),
        patch.dict(os.environ, HYDRA_FULL_ERROR="1"),
    ):
        hydra.main(f"pkg://{CONFIG_MODULE}", PRIMARY, HYDRA_VERSION)(job)()


def _run_cell(cell: Cell, workspace: Workspace, runner: Runner) -> None:
    try:
        runner(Job.prepare(workspace.configure(cell.overrides)), cell.folder, cell.label)
    except Exception as error:
        reason = str(error) if isinstance(error, PlugformerError) else f"{type(error).__name__}: {error}"
        print(f"{cell.label} failed: {reason}", file=sys.stderr)
        failure = {
            "status": "failed",
            "error": reason,
            "traceback": traceback.format_exc(),
            "metrics": {"val_loss": None},
        }
        write_json(cell.folder / RESULT, {"format": RESULT_FORMAT, "overrides": cell.overrides, **failure})
