"""Parser for delimited label files."""

import csv
import re
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import NamedTuple

from dpo_lightning.data.class_map import ClassMap, read_text
from dpo_lightning.exceptions import InputError, format_bullet_list
from dpo_lightning.images.image_io import IMAGE_SUFFIXES

COLUMN_NAMES = {
    "image": ("filename", "file", "filepath", "path", "image", "imagename", "imagepath", "imageid", "name", "id"),
    "label": ("truelabel", "label", "labels", "class", "classid"),
    "target": ("targetclass", "targetedlabel", "targetlabel", "target"),
}
"""Accepted header names for each role, in order of precedence, in lower case and without spaces or underscores."""
DELIMITERS = ",;\t|"


class LabelRow(NamedTuple):
    """An image's file name as written in the label file, with its 0-based label and target."""

    filename: str
    label: int | None
    target: int | None


class _Header(NamedTuple):
    line_number: int
    delimiter: str
    names: list[str]
    columns: dict[str, int]
    """Column index by role."""


def normalize_name(name: str) -> str:
    """Return the name of a column or a key in the form of `COLUMN_NAMES`."""
    return re.sub(r"[\W_]", "", name.casefold())


def _find_columns(path: Path, names: list[str]) -> dict[str, int] | None:
    """Return the column index of each role, or None if `names` is not a header."""
    matches = {role: [name for name in accepted if name in names] for role, accepted in COLUMN_NAMES.items()}
    if not (matches["image"] and matches["label"]):
        return None
    for role, matched in matches.items():
        if matched and (names.count(matched[0]) > 1 or (role != "image" and len(matched) > 1)):
            raise InputError(f"{path} has more than one {role} column ({', '.join(matched)}). Keep one.")
    return {role: names.index(matched[0]) for role, matched in matches.items() if matched}


def _find_header(path: Path, lines: list[str]) -> _Header:
    # Lines are parsed separately, so that a quote in a title cannot extend over the header.
    for delimiters in (DELIMITERS, " "):
        for (line_number, line), delimiter in product(enumerate(lines, 1), delimiters):
            cells = next(csv.reader([line[: csv.field_size_limit()]], delimiter=delimiter, skipinitialspace=True))
            is_delimiter = delimiter != " " or set(line).isdisjoint(DELIMITERS)
            if is_delimiter and (columns := _find_columns(path, names := list(map(normalize_name, cells)))):
                return _Header(line_number, delimiter, names, columns)
    first_line = next(filter(None, map(str.strip, lines)), "")
    # Without a header, only an image's file name and one other cell are unambiguous.
    if (match := re.fullmatch(r'.+?(\.\w+)"? *([,;\t| ])[^,;\t|]+[,;|]*', first_line)) and match[
        1
    ].lower() in IMAGE_SUFFIXES:
        return _Header(0, match[2], ["filename", "label"], {"image": 0, "label": 1})
    raise InputError(
        f"{path} has no header with an image column and a label column. Start it with a name for each column, "
        "delimited like its rows, as in filename,label. For unlabelled images, pass their directory and "
        "--data.labels=ignore."
    )


def _parse_records(path: Path, lines: list[str], header: _Header) -> Iterator[tuple[int, list[str]]]:
    """Yield the first line number and the cells of each non-empty record below the header."""
    # The extra empty line is a record of its own unless a quote is still open at the end of the file.
    body = [*lines[header.line_number :], "\n"]
    reader = csv.reader(body, delimiter=header.delimiter, skipinitialspace=True)
    # A stray quote that a later row closes leaves a whole row's delimiters in the cell. A multi-line comment does not.
    delimiters_per_row = max(index for index, name in enumerate(header.names) if name)
    while reader.line_num < len(lines) - header.line_number:
        line_number = header.line_number + reader.line_num + 1
        try:
            cells = next(reader)
        except csv.Error as error:
            raise InputError(f"{path}, line {line_number}: {error}. Check the quotes in that line.") from error
        if reader.line_num == len(body) or any(
            "\n" in cell and cell.count(header.delimiter) >= delimiters_per_row for cell in cells
        ):
            raise InputError(
                f'{path}, line {line_number}: a cell starts with a quote (") that is not closed in that line, so the '
                "following rows would be read as part of the cell. Close or remove the quote."
            )
        if any(stripped_cells := [cell.strip() for cell in cells]):
            yield line_number, stripped_cells


def _parse_row(cells: list[str], header: _Header, class_map: ClassMap, labelled: bool) -> LabelRow:
    values = {role: cells[column] if column < len(cells) else "" for role, column in header.columns.items()}
    if any(cells[len(header.names) :]):
        raise InputError("it has more cells than the header; add a header name for each column, or quote the name")
    if not values["image"]:
        raise InputError("it has no image name")
    if not labelled:
        return LabelRow(values["image"], None, None)
    if not values["label"]:
        raise InputError("it has no label")
    index_base = int("imageid" in header.names and header.names[header.columns["label"]] == "truelabel")
    target = class_map.get_index(values["target"], index_base) if values.get("target") else None
    return LabelRow(values["image"], class_map.get_index(values["label"], index_base), target)


def read_labels(path: Path, class_map: ClassMap, labelled: bool = True) -> list[LabelRow]:
    """Read a label file. Integer labels are 1-based under the NeurIPS 2017 header, and 0-based otherwise.

    Args:
        path: UTF-8 file, delimited by commas, semicolons, tabs, bars or spaces. Two columns need no header.
        class_map: Resolves the labels and targets.
        labelled: If False, read only the image names.

    Raises:
        InputError: If there is no header or no row, or a row is invalid. The message has the line numbers.
    """
    lines = [f"{line}\n" for line in read_text(path).split("\n")]
    header = _find_header(path, lines)
    rows, errors = [], []
    for line_number, cells in _parse_records(path, lines, header):
        try:
            rows.append(_parse_row(cells, header, class_map, labelled))
        except InputError as error:
            errors.append(f"line {line_number}: {error}")
    if errors:
        raise InputError(
            f"Correct these rows of {path}. If the labels are class names, set --data.classes."
            + format_bullet_list(errors)
        )
    if not rows:
        raise InputError(f"{path} has a header and no rows.")
    return rows
