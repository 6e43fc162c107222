"""report.tex: tables to `\\input` into a paper that loads booktabs."""

import re

from plugformer.sweeps.reporting.summary import Summary
from plugformer.sweeps.reporting.tables import Table, Tables, printable

LONGEST_CELL = 80
ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {character: f"{{{character}}}" for character in "[]*-`'"}  # they could join `\\` or form a ligature
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "±": r"$\pm$",
        "\N{MULTIPLICATION SIGN}": r"$\times$",
    }
)


def latex(summary: Summary) -> str:
    tables = [
        _table(table, each.group.name, [] if index else summary.sweep.notes)
        for each in summary.groups
        for index, table in enumerate(Tables(each))
    ]
    return "\n\n".join([r"% Needs \usepackage{booktabs}.", *tables]) + "\n"


def _escape(text: str) -> str:
    return printable(text).translate(ESCAPES)


def _cell(text: str, words: bool) -> str:
    if words:
        return _escape(text if len(text) <= LONGEST_CELL else f"{text[:LONGEST_CELL]}...")
    return re.sub(r"^\{-\}", "$-$", _escape(text))


def _table(table: Table, group: str, more_notes: list[str]) -> str:
    """Notes go beneath it, since LaTeX cannot measure a caption of more than a few thousand characters."""
    header, *rows = (
        " & ".join(_cell(cell, i in table.words) for i, cell in enumerate(row)) + r" \\"
        for row in (table.columns, *table.rows)
    )
    alignment = "".join("l" if i in table.words else "r" for i in range(len(table.columns)))
    caption, notes = _escape(f"{table.title} ({group})."), _escape(" ".join([*more_notes, *table.notes]))
    beneath = [rf"\par\smallskip\parbox{{\linewidth}}{{\footnotesize {notes}}}"] if notes else []
    tabular = [rf"\begin{{tabular}}{{{alignment}}}", r"\toprule", header, r"\midrule", *rows, r"\bottomrule"]
    opening = [r"\begin{table}[htbp]", r"\centering\small", rf"\caption{{{caption}}}"]
    return "\n".join([*opening, *tabular, r"\end{tabular}", *beneath, r"\end{table}"])
