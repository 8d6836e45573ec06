"""Reading of `results.csv`, which a spreadsheet may have saved again, and its check against the summary."""

import csv
import math
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from dpo_lightning.exceptions import InputError
from dpo_lightning.files import unescape_cell
from dpo_lightning.runs.schema import Manifest

DELIMITERS = ",;\t|"
INTEGER_COLUMNS = ("label", "clean_pred", "adv_pred", "success", "target_is_label", "white_box", "linf", "bad_steps")
DECIMAL_COLUMNS = ("margin", "rms")
BOOLEAN_COLUMNS = ("success", "target_is_label", "white_box")
OPTIONAL_COLUMNS = ("target", "margin")
"""Columns whose cells may be empty."""
REQUIRED_COLUMNS = ("image", "model", "split", "target", "file", *INTEGER_COLUMNS, *DECIMAL_COLUMNS)
SWEEP_COLUMNS = ("transform", "parameter", "value", "steps", "seed")

Row = dict[str, str]


def _find_header(lines: Sequence[str]) -> tuple[int, str, list[str]]:
    """Return the line index, the delimiter and the column names of the header."""
    for index, line in enumerate(lines):
        for delimiter in DELIMITERS:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            names = ["_".join(cell.lower().split()) for cell in cells]
            if {"image", "model", "split"} <= set(names):
                return index, delimiter, names
    raise ValueError("it has no header with the columns image, model and split")


def _normalize_numbers(row: Row, line_number: int) -> None:
    for name in (*INTEGER_COLUMNS, *DECIMAL_COLUMNS, "target"):
        if name in OPTIONAL_COLUMNS and not row[name].strip():
            row[name] = ""
            continue
        try:
            number = float(row[name].replace(",", "."))
        except ValueError:
            number = math.nan
        is_decimal = name in DECIMAL_COLUMNS
        # In an integer column, `1,000` and `1.000` are ambiguous.
        if not (math.isfinite(number) if is_decimal else re.fullmatch(r"\d+([.,]00?)?", row[name].strip())):
            expected = "a number" if is_decimal else "an integer"
            raise ValueError(f"{name} in line {line_number} is {row[name]!r}, which is not {expected}")
        row[name] = str(number if is_decimal else int(number))


def _parse_rows(path: Path, required_columns: Sequence[str]) -> list[Row]:
    with path.open(newline="", encoding="utf-8-sig") as file:
        lines = list(file)
    header_index, delimiter, names = _find_header(lines)
    if invalid_columns := [name for name in required_columns if names.count(name) != 1]:
        raise ValueError(f"it must have exactly one column for each of {', '.join(invalid_columns)}")
    reader, rows = csv.reader(lines[header_index + 1 :], delimiter=delimiter), []
    for cells in reader:
        if not any(map(str.strip, cells)):
            continue
        line_number = header_index + 1 + reader.line_num
        row = {name: unescape_cell(cell) for name, cell in zip(names, cells, strict=False) if name}
        if not row.keys() >= set(required_columns) or any(map(str.strip, cells[len(names) :])):
            raise ValueError(f"line {line_number} has {len(cells)} cells, and the header has {len(names)}")
        _normalize_numbers(row, line_number)
        rows.append(row)
    return rows


def _resolve_names(rows: Sequence[Row], column: str, names: Collection[str]) -> None:
    """Replace each cell of `column` by the one of `names` that it spells, ignoring letter case and outer spaces."""
    matches = defaultdict(list)
    for name in names:
        matches[name.strip().casefold()].append(name)
    for row in rows:
        if row[column] not in names:
            if len(candidates := matches[row[column].strip().casefold()]) != 1:
                raise ValueError(f"it has a row for the {column} {row[column]!r}, which is not in the run")
            row[column] = candidates[0]


def _validate_keys(rows: Sequence[Row], key_columns: Sequence[str]) -> None:
    for key, count in Counter(tuple(row[name] for name in key_columns) for row in rows).items():
        if count > 1:
            raise ValueError(f"it has several rows for {', '.join(key)}")


def _validate_counts(rows: Sequence[Row], summary: Mapping[str, Any]) -> None:
    groups = defaultdict(list)
    for row in rows:
        groups[row["split"], row["model"]].append(row)
    for model in summary["models"]:
        group = groups.pop((model["split"], model["model"]), [])
        if "sweep" in summary:
            value_count = sum(len(line["values"]) for line in summary["sweep"]["lines"])
            attack_count = value_count * len(summary["settings"]["steps"]) * len(summary["settings"]["seeds"])
            counts = {"rows": (len(group), attack_count * summary["data"]["images"])}
        else:
            correct_count = sum(row["clean_pred"] == row["label"] for row in group)
            counts = {
                "rows": (len(group), model["success"]["total"]),
                "successes": (sum(row["success"] == "1" for row in group), model["success"]["hits"]),
                "correct clean predictions": (correct_count, model["clean_accuracy"]["hits"]),
            }
        for name, (actual, expected) in counts.items():
            if actual != expected:
                raise ValueError(f"it has {actual} {name} for {model['model']}, and summary.json has {expected}")
    for split, label in groups:
        raise ValueError(f"it has rows for the {split} model {label!r}, which summary.json does not list")


def read_result_rows(path: Path, manifest: Manifest, summary: Mapping[str, Any]) -> list[Row]:
    """Read a run's `results.csv`, with any common delimiter, decimal mark, header case and empty rows.

    Raises:
        InputError: If the file is missing or malformed, or its rows do not add up to the counts in `summary`.
    """
    sweep_columns = SWEEP_COLUMNS if "sweep" in summary else ()
    files = {image.id: image.file for image in manifest.images}
    remedy = f"Restore it, or repeat the run's `{manifest.command}` command, which writes it again."
    try:
        rows = _parse_rows(path, (*REQUIRED_COLUMNS, *sweep_columns)) if summary["models"] else []
        _resolve_names(rows, "image", files)
        for column in ("model", "split"):
            _resolve_names(rows, column, {model[column] for model in summary["models"]})
        _validate_keys(rows, ("image", "model", "split", *sweep_columns))
        _validate_counts(rows, summary)
    except FileNotFoundError:
        raise InputError(f"{path} is missing. {remedy}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. {remedy}") from None
    except (ValueError, csv.Error) as error:
        raise InputError(f"{path} was changed after the run wrote it: {error}. {remedy}") from None
    # A truncation within the last cell passes every check.
    return [row | {"file": files[row["image"]]} for row in rows]


def convert_row(row: Row, is_sweep: bool) -> dict[str, Any]:
    """Convert the cells of a row from `read_result_rows` to their types. An empty cell becomes None.

    Raises:
        InputError: If a sweep's `value`, `steps` or `seed` is not a number.
    """
    converted: dict[str, Any] = dict(row)
    for name in (*INTEGER_COLUMNS, *DECIMAL_COLUMNS, "target"):
        number = (float if name in DECIMAL_COLUMNS else int)(row[name]) if row[name] else None
        converted[name] = bool(number) if name in BOOLEAN_COLUMNS else number
    for name in ("value", "steps", "seed") if is_sweep else ():
        text = row[name].strip().replace(",", ".")
        try:
            converted[name] = int(text) if text.isdecimal() else float(text)
        except ValueError:
            raise InputError(f"{name} in results.csv is {row[name]!r}, which is not a number. Restore it.") from None
    return converted
