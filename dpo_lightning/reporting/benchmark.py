"""A finished benchmark, read from its directory, and the files of its tables."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from dpo_lightning.exceptions import InputError
from dpo_lightning.files import write_csv, write_text
from dpo_lightning.reporting.benchmark_tables import SurrogateResults, get_mean_cost
from dpo_lightning.reporting.comparison import Series
from dpo_lightning.reporting.export import TABLE_SUFFIXES, replace_files
from dpo_lightning.reporting.formatting import select_headline_zoo
from dpo_lightning.reporting.latex import format_latex
from dpo_lightning.reporting.plots import plot_budgets
from dpo_lightning.reporting.results import PairingError, load_shared_results
from dpo_lightning.reporting.run import Run
from dpo_lightning.reporting.tables import format_markdown, format_text
from dpo_lightning.runs.benchmark_index import TableEntry, add_tables, list_run_paths, read_index


def _load_grid(path: Path, tables: Mapping[str, TableEntry]) -> dict[str, SurrogateResults]:
    """Load the tables of one command, on the images that all their runs have."""
    paths = list_run_paths(tables, path)
    try:
        results = dict(zip(paths, load_shared_results([[Run(item)] for item in paths]) if paths else [], strict=True))
    except PairingError as error:
        raise InputError(
            f"The runs in {path} share no images: every image tuned one of the attacks, or a run was replaced. Repeat "
            "the benchmark with more images, or with --overwrite."
        ) from error
    return {
        key: SurrogateResults(
            table,
            [
                Series(
                    row["name"],
                    [results[path / run] for run in row["runs"]],
                    *(row["planned_cost"], row["budget"], row["reference"], row["skip_reason"]),
                )
                for row in table["rows"]
            ],
        )
        for key, table in tables.items()
    }


def _plot_results(results: SurrogateResults, stem: Path) -> None:
    """Plot the headline zoo's mean against the gradients, if there are several budgets."""
    zoos = {zoo: victims for zoo, victims in results.zoos.items() if victims}
    if not zoos or len({series.budget for series in results.series}) < 2:
        return
    zoo, curves = select_headline_zoo(zoos), dict[str, list[tuple[float, float, float]]]()
    for series in results.series:
        if (estimate := results.estimate(series, zoos[zoo])) and (cost := get_mean_cost(series)):
            curves.setdefault(series.name, []).append((cost, estimate.mean, estimate.sd or 0))
    title = f"{results.name} to the {zoo} zoo, {results.image_count:,} images."
    if any(len(series.results) > 1 for series in results.series):
        title += " Bars are SDs over the seeds."
    if curves:
        plot_budgets(curves, title, results.get_rate_name(), stem)


def list_benchmark_files(path: Path, keys: Collection[str]) -> list[Path]:
    """List the paths of the tables and plots whose stems are `keys`."""
    tables = [path / f"tables/{key}.{suffix}" for key in keys for suffix in TABLE_SUFFIXES]
    return tables + [path / f"figures/{key}.{suffix}" for key in keys for suffix in ("png", "pdf")]


class Benchmark:
    """A finished benchmark, which `benchmark` returns. `str(benchmark)` formats its tables, and a notebook shows them.

    Args:
        path: The output directory of `benchmark`.
        keys: The file stems of the tables to read. Unset means all.

    Attributes:
        path: The output directory.
        results: The numbers of each table, by the stem of its files.

    Raises:
        InputError: If `path` is no benchmark, or one of its runs is unfinished.
    """

    def __init__(self, path: str | Path, keys: Collection[str] | None = None) -> None:
        self.path, self.results = Path(path).expanduser(), dict[str, SurrogateResults]()
        tables = {key: table for key, table in read_index(self.path).items() if keys is None or key in keys}
        for grid in sorted({table["grid"] for table in tables.values()}):
            self.results |= _load_grid(self.path, {key: item for key, item in tables.items() if item["grid"] == grid})

    @property
    def tables(self) -> list[Path]:
        """The LaTeX, Markdown and CSV files."""
        return [path for path in list_benchmark_files(self.path, self.results) if path.parent.name == "tables"]

    @property
    def figures(self) -> list[Path]:
        """The plots as PNG files. Each has a PDF beside it."""
        return [path for key in self.results if (path := self.path / f"figures/{key}.png").exists()]

    @property
    def rows(self) -> list[dict[str, Any]]:
        """The rows of all CSV files, with their types, as in `pandas.DataFrame(benchmark.rows)`.

        A row is an attack's rate on one victim, or with `model` None on a zoo. Rates and differences are fractions.
        `clean_rate` is the all-images rate without an attack: the clean error, unless the attack is targeted.
        """
        return [row for results in self.results.values() for row in results.iterate_rows(self.path)]

    @property
    def runs(self) -> list[Run]:
        """The distinct runs, in the order of the tables."""
        return [item.runs[0] for results in self.results.values() for item in results.results]

    def export_tables(self, directory: Path) -> None:
        """Write each table to `directory` as CSV, Markdown and LaTeX."""
        for key, results in self.results.items():
            tables = results.create_tables()
            write_csv(directory / f"{key}.csv", results.iterate_rows(self.path))
            write_text(directory / f"{key}.md", format_markdown(tables, with_titles=True))
            write_text(directory / f"{key}.tex", format_latex(tables))

    def write_files(self) -> None:
        """Write the tables and plots to the benchmark's directory. An edited file is kept as a copy."""
        add_tables(self.path, {})  # An index of hashes is migrated before the files that it vouches for change.
        with replace_files(self.path, list_benchmark_files(self.path, self.results)):
            self.export_tables(self.path / "tables")
            for key, results in self.results.items():
                _plot_results(results, self.path / "figures" / key)

    def __str__(self) -> str:
        texts = [format_text(results.create_printed_blocks()).rstrip() for results in self.results.values()]
        return "\n\n".join([*texts, f"Saved in {self.path / 'tables'}"])

    def __repr__(self) -> str:
        return f"Benchmark({str(self.path)!r})"

    def _repr_markdown_(self) -> str:
        tables = (table for results in self.results.values() for table in results.create_tables())
        return format_markdown(tables, with_titles=True)
