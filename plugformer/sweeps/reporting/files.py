"""Writing a report in every format."""

from collections.abc import Callable
from pathlib import Path

from plugformer.sweeps.reporting.latex import latex
from plugformer.sweeps.reporting.markdown import markdown
from plugformer.sweeps.reporting.page import page
from plugformer.sweeps.reporting.records import as_csv, as_json
from plugformer.sweeps.reporting.summary import Summary
from plugformer.utils.storage import write_text

FILES: dict[str, Callable[[Summary], str]] = {
    "report.json": as_json,
    "runs.csv": as_csv,
    "report.md": markdown,
    "report.tex": latex,
    "report.html": page,
}


def write_report(summary: Summary, folder: Path) -> None:
    for name, render in FILES.items():
        write_text(folder / name, render(summary))
