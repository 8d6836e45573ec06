"""`benchmark.json`: which runs make up each table of a benchmark. Keys are stored, so they are never renamed."""

import hashlib
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Literal, TypedDict

from dpo_lightning.exceptions import InputError
from dpo_lightning.files import read_csv, write_json
from dpo_lightning.runs.edits import compute_checksum, preserve_edits, update_checksums

INDEX_FILENAME = "benchmark.json"


class RowEntry(TypedDict):
    """The fields of a `Series`. `runs` has the directory of each seed, relative to the benchmark's."""

    name: str
    reference: str | None
    budget: int | None
    planned_cost: int | None
    skip_reason: str | None
    runs: list[str]


class TableEntry(TypedDict):
    """A surrogate's table. Tables with the same `grid` number come from one command, and share their images."""

    surrogate: list[str]
    rate: Literal["success", "effect"]
    notes: list[str]
    grid: int
    rows: list[RowEntry]


def is_benchmark_directory(path: Path) -> bool:
    """Return whether `benchmark` has finished in `path`."""
    return (path / INDEX_FILENAME).is_file() and (path / "runs").is_dir()


def _migrate_table(csv_path: Path) -> TableEntry:
    """Recover a table from its CSV and Markdown files, for an index that lists only the hashes of those."""
    rows = {(row["attack"], row["budget"]): row for row in read_csv(csv_path)}.values()
    root, markdown = csv_path.parents[1], csv_path.with_suffix(".md").read_text("utf-8-sig")
    directories = [root / row["directory"] for row in rows if row["directory"]]
    names = [{path.parent.name for path in directory.glob("seed-*/summary.json")} for directory in directories]
    seeds = sorted(set.intersection(*names or [set()]))
    entries = [
        RowEntry(
            name=row["attack"],
            reference=row["reference"] or None,
            budget=int(row["budget"]) if row["budget"] else None,
            planned_cost=None,
            skip_reason=None if row["directory"] else row["note"],
            runs=[f"{row['directory']}/{seed}" for seed in seeds if row["directory"]],
        )
        for row in rows
    ]
    notes = [re.sub(r"\\(.)", r"\1", note) for note in re.findall("Note: (Set for all attacks.*)", markdown)]
    surrogate, is_effect = next(iter(rows))["surrogate"].split(" + "), markdown.startswith(("Clean-", "Prediction"))
    return TableEntry(surrogate=surrogate, rate="effect" if is_effect else "success", notes=notes, grid=0, rows=entries)


def read_index(path: Path) -> dict[str, TableEntry]:
    """Return the tables of the benchmark in `path`, by the stem of their files.

    Raises:
        InputError: If the index is damaged.
    """
    try:
        content = json.loads((path / INDEX_FILENAME).read_bytes())
        if "tables" in content:
            return {key: TableEntry(**table) for key, table in content["tables"].items()}  # type: ignore[typeddict-item]
        return {Path(name).stem: _migrate_table(path / name) for name in content["files"] if name.endswith(".csv")}
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise InputError(
            f"{path / INDEX_FILENAME} or a table that it lists is damaged ({error}). Repeat the `benchmark` command, "
            "which writes them again."
        ) from error


def list_run_paths(tables: Mapping[str, TableEntry], path: Path) -> list[Path]:
    """List the distinct run directories of `tables`, whose benchmark is in `path`."""
    return list(dict.fromkeys(path / run for table in tables.values() for row in table["rows"] for run in row["runs"]))


def add_tables(path: Path, tables: Mapping[str, TableEntry]) -> None:
    """Add `tables` to the index as a new grid. Other tables stay if the index is intact and their runs exist."""
    index_path, earlier = path / INDEX_FILENAME, {}
    with suppress(InputError):
        stored = read_index(path).items()
        earlier = {key: table for key, table in stored if all(map(Path.is_dir, list_run_paths({key: table}, path)))}
        # An index of hashes vouches for files that have no checksum yet.
        if hashes := json.loads(index_path.read_bytes()).get("files"):
            contents = {name: (path / name).read_bytes() for name in hashes if (path / name).is_file()}
            names = [name for name, data in contents.items() if hashlib.sha256(data).hexdigest()[:16] in hashes[name]]
            update_checksums(path, {name: compute_checksum(path / name) for name in (*names, INDEX_FILENAME)})
    earlier = {key: table for key, table in earlier.items() if key not in tables}
    grid = 1 + max((table["grid"] for table in earlier.values()), default=0)
    with preserve_edits(path, [index_path]):
        write_json(index_path, {"tables": earlier | {key: table | {"grid": grid} for key, table in tables.items()}})
