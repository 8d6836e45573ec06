"""An append-only log of finished work, from which an interrupted run resumes."""

import json
import sys
import threading
import time
import uuid
from collections.abc import Mapping
from operator import itemgetter
from pathlib import Path
from typing import Any

from dpo_lightning.exceptions import InputError

Key = tuple[str, ...]
Records = dict[Key, Any]


def read_records(directory: Path) -> Records:
    """Read every record in a journal directory. For a duplicate key, the latest record wins.

    Raises:
        InputError: If a complete line is not a valid entry.
    """
    entries = []
    for path in directory.glob(f"{'[0-9a-f]' * 32}.jsonl"):
        with path.open("rb") as file:
            try:
                # A line without a newline was truncated by a kill or a full disk. Its work is repeated.
                for timestamp, records in (json.loads(line) for line in file if line.endswith(b"\n")):
                    entries.append((int(timestamp), {tuple(map(sys.intern, key)): value for key, value in records}))
            except (ValueError, TypeError) as error:
                raise InputError(
                    f"{path} is damaged. Delete it, and repeat the command that made the run to redo its work."
                ) from error
    entries.sort(key=itemgetter(0))
    return {key: value for _, records in entries for key, value in records.items()}


class Journal:
    """Thread-safe key-value records. Each process appends to a separate file, so writes never interleave.

    Args:
        directory: The journal directory. None keeps the records in memory only.
        records: The records that it already holds.
    """

    def __init__(self, directory: Path | None, records: Records) -> None:
        self.directory = directory
        self._filename = f"{uuid.uuid4().hex}.jsonl"
        self.records = records
        self._new_records: Records = {}
        self._lock = threading.Lock()

    def append(self, records: Mapping[Key, Any]) -> None:
        """Store `records` atomically, as a single line."""
        if not records:
            return
        with self._lock:
            if self.directory:
                self.directory.mkdir(exist_ok=True)
                with (self.directory / self._filename).open("a", encoding="utf-8") as file:
                    file.write(json.dumps([time.time_ns(), list(records.items())]) + "\n")
            self.records.update(records)
            self._new_records.update(records)

    def pop_new_records(self) -> Records:
        """Return the records appended since the previous call."""
        with self._lock:
            records, self._new_records = self._new_records, {}
        return records
