"""Sends a finished run to the trainer's Lightning loggers."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from weakref import WeakKeyDictionary

import lightning.pytorch as pl
from lightning.pytorch.loggers import Logger

from dpo_lightning.exceptions import InputError
from dpo_lightning.reporting.run import Run
from dpo_lightning.runs.metric_rows import iterate_metric_rows
from dpo_lightning.runs.ownership import RESERVED_NAMES

_logged_counts: WeakKeyDictionary[Logger, tuple[int, int]] = WeakKeyDictionary()
"""The number of runs, and of rows, that each logger has received."""


class _LoggerAttacher(pl.Callback):
    def __init__(self, loggers: list[Logger]) -> None:
        self._loggers = loggers

    def on_predict_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        trainer.loggers = self._loggers


class _LoggerDetacher(pl.Callback):
    def on_predict_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        trainer.loggers = []


@contextmanager
def defer_loggers(trainer: pl.Trainer) -> Iterator[None]:
    """Within the block, show the loggers only to callbacks, from `on_predict_start` to `on_predict_end`.

    A command runs many prediction loops. Lightning would give each logger empty settings and finalize it in every one.
    """
    loggers, callbacks = trainer.loggers, trainer.callbacks  # type: ignore[attr-defined]
    attacher, detacher = _LoggerAttacher(loggers), _LoggerDetacher()
    trainer.loggers, trainer.callbacks = [], [attacher, *callbacks, detacher]  # type: ignore[attr-defined]
    try:
        yield
    finally:
        trainer.loggers, trainer.callbacks = loggers, callbacks  # type: ignore[attr-defined]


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


def log_run(trainer: pl.Trainer, run: Run) -> None:
    """Send the settings and the metric rows of `run` to each logger, and finalize it. Call it on rank 0.

    A logger may receive several runs. Its steps then continue, and the settings of its second run are under `run_1`,
    and so on, since some services reject a changed setting.
    """
    for logger in trainer.loggers:
        run_index, first_step = _logged_counts.get(logger, (0, 0))
        rows = list(iterate_metric_rows(run.summary))
        _logged_counts[logger] = run_index + 1, first_step + len(rows)
        settings = {"command": run.summary["command"], "output": str(run.path), **run.summary["settings"]}
        logger.log_hyperparams({f"run_{run_index}": settings} if run_index else settings)
        for step, row in enumerate(rows, first_step):
            logger.log_metrics({"run": run_index, **row}, step)
        logger.save()
        logger.finalize("success")
