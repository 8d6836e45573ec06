"""Progress messages and bars, on standard error."""

import sys

import lightning.pytorch as pl
from tqdm import tqdm

BAR_FORMAT = "{desc}: {percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt} {unit} [{elapsed}, {remaining} left]"


class Progress:
    """Writes progress to standard error if `enabled`."""

    def __init__(self, enabled: bool) -> None:
        self.enabled = enabled

    def write_message(self, text: str) -> None:
        """Write a line without corrupting an open bar."""
        if self.enabled:
            tqdm.write(text, file=sys.stderr)

    def create_bar(self, title: str, total: int, unit: str, *, transient: bool = False) -> tqdm:
        """Create a bar. A `transient` bar appears after a delay and is cleared. A log file is updated every 30 s."""
        is_interactive = sys.stderr.isatty() or "ipykernel" in sys.modules
        delay = 1 if is_interactive else 30
        return tqdm(
            desc=title,
            total=total,
            unit=unit,
            bar_format=BAR_FORMAT,
            disable=not self.enabled or not total,
            leave=not transient,
            delay=delay if transient else 0,
            mininterval=0.2 if is_interactive else 30,
            maxinterval=60,
            smoothing=0,
        )


def create_progress(trainer: pl.Trainer) -> Progress:
    """Return the progress output of this rank. Only rank 0 shows any."""
    return Progress(trainer.is_global_zero and getattr(trainer, "show_progress", True))
