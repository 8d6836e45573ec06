"""A finished run, read from its directory."""

from pathlib import Path
from typing import Any

from dpo_lightning.exceptions import InputError
from dpo_lightning.metrics.intervals import Rate
from dpo_lightning.reporting.notebook import format_summary_html
from dpo_lightning.reporting.stored_scores import complete_summary
from dpo_lightning.reporting.terminal import format_summary
from dpo_lightning.runs.directory import RunDirectory
from dpo_lightning.runs.ownership import list_figures
from dpo_lightning.runs.results_file import convert_row, read_result_rows
from dpo_lightning.runs.summary import get_rate


class Run:
    """A finished run, which every command returns. `str(run)` formats its table, and a notebook shows it.

    Attributes:
        path: The run directory.
        summary: The content of `summary.json`.

    Raises:
        InputError: If `path` is not a finished run of a supported format.
    """

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.summary: dict[str, Any] = RunDirectory(self.path).read_summary()

    def rate(self, name: str = "test", kind: str = "success") -> Rate:
        """Return a rate with its 95% interval.

        Args:
            name: A zoo, for the mean over its black-box models, or a model.
            kind: success, success_on_correct or clean_accuracy.

        Raises:
            InputError: If the run has no such rate.
        """
        return get_rate(self.summary, name, kind)

    @property
    def best(self) -> dict[str, Any]:
        """The parameters that `optimize` found."""
        if "search" not in self.summary:
            raise InputError(f"Only a run of `optimize` has best parameters, not of `{self.summary['command']}`.")
        return self.summary["search"]["best"]

    @property
    def figures(self) -> list[Path]:
        """The run's plots as PNG files. Each has a PDF beside it."""
        paths = [path for path in list_figures(self.path, self.summary["command"]) if path.suffix == ".png"]
        return sorted(paths, key=lambda path: (path.stem.startswith("ex"), path.stem))

    def results(self) -> list[dict[str, str]]:
        """Read the rows of `results.csv`.

        Raises:
            InputError: If the file is missing or malformed, or disagrees with `summary.json`.
        """
        directory = RunDirectory(self.path)
        # `evaluate` may have extended both files since `self.summary` was read.
        return read_result_rows(directory.results_file, directory.read_manifest(), directory.read_summary())

    def read_rows(self) -> list[dict[str, Any]]:
        """Read `results()` with numbers, booleans and None in place of text, as for `pandas.DataFrame(rows)`.

        Raises:
            InputError: As `results` does.
        """
        return [convert_row(row, is_sweep="sweep" in self.summary) for row in self.results()]

    def _repr_html_(self) -> str:
        return format_summary_html(complete_summary(self.summary, self.results), self.path)

    def __str__(self) -> str:
        return format_summary(self.summary, self.path)

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"
