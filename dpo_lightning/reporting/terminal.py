"""A run's summary as text for the terminal."""

import re
import shutil
import sys
import textwrap
from io import StringIO
from pathlib import Path

import rich.box
import rich.console
import rich.table
from rich.text import Text

from dpo_lightning.reporting.formatting import Summary, format_rate_on_two_lines
from dpo_lightning.reporting.headline import describe_run, format_headline
from dpo_lightning.reporting.tables import Table, create_tables

MIN_WIDTH, MAX_WIDTH = 40, 100
"""The bounds of the printed width, in columns."""


def _create_terminal_table(table: Table) -> rich.table.Table:
    """Convert a table for printing. A `zoo` column after the model's name becomes a heading above each zoo."""
    has_zoo_sections = table.header[:2] == ["model", "zoo"]
    columns = [index for index in range(len(table.header)) if not (has_zoo_sections and index == 1)]
    header = [table.header[index].replace("success, ", "success,\n") for index in columns]
    terminal_table = rich.table.Table(
        *(rich.table.Column(name, overflow="fold") for name in header),
        box=rich.box.HORIZONTALS,
        show_edge=False,
        pad_edge=False,
        collapse_padding=True,
    )
    for row_index, row in enumerate(table.rows):
        if has_zoo_sections and (row_index == 0 or row[1] != table.rows[row_index - 1][1]):
            terminal_table.add_section()
            terminal_table.add_row(Text(f"{row[1]} zoo:"))
        terminal_table.add_row(*(Text(row[index]) for index in columns))
    return terminal_table


def _wrap_text(text: str, width: int) -> list[str]:
    return textwrap.wrap(text, width, break_on_hyphens=False)


def _wrap_sentences(text: str, width: int) -> list[str]:
    sentences = re.split(r"(?<=\.) ", text) if len(text) > width else [text]
    return [line for sentence in sentences for line in _wrap_text(sentence, width)]


def get_text_width() -> int:
    """Return the width of printed text: the terminal's, between `MIN_WIDTH` and `MAX_WIDTH`."""
    terminal_width = shutil.get_terminal_size().columns if sys.stdout.isatty() else MAX_WIDTH
    return max(MIN_WIDTH, min(terminal_width, MAX_WIDTH))


def format_summary(summary: Summary, path: Path) -> str:
    """Format the final output of a command, within `MAX_WIDTH` columns or the terminal's width.

    Long cells wrap and are never truncated. The last line has `path` unwrapped, so that it can be copied.
    """
    width = get_text_width()
    console = rich.console.Console(file=(buffer := StringIO()), width=width, force_jupyter=False, color_system=None)
    for table in create_tables(summary, format_rate_on_two_lines):
        console.print(Text(f"\n{table.title}"), _create_terminal_table(table), soft_wrap=False)
    lines = _wrap_sentences(describe_run(summary), width)
    lines += [line.rstrip() for line in buffer.getvalue().splitlines()]
    lines += ["", *_wrap_sentences(format_headline(summary), width)]
    if (perturbation := summary.get("perturbation")) is not None:
        lines.append(f"Perturbation: L∞ {perturbation['linf']}, RMS {perturbation['rms']:.1f}, in 8-bit levels.")
    if execution := summary.get("execution"):
        lines += _wrap_text(
            f"Execution: {execution['path']}, in {execution['precision']} ({execution['reason']}).", width
        )
    for note in summary["notes"]:
        lines += _wrap_text(f"Note: {note}", width)
    return "\n".join([*lines, f"Saved in {path}"])
