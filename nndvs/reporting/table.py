"""A table of strings, and its rendering for the terminal and as Markdown."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from nndvs.terminal import sanitize_text

MISSING = "-"
# Wide enough that no number is truncated, even if the line overflows the terminal.
_CONSOLE_WIDTH = 10_000


@dataclass(frozen=True)
class Table:
    """The first `text_columns` columns are left-aligned. The others hold numbers and are right-aligned."""

    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]
    text_columns: int = 1
    notes: Sequence[str] = ()


def format_number(value: float | None, decimals: int = 2) -> str:
    """Return `value` with `decimals` decimal places, or `MISSING` if it is None."""
    return MISSING if value is None else f"{value:z.{decimals}f}"


def print_table(table: Table) -> None:
    """Print `table` to stdout, with control characters replaced and no markup interpreted."""
    grid = RichTable(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False, collapse_padding=True)
    for index, column in enumerate(table.columns):
        grid.add_column(Text(column), justify="left" if index < table.text_columns else "right")
    for row in table.rows:
        grid.add_row(*(Text(sanitize_text(cell, keep_newlines=True)) for cell in row))
    title = Text(sanitize_text(table.title), style="bold")
    notes = [Text(sanitize_text(note)) for note in table.notes]
    Console(width=_CONSOLE_WIDTH, highlight=False).print(title, grid, *notes, sep="\n")


def format_markdown(table: Table) -> str:
    """Return the columns and rows of `table` as a Markdown table, with every cell escaped."""

    def format_row(cells: Sequence[str]) -> str:
        escaped = (re.sub(r"([\\|<>*`\[\]])", r"\\\1", " ".join(cell.split())) for cell in cells)
        return f"| {' | '.join(escaped)} |"

    alignments = ("---" if index < table.text_columns else "--:" for index in range(len(table.columns)))
    return "\n".join([format_row(table.columns), f"|{'|'.join(alignments)}|", *map(format_row, table.rows)])
