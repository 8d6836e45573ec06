"""Sends a run's settings and results to the trainer's Lightning loggers."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import lightning.pytorch as pl
from lightning.pytorch.loggers import Logger

from dpo_lightning.exceptions import InputError
from dpo_lightning.runs.metric_rows import iterate_metric_rows
from dpo_lightning.runs.ownership import RESERVED_NAMES

_logged_counts: WeakKeyDictionary[Logger, tuple[int, int]] = WeakKeyDictionary()
"""The index of each logger's latest run, and the number of rows that it has received."""


def validate_log_directories(trainer: pl.Trainer, run_path: Path) -> None:
    """Raise `InputError` if a logger cannot write its directory, or if the run in `run_path` needs that path."""
    for logger in trainer.loggers:
        if directory := logger.log_dir or logger.save_dir:
            path, root = Path(directory).expanduser().resolve(), run_path.expanduser().resolve()
            existing = next(parent for parent in (path, *path.parents) if os.path.exists(parent))
            if "://" not in str(directory) and not (existing.is_dir() and os.access(existing, os.W_OK)):
                raise InputError(
                    f"{type(logger).__name__} would write to {directory}, but {existing} is not a writable directory. "
                    "Set another --trainer.logger.save_dir."
                )
            if root in path.parents and (name := path.relative_to(root).parts[0]).lower() in RESERVED_NAMES:
                raise InputError(
                    f"{type(logger).__name__} would write to {directory}, but the run in {run_path} needs the name "
                    f"{name}. Set another --trainer.logger.save_dir or --trainer.logger.name."
                )


def log_settings(trainer: pl.Trainer, command: str, path: Path, config: Mapping[str, Any]) -> None:
    """Send a run's settings to each logger. Call it on rank 0, before a loop makes a logger save empty ones.

    A logger may receive several runs. The settings of its second are under `run_1`, and so on, since some services
    reject a changed setting.
    """
    settings = {"command": command, "output": str(path), **config}
    for logger in trainer.loggers:
        run_index, row_count = _logged_counts.get(logger, (-1, 0))
        _logged_counts[logger] = run_index + 1, row_count
        logger.log_hyperparams({f"run_{run_index + 1}": settings} if run_index >= 0 else settings)


def log_results(trainer: pl.Trainer, summary: Mapping[str, Any]) -> None:
    """Send the metric rows of the run that `log_settings` began to each logger, and finalize it. Call it on rank 0."""
    for logger in trainer.loggers:
        run_index, first_step = _logged_counts[logger]
        rows = list(iterate_metric_rows(summary))
        _logged_counts[logger] = run_index, first_step + len(rows)
        for step, row in enumerate(rows, first_step):
            logger.log_metrics({"run": run_index, **row}, step)
        logger.save()
        logger.finalize("success")
