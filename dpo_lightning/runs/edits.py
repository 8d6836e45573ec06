"""Preservation of a user's edits to a run's derived files: its tables, configs, summary and figures.

A file counts as edited if its checksum is not the one recorded when a command wrote it. Before such a file is replaced
or deleted, it is copied to `edited-<name>`, which belongs to the user.
"""

import codecs
import csv
import hashlib
import io
import json
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from dpo_lightning.files import open_atomic_path, unescape_cell, write_json
from dpo_lightning.runs.ownership import CHECKSUMS_FILENAME, list_derived_files
from dpo_lightning.runs.results_file import DELIMITERS, REQUIRED_COLUMNS, SWEEP_COLUMNS

logger = logging.getLogger(__name__)


def _compute_checksum(content: bytes) -> str:
    """Hash `content`, ignoring a byte order mark and the kind of line ending."""
    return hashlib.sha256(content.removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n")).hexdigest()


def _read_checksums(root: Path) -> dict[str, str]:
    """Return the checksums by relative path. Older runs have none."""
    try:
        return dict(json.loads((root / CHECKSUMS_FILENAME).read_bytes()))
    except (FileNotFoundError, ValueError, TypeError):
        return {}


def _get_derived_files(root: Path, command: str) -> dict[str, Path]:
    return {path.relative_to(root).as_posix(): path for path in list_derived_files(root, command) if path.is_file()}


def _normalize_cell(cell: str) -> str:
    text = "_".join(unescape_cell(cell).casefold().split())
    with suppress(ValueError):
        return repr(float(text.replace(",", ".")))
    return text


def _iterate_rows(content: bytes, delimiter: str) -> Iterator[tuple[str, ...]]:
    """Yield the non-empty rows of a CSV file, without the differences that saving it in a spreadsheet makes."""
    text = io.StringIO(content.decode("utf-8-sig", "replace"), newline="")
    for row in csv.reader(text, delimiter=delimiter, skipinitialspace=True):
        while row and not row[-1].strip():
            row.pop()
        if row:
            yield tuple(map(_normalize_cell, row))


def _is_redundant(content: bytes, path: Path) -> bool:
    """Return whether the file at `path` has all of `content`. A table may have more rows, in any order."""
    current_content = path.read_bytes()
    if _compute_checksum(content) == _compute_checksum(current_content):
        return True
    if path.suffix == ".csv":
        with suppress(csv.Error):
            rows = set(_iterate_rows(current_content, ","))
            return any(rows.issuperset(_iterate_rows(content, delimiter)) for delimiter in DELIMITERS)
    return False


def _has_standard_header(content: bytes) -> bool:
    """Return whether a `results.csv` starts with a header that has no column of the user's."""
    with suppress(csv.Error):
        headers = (next(_iterate_rows(content, delimiter), ()) for delimiter in DELIMITERS)
        return any(set(header) <= {*REQUIRED_COLUMNS, *SWEEP_COLUMNS} for header in headers)
    return False


def _write_copy(path: Path, content: bytes) -> Path:
    """Write `content` beside `path`, under the first unused name."""
    names = (f"edited-{path.name}" if number == 1 else f"edited-{number}-{path.name}" for number in count(1))
    copy_path = next(candidate for candidate in map(path.with_name, names) if not os.path.lexists(candidate))
    with open_atomic_path(copy_path) as temporary_path:
        temporary_path.write_bytes(content)
    return copy_path


def _log_copy(path: Path, copy_path: Path) -> None:
    logger.warning("%s was edited after the run wrote it. The edited file is now %s.", path, copy_path)


def _get_file_version(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_ino, status.st_mtime_ns


@contextmanager
def preserve_edits(root: Path, command: str) -> Iterator[None]:
    """Keep a copy of each edited file that the block replaces, and record the checksums of the files that it writes.

    The copies are made before the block, so that a kill loses nothing. Those that prove redundant are deleted after it.

    Args:
        root: The run directory, which the caller has locked.
        command: The command that made the run.
    """
    checksums, versions, copy_paths = _read_checksums(root), {}, {}
    for name, path in _get_derived_files(root, command).items():
        versions[name], content = _get_file_version(path), path.read_bytes()
        # `evaluate` extends the stored summary, so it keeps a user's keys in one that has no checksum.
        is_extended = name == "summary.json" and name not in checksums
        if not is_extended and checksums.get(name) != _compute_checksum(content):
            copy_paths[name] = _write_copy(path, content)
    try:
        yield
    finally:
        paths = _get_derived_files(root, command)
        for name, copy_path in copy_paths.items():
            if name in paths and _is_redundant(copy_path.read_bytes(), paths[name]):
                copy_path.unlink()
            else:
                _log_copy(root / name, copy_path)
        written_paths = {name: path for name, path in paths.items() if versions.get(name) != _get_file_version(path)}
        if written_paths:
            checksums |= {name: _compute_checksum(path.read_bytes()) for name, path in written_paths.items()}
            write_json(root / CHECKSUMS_FILENAME, checksums)


def copy_edited_files(backup_root: Path, root: Path, command: str) -> None:
    """Copy the edited files of an overwritten run of `command` from `backup_root`, which is deleted next, to `root`."""
    checksums = _read_checksums(backup_root)
    for name, path in _get_derived_files(backup_root, command).items():
        content = path.read_bytes()
        if name in checksums:
            is_edited = checksums[name] != _compute_checksum(content)
        else:
            is_edited = name == "results.csv" and not _has_standard_header(content)
        if is_edited:
            _log_copy(root / name, _write_copy(root / name, content))
