"""The rule for every derived file, such as a table, a config, a figure or a report.

A file counts as edited unless it has the checksum that was recorded when a command wrote it. Before an edited file is
replaced or deleted, it is copied to `edited-<name>`, which belongs to the user.
"""

import codecs
import hashlib
import json
import logging
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from dpo_lightning.files import open_atomic_path, write_json

CHECKSUMS_FILENAME = ".checksums.json"

logger = logging.getLogger(__name__)


def _read_content(path: Path) -> bytes:
    return path.read_bytes().removeprefix(codecs.BOM_UTF8).replace(b"\r\n", b"\n")


def compute_checksum(path: Path) -> str:
    """Hash a file, ignoring a byte order mark and the kind of line ending."""
    return hashlib.sha256(_read_content(path)).hexdigest()


def read_checksums(root: Path) -> dict[str, str]:
    """Return the recorded checksums, by path relative to `root`. A missing or damaged record gives none."""
    try:
        return dict(json.loads((root / CHECKSUMS_FILENAME).read_bytes()))
    except (FileNotFoundError, NotADirectoryError, ValueError, TypeError):
        return {}


def update_checksums(root: Path, checksums: Mapping[str, str]) -> None:
    """Record `checksums`, by path relative to `root`, and drop those of deleted files."""
    merged = {**read_checksums(root), **checksums}
    write_json(root / CHECKSUMS_FILENAME, {name: value for name, value in merged.items() if (root / name).is_file()})


def list_recorded_files(root: Path) -> list[Path]:
    """List the existing files inside `root` that have a recorded checksum."""
    paths = (root / name for name in read_checksums(root))
    return [path for path in paths if path.is_file() and path.resolve().is_relative_to(root.resolve())]


def is_edited(root: Path, path: Path) -> bool:
    """Return whether the file at `path` lacks the checksum that is recorded in `root`."""
    return read_checksums(root).get(path.relative_to(root).as_posix()) != compute_checksum(path)


def _copy_file(source: Path, path: Path) -> Path:
    """Copy `source` beside `path`, under the first unused name."""
    names = (f"edited-{path.name}" if number == 1 else f"edited-{number}-{path.name}" for number in count(1))
    copy_path = next(candidate for candidate in map(path.with_name, names) if not os.path.lexists(candidate))
    with open_atomic_path(copy_path) as temporary_path:
        temporary_path.write_bytes(source.read_bytes())
    return copy_path


def _log_copy(path: Path, copy_path: Path) -> None:
    logger.warning("%s was edited, or has no recorded checksum. It is kept as %s.", path, copy_path)


def _get_file_version(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_ino, status.st_mtime_ns


@contextmanager
def preserve_edits(root: Path, paths: Iterable[Path]) -> Iterator[list[Path]]:
    """Keep a copy of each edited file that the block replaces or deletes, and record the checksums of those it writes.

    The copies are made before the block, so that a kill loses nothing. A copy is deleted after the block if the file
    still starts with its content.

    Args:
        root: The directory that holds the checksums.
        paths: The files inside `root` that the block may write or delete.

    Yields:
        The list of `paths`. The block may append new files to it.
    """
    paths = list(paths)
    versions = {path: _get_file_version(path) for path in paths if path.is_file()}
    copy_paths = {path: _copy_file(path, path) for path in versions if is_edited(root, path)}
    try:
        yield paths
    finally:
        for path, copy_path in copy_paths.items():
            if path.is_file() and _read_content(path).startswith(_read_content(copy_path)):
                copy_path.unlink()
            else:
                _log_copy(path, copy_path)
        if written := [path for path in paths if path.is_file() and versions.get(path) != _get_file_version(path)]:
            update_checksums(root, {path.relative_to(root).as_posix(): compute_checksum(path) for path in written})


def copy_edited_files(backup_root: Path, paths: Iterable[Path], root: Path) -> None:
    """Copy the edited files among `paths` from `backup_root`, which is deleted next, to their directories in `root`."""
    for path in paths:
        if is_edited(backup_root, path):
            original_path = root / path.relative_to(backup_root)
            _log_copy(original_path, _copy_file(path, original_path))
