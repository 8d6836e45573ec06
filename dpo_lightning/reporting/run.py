"""A finished run, read from its directory."""

from pathlib import Path
from typing import Any

from dpo_lightning.exceptions import InputError
from dpo_lightning.metrics.intervals import Rate
from dpo_lightning.reporting.sections import create_sections
from dpo_lightning.reporting.tables import format_html, format_text
from dpo_lightning.runs.ownership import list_figures
from dpo_lightning.runs.reader import RunReader
from dpo_lightning.runs.results_file import parse_row
from dpo_lightning.runs.summary import get_rate


class Run:
    """A finished run, which every command returns. `str(run)` formats its table, and a notebook shows it.

    Attributes:
        path: The run directory.
        summary: The content of `summary.json`.

    Raises:
        InputError: If `path` is not a finished run of a supported format.

    Examples:
        ```python
        run = dpo.Run("runs/bsr")
        rate, low, high, hits, total = run.rate("test", "success_on_correct")
        ```
    """

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.summary: dict[str, Any] = RunReader(self.path).read_summary()

    def rate(self, name: str = "test", kind: str = "success") -> Rate:
        """Return a rate with its 95% interval.

        Args:
            name: A zoo, for the mean over its black-box models, or a model.
            kind: `success`, `success_on_correct`, `effect` or `clean_accuracy`.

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
        paths = [path for path in list_figures(self.path) if path.suffix == ".png"]
        return sorted(paths, key=lambda path: (path.stem.startswith("ex"), path.stem))

    def results(self) -> list[dict[str, str]]:
        """Return the rows of `results.csv` as the run wrote them, whatever has been edited in the file.

        Raises:
            InputError: If the file is edited or missing, and the journal cannot replace it.
        """
        return RunReader(self.path).read_rows()

    def read_rows(self) -> list[dict[str, Any]]:
        """Read `results()` with numbers, booleans and None in place of text, as for `pandas.DataFrame(rows)`.

        Raises:
            InputError: As `results` does.
        """
        return list(map(parse_row, self.results()))

    def _repr_html_(self) -> str:
        content = format_html([*create_sections(self.summary).create_printed_blocks(), f"Saved in {self.path}"])
        # The classes keep Jupyter from typesetting a name between dollar signs as mathematics.
        return f'<div class="tex2jax_ignore mathjax_ignore">{content}</div>'

    def __str__(self) -> str:
        # The path is not wrapped, so that it can be copied.
        return f"{format_text(create_sections(self.summary).create_printed_blocks())}\nSaved in {self.path}"

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"
