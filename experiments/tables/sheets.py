"""Rendering rows of text and numbers as plain text, Markdown, LaTeX or CSV, for all of coopkit's result tables."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby

from tabulate import tabulate

from coopkit.utils.text import markdown_text, printable, spreadsheet_text

FORMATS = {"text": ".txt", "markdown": ".md", "latex": ".tex", "csv": ".csv"}
LATEX = str.maketrans(
    {sign: f"\\{sign}" for sign in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "|": r"\textbar{}", "~": r"\textasciitilde{}", "^": r"\^{}"}
    | {"<": r"\ensuremath{<}", ">": r"\ensuremath{>}"}
)


@dataclass(frozen=True)
class Number:
    text: str
    suffix: str = ""  # such as its spread, which is never bold
    bold: bool = False

    def __str__(self) -> str:
        return self.text + self.suffix


@dataclass(frozen=True)
class Sheet:
    header: Sequence[str]
    rows: Sequence[Sequence[str | Number]]
    title: str = ""
    notes: Sequence[str] = ()

    def render(self, form: str) -> str:
        """Render as `text`, `markdown` or `latex`."""
        if form == "latex":
            return self._latex()
        write, style, gap = (_markdown, "pipe", "\n\n") if form == "markdown" else (_text, "simple", "\n")
        texts = (self.header, self.title.splitlines(), self.notes, *self.rows)
        header, title, notes, *rows = (list(map(write, each)) for each in texts)
        body = tabulate(rows, header, style, disable_numparse=True)
        return "\n\n".join(filter(None, [*title, body, gap.join(notes)]))

    def _latex(self) -> str:
        """Render for the booktabs package, with a rule wherever the first column changes."""
        lines = [f"% {printable(text)}" for text in (*self.title.splitlines(), *self.notes)]
        lines += [rf"\begin{{tabular}}{{{'l' * len(self.header)}}}", r"\toprule", _latex_row(self.header)]
        for _, rows in groupby(self.rows, lambda row: row[0]):
            lines += [r"\midrule", *map(_latex_row, rows)]
        return "\n".join([*lines, r"\bottomrule", r"\end{tabular}"])


def csv_text(rows: Iterable[Iterable[object]]) -> str:
    text = io.StringIO()
    cells = ([spreadsheet_text(cell) if isinstance(cell, str) else cell for cell in row] for row in rows)
    csv.writer(text, lineterminator="\n").writerows(cells)
    return text.getvalue()


def _text(cell: str | Number) -> str:
    return printable(str(cell))


def _markdown(cell: str | Number) -> str:
    if isinstance(cell, Number) and cell.bold:
        return f"**{cell.text}**" + cell.suffix.replace("*", r"\*")
    return markdown_text(str(cell))


def _latex_row(cells: Sequence[str | Number]) -> str:
    row = " & ".join(map(_latex, cells))
    guard = "{}" if row.startswith(("[", "*")) else ""  # otherwise LaTeX reads it as an option of the previous \\
    return rf" {guard}{row} \\"


def _latex(cell: str | Number) -> str:
    if isinstance(cell, str):
        return printable(cell).translate(LATEX)
    text = (rf"\textbf{{{cell.text}}}" if cell.bold else cell.text) + cell.suffix
    return re.sub(r"\+-|[-+<]", lambda sign: r"$\pm$" if sign[0] == "+-" else f"${sign[0]}$", text)
