"""Deletion of the report of an overwritten run."""

from pathlib import Path


def delete_report(run_path: Path) -> None:
    """Do nothing: `RunDirectory.discard_backup` deletes the report. This remains until its callers are gone."""
