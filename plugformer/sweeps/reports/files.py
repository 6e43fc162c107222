"""Writing a report in every format."""

from collections.abc import Callable
from pathlib import Path

from plugformer.storage import write_text
from plugformer.sweeps.reports.latex import latex
from plugformer.sweeps.reports.markdown import markdown
from plugformer.sweeps.reports.page import page
from plugformer.sweeps.reports.records import as_csv, as_json
from plugformer.sweeps.reports.summary import Summary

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
