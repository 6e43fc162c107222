"""Writing a report in every format."""

from pathlib import Path

from plugformer.sweeps.analysis.summary import Summary
from plugformer.sweeps.reporting.formats.latex import latex
from plugformer.sweeps.reporting.formats.markdown import markdown
from plugformer.sweeps.reporting.formats.page import page
from plugformer.sweeps.reporting.formats.records import as_csv, as_json
from plugformer.utils.storage import write_text

FILES = ("report.json", "runs.csv", "report.md", "report.tex", "report.html")
FIGURES = "report-figures"


def write_report(summary: Summary, folder: Path) -> None:
    html, drawn = page(summary)
    texts = as_json(summary), as_csv(summary), markdown(summary), latex(summary, folder.resolve().name), html
    for name, text in zip(FILES, texts, strict=True):
        write_text(folder / name, text)
    for stale in (*folder.glob(f"{FIGURES}/*.pdf"), *folder.glob(f"{FIGURES}/*.svg")):
        stale.unlink()
    for prefix, plots in drawn.items():
        for plot in plots:
            plot.write(folder / FIGURES, prefix)
