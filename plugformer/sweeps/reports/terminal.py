"""Tables for a terminal."""

from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from plugformer.sweeps.reports.summary import Summary
from plugformer.sweeps.reports.tables import Table, Tables, printable
from plugformer.sweeps.statistics import BETTER, WORSE

PROSE_WIDTH, MOST_ROWS = 96, 100
STYLES = {BETTER: "bold green", WORSE: "bold red"}


def show(summary: Summary, console: Console) -> None:
    """Each group's verdicts come last, where they stay on the screen."""
    for each in summary.groups:
        console.print(Text(f"\n{printable(each.group.name)}", "bold underline"))
        verdicts, *others = Tables(each)
        for table in (*others, verdicts):
            show_table(table, console)


def show_table(table: Table, console: Console) -> None:
    shown = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, padding=(0, 1, 0, 0))
    for i, column in enumerate(table.columns):
        whole = len(table.columns) < 8 and any("±" in row[i] for row in table.rows) and i not in table.words
        shown.add_column(Text(column), justify="left" if i in table.words else "right", overflow="fold", no_wrap=whole)
    for name, *cells in table.rows[:MOST_ROWS]:
        shown.add_row(Text(printable(name)), *(Text(printable(cell), STYLES.get(cell, "")) for cell in cells))
    console.print(Text(f"\n{printable(table.title)}", "bold"), shown)
    hidden = [f"{len(table.rows) - MOST_ROWS:,} more rows are in the report."] if len(table.rows) > MOST_ROWS else []
    for note in (*hidden, *table.notes):
        console.print(Text(printable(note), "dim"), width=min(console.width, PROSE_WIDTH))
