"""The files of a benchmark, and the object that the command returns."""

import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TypedDict

from dpo_lightning.exceptions import InputError, format_bullet_list
from dpo_lightning.files import open_atomic_path, write_csv, write_json, write_text
from dpo_lightning.reporting.benchmark_results import Estimate, RowResult, SurrogateResults
from dpo_lightning.reporting.benchmark_tables import (
    format_results_latex,
    format_results_markdown,
    format_results_text,
    get_surrogate_name,
)
from dpo_lightning.reporting.comparison import format_budget
from dpo_lightning.reporting.formatting import select_headline_zoo
from dpo_lightning.reporting.plots import plot_budgets
from dpo_lightning.reporting.run import Run
from dpo_lightning.reporting.terminal import get_text_width

INDEX_FILENAME = "benchmark.json"
"""Holds the hashes of the tables and plots, by which an edited or foreign file is recognized."""
FILE_PATTERNS = ("tables/{}.tex", "tables/{}.md", "tables/{}.csv", "figures/{}.png", "figures/{}.pdf")


class BenchmarkRow(TypedDict):
    """An attack's rate on one victim, or with `model` None on a zoo. Rates and differences are fractions."""

    surrogate: str
    attack: str
    budget: int | None
    zoo: str | None
    model: str | None
    white_box: bool
    rate: float | None
    sd: float | None
    reference: str | None
    difference: float | None
    low: float | None
    high: float | None
    gradients: float | None
    rms: float | None
    steps: int | None
    copies: int | None
    step_size: float | None
    epsilon: str | None
    images: int
    seeds: int
    directory: str | None
    note: str | None


def _create_row(results: SurrogateResults, row: RowResult, output: Path) -> BenchmarkRow:
    """Return the fields that all victims share."""
    series = row.series
    attack = series.runs[0].summary["attack"] if series.runs else {}
    return BenchmarkRow(
        surrogate=" + ".join(results.labels), attack=series.name, budget=series.budget, zoo=None, model=None,
        white_box=False, rate=None, sd=None, reference=None, difference=None, low=None, high=None,
        gradients=row.gradients, rms=row.rms, steps=attack.get("steps"), copies=attack.get("copies"),
        step_size=attack.get("alpha"), epsilon=format_budget(series.runs[0].summary) if series.runs else None,
        images=results.image_count, seeds=len(series.runs),
        directory=series.runs[0].path.parent.relative_to(output).as_posix() if series.runs else None,
        note=series.skip_reason,
    )  # fmt: skip


def _iterate_rows(results: SurrogateResults, output: Path) -> Iterator[BenchmarkRow]:
    def fill_rate(shared: BenchmarkRow, zoo: str, estimate: Estimate | None) -> BenchmarkRow:
        item = shared.copy()
        item["zoo"], (item["rate"], item["sd"]) = zoo, estimate or (None, None)
        return item

    for row in results.rows:
        shared = _create_row(results, row, output)
        if not row.series.runs:
            yield shared
            continue
        for victim in results.victims:
            item = fill_rate(shared, victim.zoo, row.rates.get(victim))
            item["model"], item["white_box"] = victim.label, victim.white_box
            yield item
        for zoo, estimate in row.means.items():
            item = fill_rate(shared, zoo, estimate)
            item["reference"], item["note"] = row.reference, row.mismatch and f"not ranked: {row.mismatch}"
            if difference := row.differences.get(zoo):
                item["difference"], item["low"], item["high"] = difference[:3]
            yield item


@dataclass(frozen=True, repr=False)
class Benchmark:
    """A finished benchmark. `str(benchmark)` formats its tables.

    Attributes:
        path: The output directory.
        results: The numbers of each table, by the stem of its files.
        tables: The LaTeX, Markdown and CSV files.
        figures: The plots as PNG files. Each has a PDF beside it.
    """

    path: Path
    results: Mapping[str, SurrogateResults]
    tables: list[Path]
    figures: list[Path]

    @property
    def rows(self) -> list[BenchmarkRow]:
        """The rows of all CSV files, with their types, as in `pandas.DataFrame(benchmark.rows)`."""
        return [row for results in self.results.values() for row in _iterate_rows(results, self.path)]

    @property
    def runs(self) -> list[Run]:
        """The distinct runs, in the order of the tables."""
        runs = (run for results in self.results.values() for row in results.rows for run in row.series.runs)
        return list({run.path: run for run in runs}.values())

    def __str__(self) -> str:
        texts = [format_results_text(results, get_text_width()) for results in self.results.values()]
        return "\n\n".join([*texts, f"Saved in {self.path / 'tables'}"])

    def __repr__(self) -> str:
        return f"Benchmark({str(self.path)!r})"

    def _repr_markdown_(self) -> str:
        return "\n".join(map(format_results_markdown, self.results.values()))


def _hash_file(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()[:16]


def _read_hashes(output: Path) -> dict[str, list[str]]:
    path = output / INDEX_FILENAME
    try:
        return (
            {name: list(hashes) for name, hashes in json.loads(path.read_bytes())["files"].items()}
            if path.exists()
            else {}
        )
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise InputError(
            f"{path} is damaged, or was not written by dpo-lightning. Move it, or choose another --output."
        ) from error


def validate_benchmark_files(output: Path, keys: Iterable[str]) -> None:
    """Raise `InputError` if the files of the tables `keys` would replace one that no benchmark wrote."""
    hashes = _read_hashes(output)
    collisions = [path for name in ("runs", "tables", "figures") if (path := output / name).is_file()]
    for name in (pattern.format(key) for key in keys for pattern in FILE_PATTERNS):
        if os.path.lexists(path := output / name) and not (path.is_file() and _hash_file(path) in hashes.get(name, [])):
            collisions.append(path)
    if collisions:
        raise InputError(
            "The benchmark would overwrite files that were edited, or that no benchmark wrote. "
            f"Move them, or choose another --output:{format_bullet_list(collisions)}"
        )


def _plot_results(results: SurrogateResults, stem: Path) -> None:
    """Plot the headline zoo's mean against the gradients, if there are several budgets."""
    zoos = dict.fromkeys(zoo for row in results.rows for zoo in row.means)
    if not zoos or len({row.series.budget for row in results.rows}) < 2:
        return
    zoo, curves = select_headline_zoo(zoos), dict[str, list[tuple[float, float, float]]]()
    for row in results.rows:
        points = curves.setdefault(row.series.name, [])
        if row.gradients and (estimate := row.means.get(zoo)):
            points.append((row.gradients, estimate.mean, estimate.sd or 0))
    title = f"{get_surrogate_name(results)} to the {zoo} zoo, {results.image_count:,} images."
    if any(len(row.series.runs) > 1 for row in results.rows):
        title += " Bars are SDs over the seeds."
    plot_budgets({name: points for name, points in curves.items() if points}, title, results.rate_name, stem)


def write_benchmark(output: Path, tables: Mapping[str, SurrogateResults]) -> Benchmark:
    """Write the files of each table, whose key is their stem. The files of other tables stay.

    Raises:
        InputError: If a file was edited, or no benchmark wrote it. Nothing is written in that case.
    """
    with tempfile.TemporaryDirectory() as name:
        staging = Path(name)
        for key, results in tables.items():
            write_text(staging / f"tables/{key}.tex", format_results_latex(results))
            write_text(staging / f"tables/{key}.md", format_results_markdown(results))
            write_csv(staging / f"tables/{key}.csv", _iterate_rows(results, output))
            _plot_results(results, staging / "figures" / key)
        validate_benchmark_files(output, tables)
        names, hashes = [pattern.format(key) for key in tables for pattern in FILE_PATTERNS], _read_hashes(output)
        # The index is written first and lists both versions of a file, so an interrupted write is recognized too.
        for name in names:
            hashes[name] = [_hash_file(path) for path in (output / name, staging / name) if path.exists()]
        write_json(output / INDEX_FILENAME, {"files": hashes})
        for name in names:
            if (staging / name).exists():
                with open_atomic_path(output / name) as path:
                    shutil.copyfile(staging / name, path)
            else:
                (output / name).unlink(missing_ok=True)
    paths = [output / name for name in names if (output / name).exists()]
    table_paths = [path for path in paths if path.parent.name == "tables"]
    return Benchmark(output, tables, table_paths, [path for path in paths if path.suffix == ".png"])
