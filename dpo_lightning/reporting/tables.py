"""The one table model, and its rendering for the terminal, Markdown and HTML. `latex.py` has LaTeX."""

import re
import shutil
import sys
import textwrap
from collections.abc import Iterable, Sequence
from html import escape
from itertools import zip_longest
from typing import NamedTuple

from rich.cells import cell_len

MIN_WIDTH, MAX_WIDTH = 40, 100
"""The bounds of the printed width, in columns."""
MIN_KEY_WIDTH = 12
"""The width below which the first column does not shrink to fit a table on the screen."""


class Table(NamedTuple):
    """A table of formatted text.

    Attributes:
        title: Its caption.
        header: The column names.
        rows: The cells of each row.
        key_count: The number of leading columns that identify a row. They are aligned left, and the others right.
        mean_indices: The indices of the rows that average the rows above them.
        notes: Sentences that follow the table.
    """

    title: str
    header: list[str]
    rows: list[list[str]]
    key_count: int = 1
    mean_indices: Sequence[int] = ()
    notes: Sequence[str] = ()


type Block = str | Table
"""A paragraph or a table."""


def _format_text_lines(table: Table, width: int) -> list[str]:
    """Align a table within `width`. Columns that do not fit continue below, after the key columns again."""
    columns = list(zip(table.header, *table.rows, strict=True))
    if sum(widths := [max(map(cell_len, column)) for column in columns]) + 2 * len(widths[1:]) > width:
        widths = [max(map(cell_len, [*name.split(), *cells])) for name, *cells in columns]
    remaining_width = width - sum(widths[1:]) - 2 * len(widths[1:])
    widths[0] = min(widths[0], remaining_width if remaining_width >= MIN_KEY_WIDTH else width // 3)
    keys, groups, lines = list(range(table.key_count)), list[list[int]](), list[str]()
    for index in range(table.key_count, len(widths)):
        if not groups or sum(widths[other] + 2 for other in groups[-1]) + widths[index] > width:
            groups.append(keys.copy())
        groups[-1].append(index)
    names = [textwrap.wrap(name, max(1, size))[::-1] for name, size in zip(table.header, widths, strict=True)]
    header = list(zip_longest(*names, fillvalue=""))[::-1]
    for group in groups:

        def format_row(row: Sequence[str], group: list[int] = group) -> list[str]:
            if cell_len(row[0]) > widths[0]:  # A long name stays whole, above its cells.
                return [*textwrap.wrap(row[0], width, break_on_hyphens=False), *format_row(["", *row[1:]])]
            padding = [" " * (size - cell_len(cell)) for size, cell in zip(widths, row, strict=True)]
            line = "  ".join(row[i] + padding[i] if i in keys else padding[i] + row[i] for i in group).rstrip()
            return [line] if line else []

        lines += [line for row in header for line in format_row(row)]
        lines += ["─" * (sum(widths[index] + 2 for index in group) - 2)]
        lines += [*(line for row in table.rows for line in format_row(row)), ""]
    return lines[:-1]


def format_text(blocks: Iterable[Block]) -> str:
    """Format blocks for a terminal, within its width and `MAX_WIDTH`. Nothing is truncated."""
    terminal_width = shutil.get_terminal_size().columns if sys.stdout.isatty() else MAX_WIDTH
    width, lines = max(MIN_WIDTH, min(terminal_width, MAX_WIDTH)), list[str]()
    wrap = textwrap.TextWrapper(width, break_on_hyphens=False).wrap
    for block in blocks:
        if isinstance(block, Table):
            lines += [""] * any(lines[-1:]) + wrap(block.title) + _format_text_lines(block, width)
            lines += [*(line for note in block.notes for line in wrap(note)), ""]
        else:
            lines += wrap(block)
    return "\n".join(lines)


def _escape_markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&$~])", r"\\\1", " ".join(text.split()))


def format_markdown(tables: Iterable[Table], with_titles: bool = False) -> str:
    """Format pipe tables, each followed by its notes, with all text escaped."""
    parts = []
    for table in tables:
        header, *rows = (f"| {' | '.join(map(_escape_markdown, row))} |\n" for row in [table.header, *table.rows])
        parts += [f"{_escape_markdown(table.title)}\n"] * with_titles
        parts += [f"{header}{'|---' * len(table.header)}|\n{''.join(rows)}"]
        parts += [f"{_escape_markdown(note)}\n" for note in table.notes]
    return "\n".join(parts)


def format_html(blocks: Iterable[Block]) -> str:
    """Format blocks as an HTML fragment, with all text escaped."""
    parts = []
    for block in blocks:
        if isinstance(block, Table):
            names = list(map(escape, block.header))
            parts.append(f"<div class=table><table>\n<caption>{escape(block.title)}</caption>")
            parts.append(f"<thead><tr>{''.join(f'<th scope=col>{name}</th>' for name in names)}</tr></thead>")
            for index, row in enumerate(block.rows):
                cells = (f'<td data-name="{name}">{escape(cell)}</td>' for name, cell in zip(names, row, strict=True))
                parts.append(f"<tr{' class=mean' * (index in block.mean_indices)}>{''.join(cells)}</tr>")
            parts.append("</table></div>")
            parts += [f"<p class=muted>{escape(note)}</p>" for note in block.notes]
        else:
            parts.append(f"<p>{escape(block)}</p>")
    return "\n".join(parts)
